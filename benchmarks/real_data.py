"""DAMatch against ERM, its own parts and its peers on vectors, with good supports and poor ones.

    python benchmarks/real_data.py OUTPUT_DIR NAME=FILE.npz [NAME=FILE.npz ...]

Repeating the command goes on where it stopped. It needs `pip install skada`.
"""

import argparse
import functools
import json
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import peers
import real_tables
from common import hardware
from runs import Work, given_work, train_missing
from supports import TWO_CLASSES, WHOLE, conditions

from domainbed_daerm import load
from domainbed_daerm.core.processes import usable_cores
from domainbed_daerm.core.progress import progress
from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.data.splits import Splits
from domainbed_daerm.evaluation.scoring import Adapt, score_site
from domainbed_daerm.report.rendering import render
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.job import Job
from domainbed_daerm.storage.atomic import write_text

Row = dict[str, object]

# The algorithm and the settings of each network that is trained.
TRAININGS = {
    "ERM": ("ERM", {}),
    "averaged": ("ERM", {"weight_average": True, "average_power": 1}),
    "DAERM": ("DAERM", {}),
    "DAMatch": ("DAMatch", {}),
}
ON_EVERY_SUPPORT = ("ERM", real_tables.AVERAGED, real_tables.FIXED_RECIPE, "DAMatch")


@dataclass(frozen=True)
class Fold:
    """Some test domains of one dataset, in one trial."""

    title: str
    work: Work
    folder: Path
    trial: int
    envs: list[int]

    def job(self, training: str) -> Job:
        """The job for one of `TRAININGS`."""
        algorithm, hparams = TRAININGS[training]
        return self.work.job(self.folder, algorithm, self.trial, self.envs, training, **hparams)


def our_methods(fold: Fold) -> dict[str, Adapt]:
    """Methods that differ only in how they adapt share one trained network."""
    models = {training: load(fold.job(training).output_dir) for training in TRAININGS}
    damatch = models["DAMatch"]
    return {
        "ERM": models["ERM"].adapt,
        real_tables.AVERAGED: models["averaged"].adapt,
        "ERM with T3A": models["ERM"].calibrated_by("t3a").adapt,
        "DAERM": models["DAERM"].adapt,
        "DAMatch, calibrate none": damatch.calibrated_by("none").adapt,
        real_tables.FIXED_RECIPE: damatch.calibrated_by("both").adapt,
        "DAMatch": damatch.adapt,
        real_tables.TRAINING_MIX: functools.partial(damatch.adapt, class_mix="training"),
    }


def is_tried(method: str, condition: str) -> bool:
    """Whether the tables need this method under this condition."""
    if method == real_tables.TRAINING_MIX:
        return condition in (WHOLE, TWO_CLASSES)
    return condition == WHOLE or method in ON_EVERY_SUPPORT


def scores_of(fold: Fold, of_peers: bool) -> list[Row]:
    """A row for each test domain, condition and method. They are kept in a file."""
    file = fold.folder / f"{'peers' if of_peers else 'scores'}-trial{fold.trial}-env{fold.envs[0]}.json"
    if file.exists():
        return json.loads(file.read_text())

    warnings.simplefilter("ignore")  # the poor supports are meant to be warned of
    dataset = open_dataset(fold.work.data, Settings())
    classes = len(dataset.classes)
    splits = Splits.of(dataset, [], fold.envs, fold.job("ERM").holdout_fraction, fold.trial)
    methods = peers.trained_peers(splits, classes) if of_peers else our_methods(fold)
    rows = []
    for env in fold.envs:
        rng = np.random.default_rng([fold.trial, env])
        for condition in conditions(splits.ins[env], splits.outs[env], classes, rng):
            tried = {name: adapt for name, adapt in methods.items() if is_tried(name, condition.name)}
            for method, by_split in score_site(tried, condition.site, classes).items():
                scores = by_split["scored"]
                place = {"data": fold.title, "trial": fold.trial, "env": env, "condition": condition.name}
                rows.append(place | {"method": method, "accuracy": 100 * scores.accuracy, "log_loss": scores.log_loss})
    write_text(file, json.dumps(rows))
    return rows


def all_scores(folds: list[Fold]) -> pd.DataFrame:
    """The rows of all folds, which are scored one on each core."""
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(scores_of, fold, of_peers) for fold in folds for of_peers in (False, True)]
        return pd.DataFrame([row for future in progress(futures, "Scoring") for row in future.result()])


def main() -> None:
    """Train, score, print the tables and draw OUTPUT_DIR/results.png."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("features", nargs="+", metavar="NAME=FILE.npz")
    args = parser.parse_args()
    os.environ["DAERM_HOME"] = str(args.output_dir / "home")
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers

    folds = [
        Fold(title, work, args.output_dir / title, trial, envs)
        for title, work in given_work(args.features).items()
        for trial, groups in enumerate(work.held_out)
        for envs in groups
    ]
    train_missing([fold.job(training) for fold in folds for training in TRAININGS])
    results = all_scores(folds)
    print(f"{hardware()}\n\n{render(real_tables.tables(results), 'markdown')}")
    real_tables.draw(results, args.output_dir / "results.png")


if __name__ == "__main__":
    main()
