"""An algorithm's state in versions 1 and 2, as model files, checkpoints and DomainBed's model.pkl hold it."""

from typing import Any

from torch import Tensor

from .datasets import upgraded_preprocessing

# The old name of each tensor that has moved, and its name today.
_MOVED = {
    "encoder.centre": "encoder.standardiser.centre",
    "encoder.scale": "encoder.standardiser.scale",
    "encoder.points": "encoder.redraws.points",
    "encoder.counts": "encoder.redraws.counts",
    "network.gain.weight": "network.gain.linear.weight",
    "average.gain.weight": "average.network.gain.linear.weight",
    "calibration.reference": "calibration.moments",
    "calibration.mix": "calibration.class_mix",
}


def upgrade_state(state: dict[str, Tensor], prefix: str = "") -> None:
    """Give the tensors whose names begin with `prefix` today's names, in place. Today's state stays as it is."""
    # These two existed even where prototypes were not redrawn.
    points = state.get(f"{prefix}encoder.points")
    if points is None or points.numel() == 0:
        state.pop(f"{prefix}encoder.points", None)
        state.pop(f"{prefix}encoder.counts", None)
    for key in [key for key in state if key.startswith(prefix)]:
        name = key.removeprefix(prefix)
        if name in _MOVED:
            state[prefix + _MOVED[name]] = state.pop(key)
        elif name.startswith("average.") and not name.startswith("average.network."):
            state[prefix + name.replace("average.", "average.network.", 1)] = state.pop(key)


def upgraded_status(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Status`. Version 1 kept the classes and the preprocessing in a table of their own."""
    fields = dict(stored)
    fields.update(fields.pop("about", {}))
    if fields.get("preprocessing"):
        fields["preprocessing"] = upgraded_preprocessing(fields["preprocessing"])
    return fields
