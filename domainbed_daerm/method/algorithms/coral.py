"""The CORAL penalty (Sun and Saenko, 2016), without and with adaptation."""

from torch import Tensor

from ..penalties import coral
from ..steps import Outputs
from .daerm import DAERM
from .erm import ERM
from .registry import register_algorithm


@register_algorithm
class CORAL(ERM):
    """ERM plus γ times the mean squared gap between pairs of domains' feature means and covariances."""

    baseline = "CORAL"

    def extra_losses(self, outputs: Outputs) -> dict[str, tuple[float, Tensor]]:
        return super().extra_losses(outputs) | {"penalty": (self.settings.mmd_gamma, coral(outputs.features))}


@register_algorithm
class DACORAL(CORAL, DAERM):
    """DA-ERM plus that penalty, on the layer that joins features and prototype."""
