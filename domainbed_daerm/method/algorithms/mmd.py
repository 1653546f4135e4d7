"""The MMD penalty (Li et al., 2018), without and with adaptation."""

from ...core.errors import warn
from ..driver import Driver
from ..losses import ExtraLosses, Outputs
from ..penalties.mmd import mmd_penalty
from .daerm import DAERM
from .erm import ERM
from .registry import register_algorithm

# Past either of these, the penalty is most of a step's time.
_MANY_ROWS = 4096
_MANY_DOMAINS = 100


@register_algorithm
class MMD(ERM):
    """ERM plus γ times the mean squared MMD between pairs of domains' features."""

    baseline = "MMD"

    def prepare(self, driver: Driver) -> None:
        """Warn of a slow job before it begins."""
        domains = min(self.settings.domains_per_step or self.num_domains, self.num_domains)
        rows = domains * self.settings.batch_size
        if rows > _MANY_ROWS or domains >= _MANY_DOMAINS:
            warn(
                f"The MMD penalty compares all pairs of a step's {rows} inputs from {domains} domains, so its time "
                "grows with their square. Lower batch_size, or in `daerm train` set domains_per_step, say to 16."
            )
        super().prepare(driver)

    def extra_losses(self, outputs: Outputs) -> ExtraLosses:
        """See `ERM.extra_losses`."""
        losses = super().extra_losses(outputs)
        return losses | {"penalty": (self.settings.mmd_gamma, mmd_penalty(outputs.features))}


@register_algorithm
class DAMMD(MMD, DAERM):
    """DA-MMD: DA-ERM plus `mmd_gamma` times the MMD penalty, on the hidden layer after the concatenation.

    Parameters
    ----------
    input_shape, num_classes, num_domains, hparams
        As for `ERM`.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import DAMMD
    >>> minibatches = [(torch.randn(16, 4) + shift, torch.arange(16) % 2) for shift in (0, 3)]
    >>> sorted(DAMMD((4,), num_classes=2, num_domains=2, hparams={"proto_steps": 0}).update(minibatches))
    ['loss', 'penalty']
    """
