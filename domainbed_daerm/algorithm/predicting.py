"""A classifier, what it is told of a domain, and the function from that domain's inputs to their logits."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..core.devices import at_least_float32
from ..core.errors import DaermError
from ..networks.choice import width_of
from ..networks.stepper import precision
from ..settings.declared import Settings


@dataclass(frozen=True)
class NetworkParts:
    """What a network of the main phase is built from."""

    backbone: nn.Module
    make_head: Callable[[int], nn.Module]  # from the width of its input
    settings: Settings
    num_domains: int
    prototype_width: int = 0


class Classifier(nn.Module):
    """A backbone and a head. Their attributes have DomainBed's names, `featurizer` and `classifier`."""

    def __init__(self, parts: NetworkParts, head_width: int | None = None) -> None:
        super().__init__()
        self.featurizer = parts.backbone
        self.classifier = parts.make_head(head_width or width_of(parts.backbone))

    def forward(
        self, x: Tensor, prototypes: Tensor | None = None, groups: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The features on which penalties act, and the logits.

        Parameters
        ----------
        x : Tensor
            A batch of inputs.
        prototypes : Tensor, optional
            The prototype of the domain of `x`, or in a training step one for each group of rows.
        groups : Tensor of shape (rows,), optional
            In a training step, the group of each row.
        """
        return self.after_backbone(self.featurizer(x), prototypes, groups)

    def after_backbone(
        self, features: Tensor, prototypes: Tensor | None, groups: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The rest of `forward`, from the backbone's features."""
        return features, self.classifier(features)

    def folded(self, prototype: Tensor | None) -> nn.Sequential:
        """An independent copy that maps the inputs of one domain straight to logits."""
        layers = OrderedDict(featurizer=self.featurizer, classifier=self.classifier)
        return copy.deepcopy(nn.Sequential(layers))


def usual_head(width: int, classes: int, settings: Settings) -> nn.Module:
    """One linear layer or, with `nonlinear_classifier`, three."""
    if not settings.nonlinear_classifier:
        return nn.Linear(width, classes)
    return nn.Sequential(
        nn.Linear(width, width // 2),
        nn.ReLU(),
        nn.Linear(width // 2, width // 4),
        nn.ReLU(),
        nn.Linear(width // 4, classes),
    )


@dataclass(frozen=True)
class Prototype:
    """μ = (1/n) Σ Φ(x) over n inputs of one domain (equation 4 of the paper).

    Attributes
    ----------
    mean : Tensor of shape (width,)
        μ.
    count : int
        n.
    variance : float
        An estimate of σ² = E‖Φ(x) - μ‖². It is infinite for one input.
    """

    mean: Tensor
    count: int
    variance: float

    @classmethod
    def of(cls, batches: Iterable[Tensor]) -> "Prototype":
        """The prototype of these batches of embeddings, in constant memory (by Chan et al.'s pairwise update)."""
        count = 0
        mean = torch.zeros((), dtype=torch.float64)
        scatter = 0.0  # Σ ‖Φ(x) - mean‖²
        for batch in batches:
            points = batch.detach().cpu().double()
            if len(points) == 0:
                continue
            batch_mean = points.mean(0)
            gap = batch_mean - mean
            batch_share = len(points) / (count + len(points))
            scatter += float((points - batch_mean).square().sum() + gap.square().sum() * count * batch_share)
            mean = mean + gap * batch_share
            count += len(points)
        if count == 0:
            raise DaermError("A prototype needs at least one input, and there are none. Give some of the domain's.")
        if not mean.isfinite().all():
            raise DaermError("A prototype is not finite. Check the domain's inputs for NaN or infinity.")
        variance = scatter / (count - 1) if count > 1 else math.inf
        return cls(mean, count, variance)

    def radius(self, delta: float = 0.05) -> float:
        """How far the domain's true prototype may lie from `mean`: sqrt(8σ² (ln(1/δ) + 1/4) / n).

        This is the vector Bernstein bound behind the paper's Theorem 1, with σ² estimated from the inputs.
        It is proved for radii below σ²/B, where B bounds ‖Φ(x) - μ‖.

        Parameters
        ----------
        delta : float
            δ, the probability with which the bound may fail.
        """
        if not 0 < delta < 1:
            raise DaermError(f"delta is a probability of failure, between 0 and 1; got {delta}.")
        return math.sqrt(8 * self.variance * (math.log(1 / delta) + 0.25) / self.count)

    def is_far_from(self, known: Tensor) -> bool:
        """Whether it lies, beyond its error, further from all `known` prototypes than any does from its neighbour."""
        known = known.cpu().double()
        # Each one's nearest is itself, so the second nearest is its neighbour.
        two_nearest = torch.cdist(known, known).topk(min(2, len(known)), largest=False).values
        widest_gap = two_nearest[:, -1].max()
        distance = (known - self.mean).norm(dim=1).min()
        return bool(distance > widest_gap + self.radius())


@dataclass(frozen=True)
class DomainCode:
    """What the classifier is told of one domain."""

    vector: Tensor | None = None  # the prototype as the network takes it; None for a network that takes none
    prototype: Prototype | None = None  # set if it was computed from a support
    is_far: bool = False  # from every training domain


class BoundNetwork(nn.Module):
    """A network with the prototype of one domain, as a module from inputs to logits."""

    prototype: Tensor | None

    def __init__(self, network: Classifier, prototype: Tensor | None) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("prototype", prototype)

    def forward(self, x: Tensor) -> Tensor:
        """The logits."""
        _, logits = self.network(x, self.prototype)
        return logits


@dataclass(frozen=True)
class Predictor:
    """Gives the logits for inputs of one domain. It shares the algorithm's weights, so it costs nothing to make."""

    module: nn.Module  # a BoundNetwork, or what adapters have made of one
    settings: Settings
    code: DomainCode

    @classmethod
    def of(cls, network: Classifier, settings: Settings, code: DomainCode) -> "Predictor":
        """The predictor of `network` for the domain with this code."""
        return cls(BoundNetwork(network, code.vector), settings, code)

    def __call__(self, x: Tensor) -> Tensor:
        with precision(self.settings, x.device):
            return at_least_float32(self.module(x))

    def folded(self) -> nn.Module:
        """The same function as a plain module with weights of its own, and the prototype folded into them."""
        bound_networks = [layer for layer in self.module.modules() if isinstance(layer, BoundNetwork)]
        replacements = {id(bound): bound.network.folded(bound.prototype) for bound in bound_networks}
        return copy.deepcopy(self.module, replacements)
