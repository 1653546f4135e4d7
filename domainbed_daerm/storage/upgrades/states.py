"""An algorithm's state in versions 1 to 3, as model files, checkpoints and DomainBed's model.pkl hold it."""

from typing import Any

import torch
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
    "calibration.reference": "calibrator.moments",
    "calibration.mix": "calibrator.class_mix",
    "calibration.moments": "calibrator.moments",
    "calibration.class_mix": "calibrator.class_mix",
    "calibration.class_means": "calibrator.class_means",
    "calibration.offset_noise": "calibrator.offset_noise",
}


def upgrade_state(state: dict[str, Tensor], prefix: str = "") -> None:
    """Give the tensors whose names begin with `prefix` today's names, in place. Today's state stays as it is."""
    # These two existed even where prototypes were not redrawn.
    points = state.get(f"{prefix}encoder.points")
    if points is None or points.numel() == 0:
        state.pop(f"{prefix}encoder.points", None)
        state.pop(f"{prefix}encoder.counts", None)
    if any(key.startswith(f"{prefix}calibration.") for key in state):
        _recipe_to_weights(state, prefix)
    for key in [key for key in state if key.startswith(prefix)]:
        name = key.removeprefix(prefix)
        if name in _MOVED:
            state[prefix + _MOVED[name]] = state.pop(key)
        elif name.startswith("average.") and not name.startswith("average.network."):
            state[prefix + name.replace("average.", "average.network.", 1)] = state.pop(key)


def _recipe_to_weights(state: dict[str, Tensor], prefix: str) -> None:
    """Before version 4, the logits were those of the fitted view, plus its evidence at some strength.

    Only `auto` stored a recipe, and only its class step counted the training mix.
    """
    noise = state.get(f"{prefix}calibration.offset_noise")
    has_class_means = noise is not None and not noise.isnan()
    if noise is not None:
        state[f"{prefix}calibration.offset_noise"] = noise.nan_to_num()
    recipe = state.pop(f"{prefix}calibration.choice", None)
    offset, classes, _, temperature = [float(has_class_means), 1.0, 1.0, 1.0] if recipe is None else recipe.tolist()

    # The rows are the terms of version 4, and the first column is the gate that is always open.
    has_two_views = has_class_means and offset > 0
    evidence = [0.0, classes] if has_two_views else [classes, 0.0]
    training_mix = 0.0 if recipe is None else 0.5 * classes
    weights = torch.zeros(6, 3)
    weights[:, 0] = torch.tensor([1.0, float(has_two_views), *evidence, 0.0, training_mix]) / temperature
    state[f"{prefix}calibrator.weights"] = weights
    state[f"{prefix}calibrator.column_steps"] = torch.tensor([offset, 0.0])


def upgraded_status(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Status`. Version 1 kept the classes and the preprocessing in a table of their own."""
    fields = dict(stored)
    fields.update(fields.pop("about", {}))
    if fields.get("preprocessing"):
        fields["preprocessing"] = upgraded_preprocessing(fields["preprocessing"])
    return fields
