"""Train ERM and DAMatch on rotated digits, holding out each of 12 angles in turn. Needs no network."""

import argparse
import os
from pathlib import Path

from ..settings.job import RECOMMENDED, Job
from .common import path, positive

_MAPPED_DOMAIN = 3  # the held-out domain of the run whose prototypes are drawn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("--output_dir", type=path, default="daerm-demo", metavar="DIR", help="default: %(default)s")
    parser.add_argument("--steps", type=positive, help="main steps per run (default: 501)")


def run(args: argparse.Namespace) -> None:
    """Train the runs that are not finished, print their tables, and save the plots."""
    print("Rotated digits: 24 runs, each trained on 11 angles and tested on the twelfth.", flush=True)

    from ..report.contents import summary_tables
    from ..report.plots import plot_sweep
    from ..report.selection import TRAINING_DOMAIN, select
    from ..report.sweep import read_sweep
    from ..report.tables import render
    from ..training.runs import train_all

    folder = args.output_dir
    jobs = _jobs(folder, args.steps)
    left = [job for job in jobs if not Path(job.output_dir, "done").exists()]
    if len(left) < len(jobs):
        print(f"Keeping the {len(jobs) - len(left)} finished runs in {folder}. For new ones, change --output_dir.")
    os.environ["DAERM_CACHE"] = "0"  # leave nothing outside the folder
    train_all(left)

    sweep = read_sweep(*(Path(job.output_dir) for job in jobs))
    selected = select(sweep.records, TRAINING_DOMAIN)
    print("\n" + render(summary_tables(sweep, selected), "text"))
    plots = plot_sweep(sweep.records, selected, folder)
    plots.append(_map_of_prototypes(Path(jobs[_MAPPED_DOMAIN].output_dir), folder / "prototypes.png"))
    print("Saved " + ", ".join(str(plot) for plot in plots if plot.suffix == ".png"))


def _jobs(folder: Path, steps: int | None) -> list[Job]:
    from ..data import digits

    jobs = []
    for algorithm in (RECOMMENDED, "ERM"):
        for env, angle in enumerate(digits.ANGLES):
            output_dir = str(folder / f"{algorithm}-{angle}")
            jobs.append(
                Job(
                    data=digits.NAME,
                    output_dir=output_dir,
                    algorithm=algorithm,
                    test_envs=[f"index:{env}"],
                    steps=steps,
                    seed=env,
                )
            )
    return jobs


def _map_of_prototypes(run: Path, output: Path) -> Path:
    from ..algorithm.predicting import Prototype
    from ..data.digits import rotated_digits
    from ..model import load
    from ..report.plots import plot_prototypes
    from ..settings.declared import Settings

    model = load(run)
    dataset = rotated_digits(Settings())
    training_prototypes = model.trained.state_dict()["encoder.prototypes"].numpy()
    held_out_prototype = model.adapt(dataset.domains[_MAPPED_DOMAIN].inputs.batches()).prototype
    assert isinstance(held_out_prototype, Prototype)  # only a baseline has none
    names = [f"{angle}°" for angle in dataset.names]
    held_out_name = names.pop(_MAPPED_DOMAIN)
    return plot_prototypes(training_prototypes, names, held_out_prototype.mean.numpy(), held_out_name, output)
