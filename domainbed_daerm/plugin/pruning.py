"""Hands DomainBed's sweep to the launchers' pruning, with the schedule of each job."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from ..core.errors import DaermError
from ..launchers.commands import Command
from ..launchers.launching import launch
from ..launchers.pruning.halving import SweepJob
from ..launchers.pruning.schedule import schedule_of
from ..launchers.pruning.sweep import PrunedSweep
from ..storage import catalog
from .script import all_sweep_lines
from .sizing import resolved_hparams, sized_commands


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
