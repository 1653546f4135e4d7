"""Hands the jobs of DomainBed's sweep to our launchers, with the needs and the schedule of each."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
from ..launchers.commands import LARGE_JOB, MEDIUM_JOB, SMALL_JOB, Command, Needs, memory_with_backbone, pretraining_key
from ..launchers.halving import SweepJob, schedule_of
from ..launchers.launching import launch
from ..launchers.pruning import PrunedSweep
from ..storage import catalog
from ..variants.registry import registered
from .script import all_sweep_lines

# What a job of DomainBed's sweep will need, worked out from its flags before it starts.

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


# Hands DomainBed's sweep to the launchers' pruning, with the schedule of each job.


def launch_pruned(launcher: str, selection: str, lines: list[str], preload: Callable[[], None]) -> None:
    """Prune the running sweep, and exit with a message if that fails.

    Parameters
    ----------
    launcher, preload
        As for `launch`.
    selection
        The method whose validation score ranks the draws.
    lines
        The commands that the sweep has handed over. They lack the jobs that it has launched before.
    """
    # The sweep has made a folder for each. Without one, a stopped job is "not launched", and a full sweep runs it.
    for line in lines:
        Command(line).release()
    try:
        commands = sized_commands(all_sweep_lines())
        if not commands:
            return
        added_datasets = catalog.entries()
        jobs = {_sweep_job(command, added_datasets): command for command in commands}
        folder = Path(commands[0].flags["output_dir"]).parent
        PrunedSweep(folder, jobs, selection, lambda part: launch(launcher, part, preload, whole=commands)).run()
    except DaermError as error:
        raise SystemExit(f"DAERM_PRUNE: {error}") from None


def _sweep_job(command: Command, added_datasets: Mapping[str, catalog.Entry]) -> SweepJob:
    from domainbed import datasets

    if not command.is_domainbed_training:
        raise DaermError(f"It can shorten only the jobs of DomainBed's train script, and not: {command.line}")
    flags = command.flags
    try:
        given = dict(json.loads(flags.get("hparams") or "{}"))
        hparams = resolved_hparams(flags, added_datasets)
    except (ValueError, TypeError) as error:
        raise DaermError(f"Cannot work out the settings of {command}: {error}. Check --hparams.") from error
    dataset = datasets.get_dataset_class(flags["dataset"])
    steps = int(flags.get("steps", 0)) or dataset.N_STEPS
    checkpoint_freq = int(flags.get("checkpoint_freq", 0)) or dataset.CHECKPOINT_FREQ
    return SweepJob(
        name=Path(flags["output_dir"]).name,
        dataset=flags["dataset"],
        algorithm=flags["algorithm"],
        trial=int(flags["trial_seed"]),
        test_envs=tuple(int(env) for env in flags["test_envs"].split()),
        draw=int(flags["hparams_seed"]),
        schedule=schedule_of(flags["algorithm"], hparams, given, steps, checkpoint_freq),
    )
