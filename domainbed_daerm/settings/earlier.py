"""The settings of the first release, with which what it stored must go on working."""

from collections.abc import Mapping
from typing import Any

# What each later setting was, in effect, before it existed.
BEFORE_DECLARED = {"normalise_all": False, "feature_dim": None, "proto_blends": 0.5, "proto_augmented": True}
BEFORE_DECLARED |= {"proto_sketch": 0.0}
_FIRST_ADAPTIVE = {"proto_steps", "proto_domains", "proto_batch_size", "proto_support_frac", "proto_lr", "proto_dim"}
_FIRST_ADAPTIVE |= {"proto_points", "proto_mixup", "proto_standardize", "bottleneck_dim", "proto_scale", "proto_gain"}
_FIRST_ADAPTIVE |= {"proto_weight_decay", "proto_on_inputs", "proto_redraw", "weight_average", "bf16", "torch_compile"}


def first_defaults(pretrained: bool) -> dict[str, Any]:
    """The general defaults that have changed since."""
    changed: dict[str, Any] = {"proto_dim": None, "proto_points": 500, "proto_standardize": True}
    changed |= {"centred_scale": None, "proto_redraw": 0, "weight_average": False}
    return changed | {"proto_scale": 1.0 if pretrained else 2.0, "virtual_domains": 0.0}


def completed(hparams: Mapping[str, Any]) -> Mapping[str, Any]:
    """A table with every setting of the first release and no `feature_dim` is one that it wrote, as in model.pkl."""
    is_first = hparams.keys() >= _FIRST_ADAPTIVE and "feature_dim" not in hparams
    return {"centred_scale": None, **BEFORE_DECLARED, **hparams} if is_first else hparams
