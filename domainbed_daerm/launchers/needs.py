"""What a job needs of the machine, and of other jobs. It follows from the job's resolved settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

GIB = 2**30
# Rough peaks of one job on a CPU. A ResNet-50 step on 96 images of 224 by 224 holds about 9 GiB of activations.
SMALL_JOB = 1 * GIB
MEDIUM_JOB = 4 * GIB
LARGE_JOB = 16 * GIB
_ROWS_OF_A_USUAL_STEP = 96
_USUAL_SIDE = 224
# These say how a prototype is used, so jobs that differ only in them share one Φ.
_AFTER_PRETRAINING = ("proto_standardize", "proto_scale", "proto_gain", "proto_redraw")


@dataclass(frozen=True)
class Needs:
    """What a launcher must know of a job before it starts.

    Attributes
    ----------
    memory
        The job's peak on a CPU, in bytes.
    rows_per_step
        The inputs in one training step. The job's memory on a GPU grows with them.
    pretraining
        A key that is equal among the jobs that share one cached pretraining, or None if the job has none to share.
    wants_gpu
        False if the job was told to stay on the CPU.
    """

    memory: int = SMALL_JOB
    rows_per_step: int = 1
    pretraining: str | None = None
    wants_gpu: bool = True


def memory_with_backbone(backbone: str, rows_per_step: int, side: int) -> int:
    """The peak on a CPU, in bytes, of a job that trains a pretrained backbone on images of `side` by `side`."""
    if side <= _USUAL_SIDE // 2:
        usual_peak = MEDIUM_JOB  # a quarter of the pixels, or fewer
    else:
        usual_peak = MEDIUM_JOB if backbone.startswith("resnet18") else LARGE_JOB
    # Activations grow with the pixels of a step.
    relative_pixels = (rows_per_step / _ROWS_OF_A_USUAL_STEP) * (side / _USUAL_SIDE) ** 2
    return int(usual_peak * max(relative_pixels, 1))


def pretraining_key(hparams: Mapping[str, Any], training_data: object) -> str | None:
    """The `pretraining` of an adaptive algorithm's job.

    Parameters
    ----------
    hparams
        The job's settings, with its algorithm's defaults for its network filled in.
    training_data
        Any JSON value that is equal among jobs with the same training inputs.
    """
    if not hparams.get("proto_steps"):
        return None
    if hparams.get("proto_source") in ("none", "mean"):
        return None  # the first has no Φ, and the second's depends on the job's draw
    names = [name for name in hparams if name.startswith("proto_") and name not in _AFTER_PRETRAINING]
    names += ["backbone", "backbone_weights", "image_size"]
    return json.dumps([training_data, {name: hparams.get(name) for name in names}], sort_keys=True)
