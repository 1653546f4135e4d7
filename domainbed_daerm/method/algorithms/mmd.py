"""The MMD penalty (Li et al., 2018), without and with adaptation."""

from torch import Tensor

from ...core.errors import warn
from ...data.feeding.feed import Feed
from ...storage.keeper import Keeper
from ..penalties import mmd_penalty
from ..steps import Outputs
from .daerm import DAERM
from .erm import ERM
from .registry import register_algorithm


@register_algorithm
class MMD(ERM):
    """ERM plus γ times the mean squared MMD between pairs of domains' features."""

    baseline = "MMD"

    def prepare(self, feed: Feed, keeper: Keeper) -> None:
        domains = min(self.settings.domains_per_step or self.num_domains, self.num_domains)
        if (rows := domains * self.settings.batch_size) > 4096 or domains >= 100:
            warn(
                f"The MMD penalty compares all pairs of a step's {rows} inputs from {domains} domains, so its time "
                "grows with their square. Lower batch_size, or in `daerm train` set domains_per_step, say to 16."
            )
        super().prepare(feed, keeper)

    def extra_losses(self, outputs: Outputs) -> dict[str, tuple[float, Tensor]]:
        return super().extra_losses(outputs) | {"penalty": (self.settings.mmd_gamma, mmd_penalty(outputs.features))}


@register_algorithm
class DAMMD(MMD, DAERM):
    """DA-ERM plus that penalty, on the layer that joins features and prototype."""
