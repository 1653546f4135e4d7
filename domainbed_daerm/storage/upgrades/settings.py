"""Settings that earlier releases stored. They lack those that came later, and relied on other defaults."""

from collections.abc import Mapping
from typing import Any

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
