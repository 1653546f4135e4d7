"""The algorithm that we recommend. docs/method.md gives the reason for each part."""

import dataclasses

import torch
from torch import Tensor

from ...data.feeding.support import Support
from ..encoder import DomainCode, DomainEncoder
from ..predictor import Predictor
from .daerm import DAERM
from .registry import register_algorithm

_REACH = 1.5  # a prototype fades once it is this many times as long as the longest training prototype
_ENOUGH_POINTS = 8  # and when it comes from fewer inputs than this


@register_algorithm
class DAMatch(DAERM):
    """DA-ERM with averaged weights and a prototype that scales the hidden layer, calibrated to each domain.

    Parameters
    ----------
    input_shape, num_classes, num_domains, hparams
        As for `ERM`.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import DAMatch
    >>> minibatches = [(torch.randn(16, 4) + shift, torch.arange(16) % 2) for shift in (0, 3)]
    >>> algorithm = DAMatch((4,), num_classes=2, num_domains=2, hparams={"proto_steps": 0})
    >>> _ = algorithm.update(minibatches)
    >>> algorithm.predict(torch.randn(50, 4) + 1).shape
    torch.Size([50, 2])
    """

    defaults = {
        "calibrate": "auto",
        "weight_average": True,
        "average_power": 1,
        "proto_steps": 0,
        "proto_dim": 128,
        "proto_points": 500,
        "proto_redraw": 8,
        "proto_gain": True,
        "proto_scale": 2.5,
        "centred_scale": 3.0,
        "feature_dim": None,
    }
    # With no pretrained features to project, Φ is trained, and the sketch of the inputs counts for more.
    small_defaults = {
        "proto_steps": 300,
        "proto_dim": None,
        "proto_sketch": 1.5,
        "virtual_domains": 0.75,
        "matched_domains": 0.5,
    }
    # On straightened columns, a fixed projection of the inputs does as well as a trained Φ, and costs nothing.
    vector_defaults = {
        "proto_steps": 0,
        "proto_on_inputs": True,
        "proto_dim": 64,
        "proto_sketch": 0.0,
        "proto_scale": 1.0,
        "proto_redraw": 16,
        "centred_scale": None,
        "virtual_domains": 0.5,
    }

    def condition(self, unlabelled: Support) -> Predictor:
        """As in DA-ERM, but a prototype that cannot be trusted fades towards the centre of the training ones."""
        code = self.encoder.for_domain(unlabelled)
        if isinstance(self.encoder, DomainEncoder):
            code = dataclasses.replace(code, vector=_faded(code, self.encoder))
        return self.predictor(code)


def _faded(code: DomainCode, encoder: DomainEncoder) -> Tensor:
    """The prototype times min(1, reach / its length)² times min(1, its inputs / 8)."""
    assert code.vector is not None
    longest = encoder.standardiser(encoder.prototypes).norm(dim=1).max()
    # Redraws have shown the network prototypes of this length, even if the training domains are all alike.
    typical = (encoder.settings.spread or 0) * encoder.width**0.5
    reach = _REACH * longest.clamp(min=typical)
    kept = torch.nan_to_num(reach / code.vector.norm(), nan=1).clamp(max=1).square()
    if code.prototype is not None:
        kept = kept * min(code.prototype.count / _ENOUGH_POINTS, 1)
    return kept * code.vector
