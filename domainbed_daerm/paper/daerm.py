"""DA-ERM, DA-MMD and DA-CORAL, as in Dubey et al., "Adaptive Methods for Real-World Domain Generalization" (CVPR 2021).

Algorithm 1 teaches an embedding Φ to tell domains apart, with no class labels. Each step is an episode of a
prototypical network (Snell et al., 2017) whose classes are domains:

1. Draw 4 domains and 32 inputs of each, and add as many blends of two domains.             `draw_episode`
2. Split each domain's inputs into a support and queries. Its prototype μ is the mean
   of Φ over its support.                                                                   `prototypical_loss`
3. Classify each query x by p(domain | x) = softmax(-‖Φ(x) - μ‖²).                          `prototypical_loss`
4. Take a gradient step on the cross-entropy of that.                                       `Pretraining`

Algorithm 2 trains the classifier:

1. Learn Φ by Algorithm 1, and freeze it.                                                   `DAERM.prepare`
2. Give each training domain D its prototype μ(D), the mean of Φ over its inputs (eq. 4).   `PrototypeEncoder`
3. Train a network on pairs of an input x and its domain's prototype (eq. 5):               `DAERM.step`
       logits = head(relu(bottleneck(concat(features(x), μ(D)))))                           `AdaptiveNetwork`
4. For a new domain, compute μ from some unlabelled inputs, and predict with it.            `DAERM.condition`

The loss and its gradient step are ERM's, in `erm.py`. The classes that users import are subclasses of these, in
`variants/daerm.py`; on a pretrained backbone, their defaults turn all our changes off.

The paper's numbers are the defaults in `settings/declared.py`. Algorithm 1 takes 1000 steps, with a learning rate of
1e-6 and a weight decay of 1e-5. Its optimiser is Adam, as in the authors' code, unless `optimizer` says SGD. A
prototype comes from at most 200 inputs. For a test domain the drivers take those from its `out` split and score its
`in` split, where the paper uses the scored inputs themselves.
"""

import copy
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..algorithm.encoder import Encoder, FrozenEncoder
from ..algorithm.first_phase import Driver, FirstPhase
from ..algorithm.predicting import Classifier, DomainCode, NetworkParts, Predictor, Prototype
from ..algorithm.steps import Losses, Outputs
from ..core.errors import DaermError
from ..data.feed import Batch, Feed, Plan, Support
from ..networks.choice import width_of
from ..settings.declared import Settings
from .erm import CORAL, ERM, MMD

_MIXUP_WEIGHTS = (0.2, 0.8)  # the range of a blend's weight (section 5.1)


# Algorithm 1: learning the embedding


def draw_episode(domain_sizes: Sequence[int], per_domain: int, settings: Settings, seed: int, step: int) -> Plan:
    """Choose a step's domains, `per_domain` inputs of each, and the blends that count as further domains."""
    rng = np.random.default_rng([seed, step])
    count = min(settings.proto_domains, len(domain_sizes))
    domains = rng.choice(len(domain_sizes), count, replace=False)
    indices = []
    for domain in domains:
        # Without replacement where possible, so that no query is also in its own support.
        is_too_small = domain_sizes[domain] < per_domain
        indices.append(rng.choice(domain_sizes[domain], per_domain, replace=is_too_small))

    # Domain mixup: a blended domain is w · (inputs of one domain) + (1 - w) · (inputs of another).
    blend_count = int(count * settings.proto_blends) if settings.proto_mixup else 0
    firsts, seconds = _pairs_to_blend(count, blend_count)
    real = np.arange(count)
    plan = Plan(
        domains=domains,
        sizes=np.full(count, per_domain),
        left=np.concatenate([real, firsts]),
        right=np.concatenate([real, seconds]),
        weights=np.concatenate([np.ones(count), rng.uniform(*_MIXUP_WEIGHTS, len(firsts))]),
    )
    return plan.reading(indices, rng)


