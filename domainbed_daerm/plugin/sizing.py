"""What a job of DomainBed's sweep will need, worked out from its flags before it starts."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from ..algorithm.registry import registered
from ..launchers.commands import Command
from ..launchers.needs import LARGE_JOB, MEDIUM_JOB, SMALL_JOB, Needs, memory_with_backbone, pretraining_key
from ..storage import catalog

_DECIDE_TRAINING_DATA = ("dataset", "data_dir", "trial_seed", "test_envs", "holdout_fraction")
_SMALL_SIDE = 28
_LARGE_SIDE = 224


def sized_commands(lines: list[str]) -> list[Command]:
    """The sweep's commands, each with its needs."""
    added_datasets = catalog.entries()
    commands = []
    for line in lines:
        command = Command(line)
        if command.is_domainbed_training:
            try:
                command = Command(line, _needs_of(command.flags, added_datasets))
            except (ValueError, TypeError, KeyError, NotImplementedError):
                command = Command(line, Needs(memory=LARGE_JOB))  # the job itself will say what is wrong with it
        commands.append(command)
    return commands


def resolved_hparams(flags: Mapping[str, str], added_datasets: Mapping[str, catalog.Entry]) -> dict[str, Any]:
    """The settings with which the job of these flags will run."""
    algorithm = flags["algorithm"]
    dataset = flags["dataset"]
    draw = int(flags.get("hparams_seed", 0))
    trial = int(flags.get("trial_seed", 0))
    given = dict(json.loads(flags.get("hparams") or "{}"))
    hparams = dict(_from_registry(algorithm, dataset, draw, trial))
    kind = registered().get(algorithm)
    if kind is not None and kind.name != kind.baseline:
        # Here the registry cannot see the job's --hparams, and a `backbone` among them changes our defaults.
        side = _side_of_images(dataset, added_datasets.get(dataset), given.get("image_size"))
        defaults = kind.default_hparams(kind.is_pretrained_on((3, side, side), given))
        hparams |= {name: defaults[name] for name, setting in kind.declared().items() if setting.draw is None}
    return hparams | given


def _needs_of(flags: Mapping[str, str], added_datasets: Mapping[str, catalog.Entry]) -> Needs:
    from domainbed import datasets

    dataset = flags["dataset"]
    hparams = resolved_hparams(flags, added_datasets)
    side = _side_of_images(dataset, added_datasets.get(dataset), hparams.get("image_size"))

    training_domains = datasets.num_environments(dataset) - len(flags.get("test_envs", "0").split())
    rows_per_step = max(int(hparams["batch_size"]) * training_domains, 1)
    if hparams.get("backbone"):
        memory = memory_with_backbone(hparams["backbone"], rows_per_step, side)
    elif dataset.endswith("MNIST"):
        memory = MEDIUM_JOB
    else:
        memory = SMALL_JOB if side < _LARGE_SIDE // 2 else LARGE_JOB

    kind = registered().get(flags["algorithm"])
    is_adaptive = kind is not None and kind.name != kind.baseline
    training_data = [flags.get(name) for name in _DECIDE_TRAINING_DATA]
    pretraining = pretraining_key(hparams, training_data) if is_adaptive else None
    return Needs(memory, rows_per_step, pretraining)


def _side_of_images(dataset: str, entry: catalog.Entry | None, image_size: int | None) -> int:
    """Near enough to tell which network the dataset gets. Vectors count as small images."""
    if entry is None:
        is_small = dataset in ("RotatedDigits", "Debug28") or dataset.endswith("MNIST")
        return _SMALL_SIDE if is_small else _LARGE_SIDE
    if image_size and not entry.source.lower().endswith(".npz"):
        return image_size
    return _SMALL_SIDE if entry.small else _LARGE_SIDE


@functools.cache
def _from_registry(algorithm: str, dataset: str, draw: int, trial: int) -> Mapping[str, Any]:
    from domainbed import hparams_registry
    from domainbed.lib import misc

    if draw == 0:
        return hparams_registry.default_hparams(algorithm, dataset)
    return hparams_registry.random_hparams(algorithm, dataset, misc.seed_hash(draw, trial))
