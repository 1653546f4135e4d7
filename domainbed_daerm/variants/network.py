"""Our changes to the classifier: centred features (`centred_scale`), and a prototype that scales (`proto_gain`)."""

import torch
from torch import Tensor, nn

from ..algorithm.predicting import NetworkParts
from ..core.devices import at_least_float32
from ..core.ranks import current_ranks
from ..paper.daerm import AdaptiveNetwork, for_each_row

_RUNNING_RATE = 0.05
_DOMAINS_FOR_A_MEAN = 4  # the mean of a step with fewer domains cannot stand for that of all


class SteadiedNetwork(AdaptiveNetwork):
    """With the paper's settings there is no `centring` and no `gain`."""

    def __init__(self, parts: NetworkParts) -> None:
        super().__init__(parts)
        settings = parts.settings
        self.centring = None
        if settings.centred_scale is not None:
            domains_per_step = settings.domains_per_step or parts.num_domains
            has_narrow_steps = domains_per_step < min(_DOMAINS_FOR_A_MEAN, parts.num_domains)
            self.centring = Centring(self.bottleneck.in_features, settings.centred_scale, has_narrow_steps)
        self.gain = Gain(self.shift.in_features, self.shift.out_features) if settings.proto_gain else None
        if settings.proto_gain or settings.proto_sketch:
            # From zero, so that a direction in which no training prototype pointed never has an effect.
            nn.init.zeros_(self.shift.weight)

    def joined(self, features: Tensor, prototypes: Tensor, groups: Tensor | None) -> Tensor:
        """gain(μ) · bottleneck(centred features) + shift(μ)"""
        if self.centring is not None:
            features = self.centring(features, is_training_step=groups is not None)
        if self.gain is None:
            return super().joined(features, prototypes, groups)
        units = self.bottleneck(features) * for_each_row(self.gain(prototypes), groups)
        return units + for_each_row(self.shift(prototypes), groups)

    def fold_into(self, layer: nn.Linear, prototype: Tensor) -> None:
        """See `AdaptiveNetwork.fold_into`."""
        if self.centring is not None:  # W · s(f - m) + b = (sW) · f + (b - sW · m)
            layer.weight.mul_(self.centring.scale)
            layer.bias.sub_(layer.weight @ self.centring.mean)
        if self.gain is not None:  # g · (W · f + b) = (gW) · f + gb
            gain = self.gain(prototype)
            layer.weight.mul_(gain[:, None])
            layer.bias.mul_(gain)
        super().fold_into(layer, prototype)


class Centring(nn.Module):
    """`scale * (features - mean)`. The mean is the batch's in a training step, and the last step's otherwise.

    Early in training the features vary little between inputs, so the prototype dominates them. Subtracting their mean
    and scaling them up prevents that. Dividing by their spread too, as batch norm does, harms unseen domains.
    """

    mean: Tensor

    def __init__(self, width: int, scale: float, has_narrow_steps: bool) -> None:
        super().__init__()
        self.scale = scale
        self.has_narrow_steps = has_narrow_steps
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, features: Tensor, is_training_step: bool) -> Tensor:
        """The centred features."""
        mean = self._mean_of_step(features) if is_training_step else self.mean
        return torch.add(-self.scale * mean, features, alpha=self.scale)

    def _mean_of_step(self, features: Tensor) -> Tensor:
        ranks = current_ranks()
        has_one_input = len(features) == 1 and ranks.size == 1
        if self.has_narrow_steps or has_one_input:
            return self.mean.lerp_(ranks.mean(at_least_float32(features.detach())), _RUNNING_RATE)
        mean = ranks.mean(at_least_float32(features))
        # The loss lets the mean drift, so a running mean would lag. Weight averaging smooths it as it does the weights.
        self.mean.copy_(mean.detach())
        return mean


class Gain(nn.Module):
    """`1 + G · prototype`, where G starts at zero. After FiLM (Perez et al., 2018).

    With a gain, a domain can change how a feature is read, and not only which classes are likely.
    """

    def __init__(self, prototype_width: int, units: int) -> None:
        super().__init__()
        self.linear = nn.Linear(prototype_width, units, bias=False)
        nn.init.zeros_(self.linear.weight)

    def forward(self, prototypes: Tensor) -> Tensor:
        """The factor of each hidden unit, for each prototype."""
        return 1 + self.linear(prototypes)
