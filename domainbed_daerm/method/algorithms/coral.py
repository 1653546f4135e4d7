"""The CORAL penalty (Sun and Saenko, 2016), without and with adaptation."""

from ..losses import ExtraLosses, Outputs
from ..penalties.coral import coral
from .daerm import DAERM
from .erm import ERM
from .registry import register_algorithm


@register_algorithm
class CORAL(ERM):
    """ERM plus γ times the mean squared gap between pairs of domains' feature means and covariances."""

    baseline = "CORAL"

    def extra_losses(self, outputs: Outputs) -> ExtraLosses:
        """See `ERM.extra_losses`."""
        losses = super().extra_losses(outputs)
        return losses | {"penalty": (self.settings.mmd_gamma, coral(outputs.features))}


@register_algorithm
class DACORAL(CORAL, DAERM):
    """DA-CORAL: DA-ERM plus `mmd_gamma` times the CORAL penalty, on the hidden layer after the concatenation.

    Parameters
    ----------
    input_shape, num_classes, num_domains, hparams
        As for `ERM`.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import DACORAL
    >>> minibatches = [(torch.randn(16, 4) + shift, torch.arange(16) % 2) for shift in (0, 3)]
    >>> sorted(DACORAL((4,), num_classes=2, num_domains=2, hparams={"proto_steps": 0}).update(minibatches))
    ['loss', 'penalty']
    """
