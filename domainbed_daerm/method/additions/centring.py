"""Centring and scaling the features before they meet the prototype (`centred_scale`).

Early in training the features vary little between inputs, so the prototype dominates them. Subtracting their mean and
scaling them up prevents that. Dividing by their spread too, as batch norm does, harms unseen domains.
"""

import torch
from torch import Tensor, nn

from ...core.devices import at_least_float32
from ...core.ranks import Ranks
from ...settings.declared import Settings

_RUNNING_RATE = 0.05
_DOMAINS_FOR_A_MEAN = 4  # the mean of a step with fewer domains cannot stand for that of all


class NoCentring(nn.Module):
    """The paper's network: the features go on as they are."""

    def forward(self, features: Tensor, ranks: Ranks | None) -> Tensor:
        """`ranks` is given in a training step, and only then."""
        return features

    def fold_into(self, layer: nn.Linear) -> None:
        """Change the next layer so that it does this one's work too."""


class Centring(NoCentring):
    """`scale * (features - mean)`. The mean is the batch's in a training step, and the last step's otherwise."""

    mean: Tensor

    def __init__(self, width: int, scale: float, has_narrow_steps: bool) -> None:
        super().__init__()
        self.scale = scale
        self.has_narrow_steps = has_narrow_steps
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, features: Tensor, ranks: Ranks | None) -> Tensor:
        """See `NoCentring.forward`."""
        mean = self.mean if ranks is None else self._mean_of_step(features, ranks)
        return torch.add(-self.scale * mean, features, alpha=self.scale)

    def fold_into(self, layer: nn.Linear) -> None:
        """W · s(f - m) + b = (sW) · f + (b - sW · m)"""
        layer.weight.mul_(self.scale)
        layer.bias.sub_(layer.weight @ self.mean)

    def _mean_of_step(self, features: Tensor, ranks: Ranks) -> Tensor:
        has_one_input = len(features) == 1 and ranks.size == 1
        if self.has_narrow_steps or has_one_input:
            return self.mean.lerp_(ranks.mean(at_least_float32(features.detach())), _RUNNING_RATE)
        mean = ranks.mean(at_least_float32(features))
        # The loss lets the mean drift, so a running mean would lag. Weight averaging smooths it as it does the weights.
        self.mean.copy_(mean.detach())
        return mean


def make_centring(width: int, settings: Settings, num_domains: int) -> NoCentring:
    """The centring that the settings ask for, on features of this width."""
    if settings.centred_scale is None:
        return NoCentring()
    domains_per_step = settings.domains_per_step or num_domains
    has_narrow_steps = domains_per_step < min(_DOMAINS_FOR_A_MEAN, num_domains)
    return Centring(width, settings.centred_scale, has_narrow_steps)
