"""Brings what earlier releases stored up to date. No other code knows their formats."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..settings.job import Job
from .cache import images_digest

# Brings added datasets, features files and stored preprocessing up to date.

# Version 1 of an added dataset did not say how to read it. These options of a Reading read it as that release did,
# so that its results stay comparable.
_READING_OF_VERSION_1 = {
    "allow_suspect": True,
    "assume_domain_class": True,
    "ignore_split_column": True,
    "keep_number_spellings": True,
    "keep_letter_cases": True,
    "bands_come_first": True,
}
# Those releases read no publisher's config, took no digest of weights, and stored no preprocessing for float arrays.
_PREPROCESSING_BEFORE_VERSION_3 = {"backbone_config": None, "weights_digest": None, "is_for_images": True}


def upgraded_entry(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `catalog.Entry`, from the JSON of an added dataset of any version."""
    fields = {name: value for name, value in stored.items() if name != "version"}
    if stored["version"] == 1:
        fields["classes"] = []
        fields["reading"] = dict(_READING_OF_VERSION_1)
    if stored["version"] <= 2:  # Those releases took vectors on whatever scale they had.
        fields["reading"] = {**fields.get("reading", {}), "keep_scale": True}
    for names in (stored["domains"], stored.get("classes", [])):
        if len({name.casefold() for name in names}) < len(names):  # Earlier releases took such names for different.
            fields["reading"] = {**fields.get("reading", {}), "keep_letter_cases": True}
    return fields


