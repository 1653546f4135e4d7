"""The networks of the main phase."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from ..core.devices import at_least_float32
from ..core.ranks import Ranks
from ..settings.declared import Settings
from .choice import width_of


class Classifier(nn.Module):
    """The baselines' network: a backbone, then one layer or three."""

    def __init__(self, featurizer: nn.Module, classes: int, settings: Settings, width: int | None = None) -> None:
        super().__init__()
        self.featurizer, width = featurizer, width or width_of(featurizer)
        self.classifier = _deep_head(width, classes) if settings.nonlinear_classifier else nn.Linear(width, classes)

    def forward(self, x: Tensor, *domains: Any) -> tuple[Tensor, Tensor]:
        """The features on which penalties act, and the logits. `domains` go on to `head`."""
        return self.head(self.featurizer(x), *domains)

    def head(self, features: Tensor, prototypes: Any, groups: Any = None, ranks: Any = None) -> tuple[Tensor, Tensor]:
        return features, self.classifier(features)

    def folded(self, prototype: Tensor | None) -> nn.Sequential:
        """An independent copy that maps inputs straight to logits."""
        return copy.deepcopy(nn.Sequential(OrderedDict(featurizer=self.featurizer, classifier=self.classifier)))


def _deep_head(width: int, classes: int) -> nn.Module:
    first, second = nn.Linear(width, width // 2), nn.Linear(width // 2, width // 4)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Linear(width // 4, classes))


class Centring(nn.Module):
    """`scale * (features - mean)`: the batch's mean in a training step, and the last step's otherwise.

    Young features, pooled ones above all, are mostly a constant. Scaled by the prototype, that constant would drown
    the part that depends on the input. Dividing by the spread too, as batch norm does, harms unseen domains.
    A `narrow` step holds too few domains to stand for all, so it uses a running mean, as does a step of one input.
    """

    mean: Tensor

    def __init__(self, width: int, scale: float, narrow: bool) -> None:
        super().__init__()
        self.scale, self.narrow = scale, narrow
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, features: Tensor, ranks: Ranks | None) -> Tensor:
        mean = self.mean
        if ranks is not None and (self.narrow or len(features) == ranks.size == 1):
            mean.lerp_(ranks.mean(at_least_float32(features.detach())), 0.05)
        elif ranks is not None:
            mean = ranks.mean(at_least_float32(features))
            # No running mean: the loss lets the mean drift, so one would lag. Weight averaging smooths both alike.
            self.mean.copy_(mean.detach())
        return torch.add(-self.scale * mean, features, alpha=self.scale)


class ConditionedClassifier(Classifier):
    """`head(relu(bottleneck(concat(projection(features(x)), prototype))))`.

    The bottleneck's columns for the prototype are a layer of their own, `shift`, which runs once per domain
    and not once per input. With `proto_gain` the prototype also scales each unit (FiLM; Perez et al., 2018).
    """

    def __init__(self, featurizer: nn.Module, classes: int, settings: Settings, size: int, domains: int) -> None:
        units, width = settings.bottleneck_dim, width_of(featurizer)
        super().__init__(featurizer, classes, settings, units)
        self.projection = nn.Linear(width, settings.feature_dim) if settings.feature_dim else None
        width = settings.feature_dim or width
        narrow = (settings.domains_per_step or domains) < min(4, domains)
        self.centring = Centring(width, settings.centred_scale, narrow) if settings.centred_scale else None
        self.bottleneck = nn.Linear(width, units)
        self.shift = nn.Linear(size, units, bias=False)
        bound = (width + size) ** -0.5  # what one layer over the concatenation would start from
        for tensor in (self.bottleneck.weight, self.bottleneck.bias, self.shift.weight):
            nn.init.uniform_(tensor, -bound, bound)
        self.gain = nn.Linear(size, units, bias=False) if settings.proto_gain else None
        if settings.proto_gain or settings.proto_sketch:
            # From zero, so that a direction in which no training prototype pointed has no effect.
            for layer in filter(None, (self.gain, self.shift)):
                nn.init.zeros_(layer.weight)

    def head(self, features: Tensor, prototypes: Any, groups: Any = None, ranks: Any = None) -> tuple[Tensor, Tensor]:
        """Row r belongs to `prototypes[groups[r]]`. Only a training step gives several, and `groups` and `ranks`."""
        features = features if self.projection is None else self.projection(features)
        units = self.bottleneck(features if self.centring is None else self.centring(features, ranks))
        # A product with a one-hot matrix: unlike indexing, its gradient is deterministic on a GPU.
        pick = None if groups is None else torch.eye(len(prototypes), device=groups.device)[groups].to(prototypes)

        def by_row(by_group: Tensor) -> Tensor:
            return by_group if pick is None else pick @ by_group

        if self.gain is not None:
            units = units * by_row(1 + self.gain(prototypes))
        hidden = units.add_(by_row(self.shift(prototypes))).relu_()
        return hidden, self.classifier(hidden)

    @torch.no_grad()
    def folded(self, prototype: Tensor | None) -> nn.Sequential:
        """An independent copy for one domain, with its prototype folded into the bottleneck."""
        layers = {"featurizer": self.featurizer, "bottleneck": self.bottleneck, "relu": nn.ReLU()}
        plain = copy.deepcopy(nn.Sequential(OrderedDict(layers, classifier=self.classifier)))
        weight, bias = plain.get_parameter("bottleneck.weight"), plain.get_parameter("bottleneck.bias")
        if self.centring is not None:
            weight.mul_(self.centring.scale)
            bias.sub_(weight @ self.centring.mean)
        if self.gain is not None:
            gain = 1 + self.gain(prototype)
            weight.mul_(gain[:, None])
            bias.mul_(gain)
        bias.add_(self.shift(prototype))
        if self.projection is not None:  # two linear layers with nothing between them are one
            bias.add_(weight @ self.projection.bias)
            layer: Any = plain.bottleneck
            layer.weight, layer.in_features = nn.Parameter(weight @ self.projection.weight), self.projection.in_features
        return plain
