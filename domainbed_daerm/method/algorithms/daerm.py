"""Algorithm 2 of Dubey et al., "Adaptive Methods for Real-World Domain Generalization" (CVPR 2021).

1. Learn the embedding Φ by Algorithm 1, and freeze it.                                     `DAERM.prepare`
2. Give each training domain D its prototype μ(D), the mean of Φ over its inputs (eq. 4).   `DAERM.prepare`
3. Train a network on pairs of an input x and its domain's prototype (eq. 5):               `DAERM.step`
       logits = head(relu(bottleneck(concat(features(x), μ(D)))))                           `AdaptiveNetwork`
4. For a new domain, compute μ from some unlabelled inputs, and predict with it.            `DAERM.condition`

The prototype comes from at most `proto_points` inputs, 200 in the paper. For a test domain the drivers take them from
its `out` split and score its `in` split, where the paper uses the scored inputs themselves.
"""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import DaermError
from ...core.ranks import Ranks
from ...data.feeding.plans import Batch
from ...data.feeding.support import Support
from ...networks.choice import width_of
from ...networks.classifiers import Classifier, NetworkParts
from ..ablations import VARIANTS, Variant
from ..additions.centring import make_centring
from ..additions.gain import make_gain
from ..by_hand import ByHand
from ..driver import Driver
from ..losses import Losses, Outputs, cross_entropy
from ..predictor import Predictor
from ..steps import Minibatches
from .erm import ERM
from .registry import register_algorithm


