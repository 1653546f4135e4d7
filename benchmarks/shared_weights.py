"""Fits the weights that the Calibrator starts from, and keeps where nothing can be rehearsed.

    python benchmarks/shared_weights.py FOLDER OUTPUT_DIR

FOLDER holds the development sets, as for sites.py. The rehearsals are kept in OUTPUT_DIR, so repeating the command goes
on where it stopped. It prints how the weights do on datasets that were left out of the fit, and then fits them to all
and writes OUTPUT_DIR/shared_weights.json. To use that, copy it into domainbed_daerm/adapters.
"""

import argparse
import json
import multiprocessing
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from site_protocol import Sites
from torch import Tensor

from domainbed_daerm.adapters.objective import (
    SHARED_WEIGHTS_FILE,
    Objective,
    Rehearsal,
    minimised,
    unadapted_weights,
)
from domainbed_daerm.adapters.terms import GATES, TERMS, strengths
from domainbed_daerm.algorithm.first_phase import Driver
from domainbed_daerm.core.processes import usable_cores
from domainbed_daerm.core.progress import progress
from domainbed_daerm.data import in_memory
from domainbed_daerm.data.feed import Feed
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.job import Training
from domainbed_daerm.settings.reading import Reading
from domainbed_daerm.storage.files import replacing, write_text
from domainbed_daerm.training.preparation import prepare_on
from domainbed_daerm.variants.rehearsing import rehearse

# For each number of views, the algorithms and the value of `calibrate` that are rehearsed. One view is what images and
# users' own modules get, and on vectors it takes `classes`.
TRAININGS = {1: (("ERM", "DAMatch"), "classes"), 2: (("ERM", "DAMatch"), "both")}
PULL = 0.002  # towards the start, which corrects little
_FIRST_STRENGTH = 0.1
_FOLDS = 4
_ROUNDS = 60


def file_of_rehearsals(file: Path, views: int, output_dir: Path) -> Path:
    """Rehearse on all sites of one dataset, unless that has been done, and say where the results are kept."""
    kept = output_dir / f"{file.stem}-{views}.pt"
    if not kept.exists():
        warnings.simplefilter("ignore")
        algorithms, calibrate = TRAININGS[views]
        found = [vars(rehearsal) for name in algorithms for rehearsal in _rehearse(file, name, calibrate)]
        with replacing(kept) as scratch:
            torch.save(found, scratch)
    return kept


def _read(kept: Path) -> list[Rehearsal]:
    return [Rehearsal(**fields) for fields in torch.load(kept, weights_only=True)]


def _rehearse(file: Path, algorithm: str, calibrate: str) -> list[Rehearsal]:
    sites = Sites.read(file)
    sites = sites.filled_from(np.ones(len(sites.y), dtype=bool))
    dataset, _ = in_memory.labelled(sites.x, sites.y, sites.site, Settings(), Reading(allow_suspect=True))
    job = Training(algorithm=algorithm, hparams={"calibrate": calibrate})
    prepared = prepare_on(dataset, job)
    domains = prepared.dataset.domains
    driver = Driver(
        Feed([domain.inputs for domain in domains], torch.device("cpu")),
        read_labels=lambda: [domain.labels for domain in domains],
    )
    shape = prepared.dataset.input_shape
    classes = len(dataset.classes)
    steps = prepared.hparams["rehearsal_steps"]
    return list(rehearse(lambda count: prepared.kind(shape, classes, count, prepared.hparams), driver, steps, 0, False))


def fitted(objectives: Sequence[Objective]) -> Tensor:
    """The weights with the least mean loss. Each dataset counts alike."""

    def loss(weights: Tensor) -> Tensor:
        return torch.stack([objective(weights) for objective in objectives]).mean()

    # A term whose strength is 0 has no gradient, so each starts a little above that.
    start = unadapted_weights()
    start[1:-1, 0] = _FIRST_STRENGTH
    return minimised(loss, start, PULL, _ROUNDS)


def gains_by_kind(rehearsals: Sequence[Rehearsal], weights: Tensor) -> pd.Series:
    """The points of accuracy that these weights add to the logits of the first view."""

    def accuracy(rehearsal: Rehearsal, weights: Tensor) -> float:
        predicted = (rehearsal.values @ strengths(weights, rehearsal.gates)).argmax(1)
        return 100 * float((predicted == rehearsal.labels).float().mean())

    gains = [accuracy(rehearsal, weights) - accuracy(rehearsal, unadapted_weights()) for rehearsal in rehearsals]
    return pd.Series(gains).groupby([rehearsal.kind for rehearsal in rehearsals]).mean()


def carried_over(by_dataset: Sequence[Sequence[Rehearsal]]) -> pd.DataFrame:
    """For each kind of support, the gain on datasets that played no part in the weights."""
    objectives = [Objective(rehearsals) for rehearsals in by_dataset]
    gains = []
    for fold in range(min(_FOLDS, len(objectives))):
        weights = fitted([objective for number, objective in enumerate(objectives) if number % _FOLDS != fold])
        gains += [gains_by_kind(rehearsals, weights) for rehearsals in by_dataset[fold::_FOLDS]]
    return pd.DataFrame(gains).agg(["mean", "min"]).T.round(1)


def main() -> None:
    """Rehearse, fit, and write the weights."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output_dir", type=Path)
    args = parser.parse_args()
    files = sorted(args.folder.glob("*.npz"))
    if len(files) < 2:
        parser.error(f"{args.folder} needs two .npz files or more, so that one can be left out.")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers

    tables = {}
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        for views in TRAININGS:
            futures = [pool.submit(file_of_rehearsals, file, views, args.output_dir) for file in files]
            by_dataset = [_read(future.result()) for future in progress(futures, "Rehearsing")]
            print(f"Gain with {views} view(s), on datasets that were left out:\n{carried_over(by_dataset)}\n")
            weights = fitted([Objective(rehearsals) for rehearsals in by_dataset]).double().numpy().round(3)
            tables[views] = {term: dict(zip(GATES, row)) for term, row in zip(TERMS, weights.tolist())}
    write_text(args.output_dir / SHARED_WEIGHTS_FILE, json.dumps(tables, indent=2) + "\n")


if __name__ == "__main__":
    main()
