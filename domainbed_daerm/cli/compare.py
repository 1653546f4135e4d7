"""Will adapting help on your data? Holds out each domain in turn, and compares with ERM. Run it again to resume."""

import argparse
import dataclasses
import json
import os
import shlex
from pathlib import Path

from ..core.errors import DaermError
from ..settings.job import RECOMMENDED, Job
from .common import DATA_HELP, add_device, add_reading, path, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=DATA_HELP)
    add("--output_dir", type=path, required=True, metavar="DIR")
    add("--algorithms", nargs="+", default=[RECOMMENDED], metavar="NAME", help=f"beside ERM (default: {RECOMMENDED})")
    add("--n_trials", type=positive, default=3, help="repeats with other splits and seeds (default: %(default)s)")
    add("--groups", type=positive, default=6, help="more domains are held out in this many groups (default: 6)")
    add("--steps", type=positive, help="main steps of each run (default: by the dataset)")
    add("--checkpoint_freq", type=positive, help="evaluate every this many steps")
    add("--hparams", default="{}", metavar="JSON", help="settings for every run, ERM's too; see docs/settings.md")
    add("--command_launcher", choices=("parallel", "slurm", "local"), default="parallel")
    add_reading(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..launchers import launch
    from ..report.plots import plot_sweep
    from ..report.records import read_sweep
    from ..report.selection import select_each_run
    from ..report.verdict import conclusion
    from ..training.loop import train

    jobs = _jobs(args)
    left = [job for job in jobs if not Path(job.output_dir, "done").exists()]
    print(f"{len(jobs)} runs, of which {len(jobs) - len(left)} are finished.", flush=True)
    os.environ.setdefault("DAERM_SLURM_WAIT", "true")
    if args.command_launcher == "local":
        for job in left:
            train(job)
    else:
        lines = [shlex.join(["python", *job.words(), "--output_dir", job.output_dir]) for job in left]
        launch(args.command_launcher, lines)
    if unfinished := [job for job in jobs if not Path(job.output_dir, "done").exists()]:
        raise DaermError(f"{len(unfinished)} runs have not finished. Repeat this command when they have.")
    records = read_sweep(*(Path(job.output_dir) for job in jobs)).records
    selected = select_each_run(records)
    print(f"Saved {', '.join(str(p) for p in plot_sweep(records, selected, args.output_dir) if p.suffix == '.png')}.\n")
    print(conclusion(records, selected))


def _jobs(args: argparse.Namespace) -> list[Job]:
    """Bad data and settings stop here, and not in every run."""
    from ..core.ranks import ALONE
    from ..data.checks.task import act_on, held_out_findings
    from ..data.readers.text import parse_json_object
    from ..data.sources import is_named
    from ..data.splits import Splits
    from ..method.algorithms.registry import find_algorithm
    from ..settings.reading import Reading
    from ..storage.atomic import write_text
    from ..training.preparation import prepare

    names = [find_algorithm(name).name for name in dict.fromkeys(["ERM", *args.algorithms])]
    data = args.data if is_named(args.data) else str(path(args.data).absolute())
    options = {name: getattr(args, name) for name in ("steps", "checkpoint_freq", "skip_unreadable", "device")}
    options |= Reading.among(vars(args)).options() | {"hparams": parse_json_object(args.hparams, "--hparams")}
    job = Job.read({"data": data, "output_dir": str(args.output_dir), "algorithm": names[-1], **options})
    prepared = prepare(dataclasses.replace(job, device="cpu"), ALONE, None)  # the GPU is the runs'
    count = len(prepared.dataset.domains)
    if min(count, args.groups) < 2:
        raise DaermError(
            "A comparison needs two domains or more, and as many --groups: one to hold out, one to train on."
        )
    groups = [list(range(first, count, args.groups)) for first in range(min(count, args.groups))]
    for group in groups:
        splits = Splits.of(prepared.dataset, [], group, job.holdout_fraction, 0)
        act_on([found for found in held_out_findings(prepared.dataset, splits) if found[0]], prepared.dataset.reading)

    now = {k: v for k, v in prepared.identity().items() if k not in ("algorithm", "data")} | {"groups": groups}
    now = json.loads(json.dumps({"version": 1, **now}))
    if (note := args.output_dir / "comparison.json").exists():
        then = parse_json_object(note.read_text(), str(note))
        if changed := [name for name in then if then[name] != now.get(name)]:
            raise DaermError(
                f"{args.output_dir} holds runs that differ in {', '.join(changed)}. Choose another folder."
            )
    write_text(note, json.dumps(now))
    return [
        dataclasses.replace(
            job,
            output_dir=str(args.output_dir.absolute() / f"{name}-trial{trial}-group{group[0]}"),
            algorithm=name,
            test_envs=[f"index:{env}" for env in group],
            seed=1000 * trial + group[0],
            trial_seed=trial,
        )
        for trial in range(args.n_trials)
        for group in groups
        for name in names
    ]