@register_algorithm
class DAERM(ERM):
    """DA-ERM: empirical risk minimisation on inputs that are joined with their domain's prototype.

    Parameters
    ----------
    input_shape, num_classes, num_domains, hparams
        As for `ERM`.

    References
    ----------
    Dubey, Ramanathan, Pentland and Mahajan. Adaptive Methods for Real-World Domain Generalization. CVPR 2021.

    Examples
    --------
    Called by hand, the first `proto_steps` updates are those of Algorithm 1.

    >>> import torch
    >>> from domainbed_daerm import DAERM
    >>> minibatches = [(torch.randn(16, 4) + shift, torch.arange(16) % 2) for shift in (0, 3)]
    >>> algorithm = DAERM((4,), num_classes=2, num_domains=2, hparams={"proto_steps": 1})
    >>> sorted(algorithm.update(minibatches))
    ['loss', 'proto_acc', 'proto_loss']
    >>> sorted(algorithm.update(minibatches))
    ['loss']
    >>> algorithm.predict(torch.randn(50, 4) + 1).shape
    torch.Size([50, 2])
    """

    # The paper does not cover networks that are trained from scratch. These turn on our additions for them.
    small_defaults = {
        "centred_scale": 3.0,
        "proto_sketch": 0.6,
        "virtual_domains": 0.75,
        "proto_redraw": 8,
        "weight_average": True,
    }
    # With the table network, blended steps cost it several points on data with many classes.
    vector_defaults = {"bottleneck_dim": 256, "virtual_domains": 0.0}

    def make_network(self) -> Classifier:
        """Build Φ and the classifier, each on a backbone of its own."""
        variant = self.variant()
        self.settings = variant.applied_to(self.settings)
        self.encoder = variant.encoder(self.make_backbone, self.task, self.settings)
        self.by_hand = ByHand(self.name, self.settings)

        backbone_settings = self.settings
        if self.settings.table_network and variant.network is None:
            # The bottleneck counts as one of its layers, so that ERM has as many.
            backbone_settings = dataclasses.replace(self.settings, mlp_depth=max(self.settings.mlp_depth - 1, 1))
        backbone = self.make_backbone(backbone_settings)
        parts = NetworkParts(backbone, self.make_head, self.settings, self.num_domains, self.encoder.width)
        network_class = variant.network or AdaptiveNetwork
        return network_class(parts)

    def variant(self) -> Variant:
        """The parts that an ablation replaces. By default there are none."""
        return VARIANTS[self.settings.proto_source]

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
        batch = self.partly_matched(batch)  # with the paper's settings, this changes nothing
        prototypes = self.encoder.for_step(batch)  # μ(D) for each group
        hidden, logits = self.stepper.forward(batch.x, prototypes, batch.groups, batch.ranks)
        outputs = Outputs(batch, hidden, logits)
        penalties = self.extra_losses(outputs)  # DA-MMD and DA-CORAL have one, on the hidden layer
        losses = Losses(self.status.steps, cross_entropy(outputs, self.settings.label_smoothing), penalties)
        self.stepper.backward(losses.total)
        self.descend(losses)
        return losses

    def condition(self, unlabelled: Support) -> Predictor:
        """Step 4: the classifier with the prototype of this domain. There is no gradient step."""
        return self.predictor(self.encoder.for_domain(unlabelled))

    def unadapted(self) -> Predictor:
        """The classifier with the mean of the training prototypes."""
        return self.predictor(self.encoder.for_unknown_domain())

    # For a caller who has no driver

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        """See `ERM.update`. Without a driver, the first `proto_steps` calls pretrain Φ."""
        if not self.status.pretrained:
            self.check_count(minibatches)
            logged = self.by_hand.pretraining_step(self.encoder, minibatches, self.status)
            if logged:
                return logged
        return super().update(minibatches)

    def adapted_to_batch(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """See `ERM.adapted_to_batch`."""
        self.by_hand.warn_once()
        return super().adapted_to_batch(x)


class AdaptiveNetwork(Classifier):
    """The paper's classifier: `head(relu(bottleneck(concat(features(x), μ))))`.

    In the paper, the features are those of ResNet-50 after one linear layer of 1024 (`projection`), and the bottleneck
    has 1024 units. A linear layer on a concatenation is the sum of a layer on each part:

        W · concat(f, μ) + b  =  (W_f · f + b) + W_μ · μ  =  bottleneck(f) + shift(μ)

    It is computed as that sum, so that μ's part runs once for each domain and not once for each input.
    `centring` and `gain` are our additions, and do nothing with the paper's settings.
    """

    def __init__(self, parts: NetworkParts) -> None:
        settings = parts.settings
        units = settings.bottleneck_dim
        super().__init__(parts, head_width=units)
        backbone_width = width_of(parts.backbone)
        feature_width = settings.feature_dim or backbone_width
        self.projection = nn.Linear(backbone_width, feature_width) if settings.feature_dim else nn.Identity()
        self.centring = make_centring(feature_width, settings, parts.num_domains)
        self.bottleneck = nn.Linear(feature_width, units)
        self.shift = nn.Linear(parts.prototype_width, units, bias=False)

        # Start both halves as torch would start one layer on the concatenation.
        bound = (feature_width + parts.prototype_width) ** -0.5
        for parameter in (self.bottleneck.weight, self.bottleneck.bias, self.shift.weight):
            nn.init.uniform_(parameter, -bound, bound)
        self.gain = make_gain(self.shift, settings)

    def after_backbone(
        self,
        features: Tensor,
        prototypes: Tensor | None,
        groups: Tensor | None = None,
        ranks: Ranks | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The hidden layer and the logits. See `Classifier.forward` for the arguments."""
        assert prototypes is not None
        for_each_row = _row_picker(prototypes, groups)
        features = self.centring(self.projection(features), ranks)
        units = self.gain(self.bottleneck(features), prototypes, for_each_row)
        units += for_each_row(self.shift(prototypes))  # this completes the layer on concat(features, μ)
        hidden = units.relu_()
        return hidden, self.classifier(hidden)

    @torch.no_grad()
    def folded(self, prototype: Tensor | None) -> nn.Sequential:
        """An independent copy for one domain. With μ fixed, all layers up to the ReLU are one linear layer."""
        assert prototype is not None
        if type(self.bottleneck) is not nn.Linear or type(self.projection) not in (nn.Linear, nn.Identity):
            raise DaermError("This algorithm has replaced a layer before the head. Override make_backbone() instead.")
        layer = copy.deepcopy(self.bottleneck)
        self.centring.fold_into(layer)
        self.gain.fold_into(layer, prototype)
        layer.bias.add_(self.shift(prototype))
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


def _row_picker(prototypes: Tensor, groups: Tensor | None) -> Callable[[Tensor], Tensor]:
    """The function that turns a row for each prototype into a row for each input."""
    if groups is None:
        return lambda shared_by_all_rows: shared_by_all_rows
    # A product with a one-hot matrix. Unlike that of indexing, its gradient is deterministic on a GPU.
    one_hot = torch.eye(len(prototypes), device=groups.device)[groups].to(prototypes)
    return lambda by_group: one_hot @ by_group
