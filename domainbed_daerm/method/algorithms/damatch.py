"""The algorithm that we recommend. docs/method.md gives the reason for each part."""

import dataclasses

import torch

from ...data.feeding.support import Support
from ..predictor import Predictor
from .daerm import DAERM
from .registry import register_algorithm

_REACH = 1.5  # times the length of the training prototypes
_ENOUGH_POINTS = 8


@register_algorithm
class DAMatch(DAERM):
    """Averaged weights and a prototype that scales the bottleneck, calibrated to each domain's moments and classes."""

    defaults = {
        "calibrate": "both",
        **{"weight_average": True, "average_power": 1},
        **{"proto_steps": 0, "proto_dim": 128, "proto_points": 500, "proto_redraw": 8},
        **{"proto_gain": True, "proto_scale": 2.5, "centred_scale": 3.0, "feature_dim": None},
    }
    # With no pretrained features to project, Φ is trained, and the inputs' own sketch counts for more.
    small_defaults = {"proto_steps": 300, "proto_dim": None, "proto_sketch": 1.5, "virtual_domains": 0.75}

    def condition(self, unlabelled: Support) -> Predictor:
        """A prototype fades towards the centre if it lies past the training ones' reach, or rests on few points."""
        predictor = super().condition(unlabelled)
        if predictor.standardised is None:
            return predictor
        encoder = self.encoder
        longest = encoder.standardise(encoder.prototypes).norm(dim=1).max()
        reach = _REACH * longest.clamp(min=(self.settings.spread or 0) * encoder.width**0.5)
        kept = torch.nan_to_num(reach / predictor.standardised.norm(), nan=1).clamp(max=1).square()
        if predictor.prototype is not None:
            kept = kept * min(predictor.prototype.count / _ENOUGH_POINTS, 1)
        return dataclasses.replace(predictor, standardised=kept * predictor.standardised)
