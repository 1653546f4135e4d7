"""The MMD penalty (Li et al., 2018), without and with adaptation."""

from torch import Tensor

from ..penalties import mmd_penalty
from ..steps import Outputs
from .daerm import DAERM
from .erm import ERM
from .registry import register_algorithm


@register_algorithm
class MMD(ERM):
    """ERM plus γ times the mean squared MMD between pairs of domains' features."""

    baseline = "MMD"

    def extra_losses(self, outputs: Outputs) -> dict[str, tuple[float, Tensor]]:
        return super().extra_losses(outputs) | {"penalty": (self.settings.mmd_gamma, mmd_penalty(outputs.features))}


@register_algorithm
class DAMMD(DAERM, MMD):
    """DA-ERM plus that penalty, on the layer that joins features and prototype."""