def upgraded_preprocessing(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Preprocessing`, from those that a model or features file of any version holds."""
    # Version 1 did not say. It normalised the colour images of more than 64 pixels, and no others.
    channels, *sides = stored["image"]
    was_normalised = channels == 3 and max(sides) > 64
    return {"normalised": was_normalised, **_PREPROCESSING_BEFORE_VERSION_3, **stored}


def upgraded_features_header(stored: dict[str, Any]) -> dict[str, Any]:
    """The JSON in the `daerm` array of a features file, with every key that it has today."""
    header = {"has_repeats": False, **stored}
    if header["preprocessing"] is not None:
        header["preprocessing"] = upgraded_preprocessing(header["preprocessing"])
    return header


# Settings that earlier releases stored. They lack those that came later, and relied on other defaults.

# What each later setting was, in effect, before it existed.
BEFORE_DECLARED = {
    "normalise_all": False,
    "feature_dim": None,
    "proto_blends": 0.5,
    "proto_sketch": 0.0,
}
# The defaults of DAERM, DAMMD and DACORAL that have changed since. Those of DAERMPlus have not.
_FIRST_DEFAULTS = {
    "proto_dim": None,
    "proto_points": 500,
    "proto_standardize": True,
    "centred_scale": None,
    "proto_redraw": 0,
    "weight_average": False,
    "virtual_domains": 0.0,
}
# The settings that the release recorded for each of its adaptive jobs.
_FIRST_ADAPTIVE = {
    "proto_steps",
    "proto_domains",
    "proto_batch_size",
    "proto_support_frac",
    "proto_lr",
    "proto_weight_decay",
    "proto_dim",
    "proto_points",
    "proto_mixup",
    "proto_standardize",
    "proto_scale",
    "proto_gain",
    "proto_on_inputs",
    "proto_redraw",
    "bottleneck_dim",
    "weight_average",
    "bf16",
    "torch_compile",
}


def upgraded_hparams(hparams: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings of a model, a record or a config in today's form.

    DomainBed's records and model.pkl carry no version. A table with every setting of the first release, but without
    `feature_dim`, is one that it wrote.
    """
    if hparams.keys() >= _FIRST_ADAPTIVE and "feature_dim" not in hparams:
        return {"centred_scale": None, **BEFORE_DECLARED, **hparams}
    if "proto_augmented" in hparams:  # it had no say in what a trained model predicts
        return {name: value for name, value in hparams.items() if name != "proto_augmented"}
    return hparams


def is_of_earlier_release(stored: Mapping[str, Any]) -> bool:
    """Whether the settings of a run of `daerm train` come from before version 0.4.0."""
    return "weight_shrinkage" not in stored


def upgraded_model_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a stored model. In earlier releases, "support" was no choice but `class_mix`'s default."""
    settings = dict(upgraded_hparams(stored))
    if "matched_domains" not in settings and settings.get("class_mix") == "support":
        settings["class_mix"] = None
    return settings


def upgraded_run_settings(checkpoint: Mapping[str, Any], job: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings with which an unfinished run began, from its checkpoint's metadata and its stored job."""
    # Before `standardize`, vectors kept their scale.
    # Before `table_network`, they had DomainBed's MLP. Before `matched_domains`, no step matched any.
    # Before `screen_columns`, every cell was believed.
    as_before = {
        "standardize": False,
        "table_network": False,
        "matched_domains": 0.0,
        "screen_columns": False,
    }
    settings = {**as_before, **_stored_run_settings(checkpoint, job)}
    if is_of_earlier_release(settings) and not settings.get("backbone_config"):
        # The backbone had the statistics that timm lists under its name, whatever a look-up would find today.
        settings["backbone_config"] = {}
    return settings


def _stored_run_settings(checkpoint: Mapping[str, Any], job: Mapping[str, Any]) -> Mapping[str, Any]:
    if "settings" in checkpoint:
        return upgraded_model_settings(checkpoint["settings"])
    # A checkpoint of version 1 has them only in its records, and before the first record not at all.
    records = checkpoint.get("log", {}).get("records")
    if records:
        return upgraded_hparams(records[0]["hparams"])
    defaults = {} if job.get("algorithm") == "DAERMPlus" else _FIRST_DEFAULTS
    return {**defaults, **job.get("hparams", {}), **BEFORE_DECLARED}


# An algorithm's state in versions 1 to 3, as model files, checkpoints and DomainBed's model.pkl hold it.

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


# What earlier releases stored of an unfinished run, of a comparison, and of a run's provenance.

Fingerprints = Callable[[], dict[str, str]]  # gives `earlier_fingerprints` of today's data


def earlier_fingerprints(
    names: list[str], classes: list[str], splits: Iterable[tuple[str, np.ndarray]], paths: Sequence[str]
) -> dict[str, str]:
    """The two hashes by which earlier releases knew a job's data.

    Parameters
    ----------
    names, classes
        Those of the dataset.
    splits
        The digest of the inputs, and the labels, of each `in` split and then of each `out` split. Rows that the job
        left unused were in none.
    paths
        All image files.
    """
    digest = hashlib.sha256(json.dumps([names, classes]).encode())
    for inputs, labels in splits:
        digest.update(inputs.encode() + labels.tobytes())
    return {"the data": digest.hexdigest(), "the images": images_digest(paths)}


def upgraded_description(stored: Mapping[str, Any], now: Mapping[str, Any], earlier: Fingerprints) -> dict[str, Any]:
    """The stored description of a job or a comparison, with every entry that today's, `now`, has.

    An option that did not exist yet had its default. A digest that was not taken cannot be compared, and counts as
    equal. That of the data counts as equal if the earlier fingerprints are.
    """
    default_options = Job().identity()
    upgraded = {**now, **default_options, **stored}
    if "data_digest" not in stored:
        has_changed = any(stored.get(name, value) != value for name, value in earlier().items())
        if has_changed:
            upgraded["data_digest"] = stored["the data"]
    return upgraded


def keeps_no_digests(description: Mapping[str, Any]) -> bool:
    """Whether this is a comparison's description of version 1, which says nothing of its runs' settings either."""
    return description.get("version") == 1


def upgraded_provenance(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's provenance with every entry that it has today. Version 1 did not say what the run was made from."""
    return {"identity": {"data": None, "weights": None}, "sources": {}, "algorithm": {}, "settings": None, **stored}
