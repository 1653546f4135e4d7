"""Train ERM and DAMatch on rotated digits, holding out each of 12 angles in turn. Needs no network."""

import argparse
import os
from pathlib import Path
from typing import Any

from ..settings.job import RECOMMENDED, Job
from .common import path, positive

_MAPPED = 3  # the held-out domain of the run whose prototypes are drawn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir", type=path, default="daerm-demo", metavar="DIR", help="default: %(default)s")
    parser.add_argument("--steps", type=positive, help="main steps per run (default: 501)")


def run(args: argparse.Namespace) -> None:
    print("Rotated digits: 24 runs, each trained on 11 angles and tested on the twelfth.", flush=True)

    from ..data.builders import digits
    from ..report import plots, tables
    from ..report.records import read_sweep
    from ..report.rendering import render
    from ..report.selection import METHODS, select
    from ..training.pool import train_all

    folder, method = args.output_dir, METHODS["training-domain"]
    jobs = [
        Job(digits.NAME, str(folder / f"{name}-{angle}"), name, test_envs=[f"index:{env}"], steps=args.steps, seed=env)
        for name in (RECOMMENDED, "ERM")
        for env, angle in enumerate(digits.ANGLES)
    ]
    left = [job for job in jobs if not Path(job.output_dir, "done").exists()]
    if len(left) < len(jobs):
        print(f"Keeping the {len(jobs) - len(left)} finished runs in {folder}. For new ones, change --output_dir.")
    os.environ["DAERM_CACHE"] = "0"  # leave nothing outside the folder
    train_all(left)

    records = read_sweep(*(Path(job.output_dir) for job in jobs)).records
    selected = select(records, method)
    accuracy = tables.accuracy_table(records, selected, digits.NAME, method.title)
    # One trial has no standard error to show.
    bare = [
        [name, *(score and tables.Score(score.mean, None, score.marked) for score in scores)]
        for name, *scores in accuracy.rows
    ]
    shown = [tables.Table(accuracy.title, accuracy.header, bare), tables.gain_table(selected, method.title)]
    print("\n" + render(shown, "text"))
    saved = plots.plot_sweep(records, selected, folder)
    saved.append(_map(Path(jobs[_MAPPED].output_dir), folder / "prototypes.png"))
    print("Saved " + ", ".join(str(path) for path in saved if path.suffix == ".png"))


def _map(run: Path, output: Path) -> Path:
    from ..data.builders.digits import rotated_digits
    from ..model import load
    from ..report.plots import plot_prototypes
    from ..settings.declared import Settings

    model: Any = load(run)
    dataset = rotated_digits(Settings())
    names, new = [f"{name}°" for name in dataset.names], model.adapt(dataset.domains[_MAPPED].inputs.batches())
    new_name, known = names.pop(_MAPPED), model.trained.encoder.prototypes.numpy()
    return plot_prototypes(known, names, new.prototype.mean.numpy(), new_name, output)