def _pairs_to_blend(count: int, blend_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The domains are in random order, so neighbours make random pairs. Of 4, those are 01, 23, 12 and 30."""
    even_starts = list(range(0, count - 1, 2))
    odd_starts = list(range(1, count, 2))
    unpaired_last = [count - 1] if count % 2 else []
    firsts = np.array(even_starts + odd_starts + unpaired_last)[:blend_count]
    return firsts, (firsts + 1) % count


def prototypical_loss(embedded: Tensor, support_frac: float) -> tuple[Tensor, Tensor]:
    """The cross-entropy and the accuracy of naming each query's domain.

    Parameters
    ----------
    embedded : Tensor of shape (domains, inputs, width)
        Φ(x) for each input of each domain.
    support_frac : float
        The share of a domain's inputs that is its support. The rest are its queries.
    """
    inputs = embedded.shape[1]
    support_size = min(max(round(inputs * support_frac), 1), inputs - 1)
    prototypes = embedded[:, :support_size].mean(1)  # μ = mean Φ(x), of shape (domains, width)
    queries = embedded[:, support_size:].flatten(0, 1)  # (queries, width)
    logits = -(queries[:, None] - prototypes).square().sum(2)  # -‖Φ(x) - μ‖², of shape (queries, domains)

    query_numbers = torch.arange(len(queries), device=embedded.device)
    true_domains = query_numbers.div(inputs - support_size, rounding_mode="floor")
    loss = F.cross_entropy(logits, true_domains)
    accuracy = (logits.argmax(1) == true_domains).float().mean()
    return loss, accuracy


class Pretraining(FirstPhase):
    """Gradient steps on Φ, each on the prototypical loss of a new episode."""

    def plans(self, feed: Feed) -> Callable[[int], Plan]:
        """The function from a step's number to its episode."""
        domain_sizes = [len(source) for source in feed.sources]
        return functools.partial(draw_episode, domain_sizes, self.settings.proto_batch_size, self.settings, self.seed)

    def loss(self, embedded: Tensor, episode: Batch) -> tuple[Tensor, Tensor]:
        """The loss and the accuracy, from Φ(x) for all rows of the episode."""
        by_domain = embedded.view(len(episode.sizes), episode.sizes[0], -1)
        return prototypical_loss(by_domain, self.settings.proto_support_frac)


# Algorithm 2: training the classifier


class PrototypeEncoder(FrozenEncoder):
    """Φ, and the prototype μ(D) = mean Φ(x) that it gives a domain D (equation 4)."""

    def make_embedding(self) -> tuple[nn.Sequential, int]:
        """A new Φ and the size of its output. In the paper it is ResNet-50, then one linear layer of 1024."""
        backbone = self.make_backbone(self.settings)
        size = self.settings.proto_dim or max(width_of(backbone) // 4, 1)
        return nn.Sequential(backbone, nn.Linear(width_of(backbone), size)), size

    def start_pretraining(self, seed: int, main_steps: int | None = None) -> FirstPhase | None:
        """Algorithm 1 before its first step, or None if there is nothing to learn."""
        if self.task.num_domains == 1 or self.settings.proto_steps == 0:
            return None
        return Pretraining(self.embedding.to(self.device), self.settings, seed, self.settings.proto_steps)

    def set_prototypes(self, points_by_domain: Sequence[Tensor]) -> None:
        """μ for each training domain, from Φ(x) for its inputs. They stay fixed from now on."""
        self.prototypes.copy_(means_of(points_by_domain))

    def for_step(self, batch: Batch) -> Tensor:
        """μ for each domain of a main step."""
        return self.as_input(self.prototypes[batch.domains])

    def for_domain(self, unlabelled: Support) -> DomainCode:
        """A training domain keeps the prototype that it was trained with. Any other gets the mean over its inputs."""
        if unlabelled.position is not None:
            return DomainCode(self.as_input(self.prototypes[unlabelled.position]))
        prototype = Prototype.of(unlabelled.through(self.embed))
        return DomainCode(self.as_input(prototype.mean), prototype, prototype.is_far_from(self.prototypes))

    def for_unknown_domain(self) -> DomainCode:
        """The mean of the training domains' prototypes."""
        return DomainCode(self.as_input(self.prototypes.mean(0)))

    def as_input(self, prototypes: Tensor) -> Tensor:
        """The prototypes as the network takes them, which is as they are."""
        return prototypes.to(self.prototypes)


def means_of(points_by_domain: Sequence[Tensor]) -> Tensor:
    """A row for each domain, with the mean of its embedded inputs."""
    return torch.stack([Prototype.of([points]).mean for points in points_by_domain])


class AdaptiveNetwork(Classifier):
    """The paper's classifier: `head(relu(bottleneck(concat(features(x), μ))))`.

    In the paper, the features are those of ResNet-50 after one linear layer of 1024 (`projection`), and the bottleneck
    has 1024 units. A linear layer on a concatenation is the sum of a layer on each part:

        W · concat(f, μ) + b  =  (W_f · f + b) + W_μ · μ  =  bottleneck(f) + shift(μ)

    It is computed as that sum, so that μ's part runs once for each domain and not once for each input.
    """

    def __init__(self, parts: NetworkParts) -> None:
        settings = parts.settings
        units = settings.bottleneck_dim
        super().__init__(parts, head_width=units)
        backbone_width = width_of(parts.backbone)
        feature_width = settings.feature_dim or backbone_width
        self.projection = nn.Linear(backbone_width, feature_width) if settings.feature_dim else nn.Identity()
        self.bottleneck = nn.Linear(feature_width, units)
        self.shift = nn.Linear(parts.prototype_width, units, bias=False)

        # Start both halves as torch would start one layer on the concatenation.
        bound = (feature_width + parts.prototype_width) ** -0.5
        for parameter in (self.bottleneck.weight, self.bottleneck.bias, self.shift.weight):
            nn.init.uniform_(parameter, -bound, bound)

    def after_backbone(
        self, features: Tensor, prototypes: Tensor | None, groups: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The hidden layer and the logits. See `Classifier.forward` for the arguments."""
        assert prototypes is not None
        hidden = self.joined(self.projection(features), prototypes, groups).relu_()
        return hidden, self.classifier(hidden)

    def joined(self, features: Tensor, prototypes: Tensor, groups: Tensor | None) -> Tensor:
        """The linear layer on concat(features, μ)."""
        return self.bottleneck(features) + for_each_row(self.shift(prototypes), groups)

    @torch.no_grad()
    def folded(self, prototype: Tensor | None) -> nn.Sequential:
        """An independent copy for one domain. With μ fixed, all layers up to the ReLU are one linear layer."""
        assert prototype is not None
        if type(self.bottleneck) is not nn.Linear or type(self.projection) not in (nn.Linear, nn.Identity):
            raise DaermError("This algorithm has replaced a layer before the head. Override make_backbone() instead.")
        layer = copy.deepcopy(self.bottleneck)
        self.fold_into(layer, prototype)
        if isinstance(self.projection, nn.Linear):
            # W · (P · f + p) + b = (WP) · f + (W · p + b)
            layer.bias.add_(layer.weight @ self.projection.bias)
            layer.weight = nn.Parameter(layer.weight @ self.projection.weight)
            layer.in_features = self.projection.in_features
        layers = OrderedDict(
            featurizer=copy.deepcopy(self.featurizer),
            bottleneck=layer,
            relu=nn.ReLU(),
            classifier=copy.deepcopy(self.classifier),
        )
        return nn.Sequential(layers)

    def fold_into(self, layer: nn.Linear, prototype: Tensor) -> None:
        """Make a copy of `bottleneck` do all that `joined` does for one domain."""
        layer.bias.add_(self.shift(prototype))


def for_each_row(by_group: Tensor, groups: Tensor | None) -> Tensor:
    """From a row for each prototype to a row for each input. Without `groups`, all inputs share the one prototype."""
    if groups is None:
        return by_group
    # A product with a one-hot matrix. Unlike that of indexing, its gradient is deterministic on a GPU.
    return torch.eye(len(by_group), device=groups.device)[groups].to(by_group) @ by_group


class DAERM(ERM):
    """DA-ERM: empirical risk minimisation on inputs that are joined with their domain's prototype."""

    encoder: Encoder

    def make_network(self) -> Classifier:
        """Build Φ and the classifier, each on a backbone of its own."""
        self.encoder = PrototypeEncoder(self.make_backbone, self.task, self.settings)
        backbone = self.make_backbone(self.settings)
        parts = NetworkParts(backbone, self.make_head, self.settings, self.num_domains, self.encoder.width)
        return AdaptiveNetwork(parts)

    def prepare(self, driver: Driver) -> None:
        """Steps 1 and 2: learn Φ, and fix the training domains' prototypes."""
        if self.overrides("make_network", "make_backbone"):
            # A subclass's Φ may differ from the one that DAERM caches under the same key.
            driver = dataclasses.replace(driver, cache_label=None)
        phase_one = self.encoder.learn(driver, self.status.seed)
        self.status.digests = phase_one.digests
        self.status.pretraining = phase_one.logged

    def step(self, batch: Batch) -> Losses:
        """Step 3: one gradient step on the classifier. The batch has a group of rows from each domain."""
        prototypes = self.encoder.for_step(batch)  # μ(D) for each group
        hidden, logits = self.stepper.forward(batch.x, prototypes, batch.groups)
        return self.descend(Outputs(batch, hidden, logits))

    def condition(self, unlabelled: Support) -> Predictor:
        """Step 4: the classifier with the prototype of this domain. There is no gradient step."""
        return self.predictor(self.encoder.for_domain(unlabelled))

    def unadapted(self) -> Predictor:
        """The classifier with the mean of the training prototypes."""
        return self.predictor(self.encoder.for_unknown_domain())


class DAMMD(MMD, DAERM):
    """DA-MMD: DA-ERM plus γ times the MMD penalty, on the hidden layer after the concatenation."""


class DACORAL(CORAL, DAERM):
    """DA-CORAL: DA-ERM plus γ times the CORAL penalty, on the same layer."""
