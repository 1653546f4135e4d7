"""DAMatch against ERM and its peers, on unseen sites of every kind, with default settings.

    python benchmarks/sites.py FOLDER OUTPUT_DIR [--seeds 3] [--algorithms ERM DAMatch]

FOLDER holds an .npz for each dataset; see site_protocol.py. Repeating the command goes on where it stopped.
"""

import argparse
import json
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import site_tables
from common import hardware
from site_protocol import WHOLE, Sites
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from domainbed_daerm import fit
from domainbed_daerm.core.processes import usable_cores
from domainbed_daerm.core.progress import progress
from domainbed_daerm.model import Model
from domainbed_daerm.report.tables import render
from domainbed_daerm.storage.files import write_text

Row = dict[str, Any]

LABELS = 30
_FEWEST_SCORED = 10  # beside the labelled rows
_LEAST_PROBABILITY = 1e-4  # trees give exact zeros


def tuned_logistic(x: np.ndarray, y: np.ndarray, site: np.ndarray, seed: int) -> Any:
    """Its penalty is the one that does best on training sites that are held out in turn."""
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300, tol=1e-3))
    folds = GroupKFold(min(len(set(site)), 3))
    return GridSearchCV(pipeline, {"logisticregression__C": [0.001, 0.01, 0.1, 1, 10]}, cv=folds).fit(x, y, groups=site)


def extra_trees(x: np.ndarray, y: np.ndarray, site: np.ndarray, seed: int) -> Any:
    """With scikit-learn's defaults."""
    return ExtraTreesClassifier(random_state=seed).fit(x, y)


def gradient_boosting(x: np.ndarray, y: np.ndarray, site: np.ndarray, seed: int) -> Any:
    """With scikit-learn's defaults."""
    return HistGradientBoostingClassifier(random_state=0).fit(x, y)


PEERS: dict[str, Callable[..., Any]] = dict(zip(site_tables.PEERS, (tuned_logistic, extra_trees, gradient_boosting)))
_UNSEEDED = (tuned_logistic, gradient_boosting)  # on data of this size they draw nothing, so they are trained once


@dataclass(frozen=True)
class Work:
    """All trainings of one method on one dataset, with one seed."""

    file: Path
    method: str
    seed: int
    output_dir: Path

    def rows(self) -> list[Row]:
        """A row for each test site and kind of support. They are kept in a file."""
        kept = self.output_dir / f"{self.file.stem}-{self.method}-{self.seed}.json"
        if not kept.exists():
            warnings.simplefilter("ignore")  # poor supports are meant to be warned of
            sites = Sites.read(self.file)
            rows = [row for group in sites.held_out_groups() for row in self._rows_of(sites, group)]
            write_text(kept, json.dumps(rows))
        return json.loads(kept.read_text())

    def _rows_of(self, sites: Sites, test_sites: list[int]) -> Iterator[Row]:
        is_training = ~np.isin(sites.site, test_sites)
        sites = sites.filled_from(is_training)
        training = sites.x[is_training], sites.y[is_training], sites.site[is_training]
        began = time.process_time()
        if self.method in PEERS:
            model = PEERS[self.method](*training, self.seed)
        else:
            model = fit(*training, self.method, seed=self.seed, quiet=True, allow_suspect=True)
        about = {"data": self.file.stem, "method": self.method, "seed": self.seed}
        about["training_sites"] = len(set(training[2]))
        about["seconds"] = time.process_time() - began
        for site in test_sites:
            for kind, support, scored in sites.supports(site):
                for name, scores in _scores(model, sites, kind, support, scored):
                    yield about | {"site": site, "kind": name} | scores


def _scores(model: Any, sites: Sites, kind: str, support: np.ndarray, scored: np.ndarray) -> Iterator[tuple[str, Row]]:
    """The scores for this kind of support. A whole site is also scored without its first rows, which get labels."""
    x = sites.x[scored]
    y = sites.y[scored]
    is_ours = isinstance(model, Model)
    classes = model.labels if is_ours else model.classes_
    if is_ours and len(support) < len(scored):
        probabilities = model.predict_proba(x, support=sites.x[support])
    else:
        probabilities = model.predict_proba(x)
    yield kind, _measured(probabilities, classes, y)
    if kind != WHOLE or not is_ours or len(y) < LABELS + _FEWEST_SCORED:
        return

    yield site_tables.NO_LABELS, _measured(probabilities[LABELS:], classes, y[LABELS:])
    is_labelled = (np.arange(len(y)) < LABELS) & np.isin(y, classes)
    adapted = model.adapt(x, class_mix="support", labels=np.where(is_labelled, y, np.nan))
    yield site_tables.WITH_LABELS, _measured(adapted.predict_proba(x[LABELS:]), classes, y[LABELS:])
    yield site_tables.LABELS_ALONE, _measured(*_by_labels_alone(x, y[:LABELS]), y[LABELS:])


def _by_labels_alone(x: np.ndarray, first_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A logistic regression's probabilities for the other rows, and its classes. The site is standardised first."""
    classes = np.unique(first_labels)
    if len(classes) == 1:
        return np.ones((len(x) - LABELS, 1)), classes
    scaled = StandardScaler().fit_transform(x)
    return LogisticRegression(max_iter=300).fit(scaled[:LABELS], first_labels).predict_proba(scaled[LABELS:]), classes


def _measured(probabilities: np.ndarray, classes: np.ndarray, y: np.ndarray) -> Row:
    of_true_class = (probabilities * (y[:, None] == classes)).sum(1)
    return {
        "accuracy": 100 * float(np.mean(classes[probabilities.argmax(1)] == y)),
        "log_loss": float(-np.log(np.maximum(of_true_class, _LEAST_PROBABILITY)).mean()),
    }


def main() -> None:
    """Train, score, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--algorithms", nargs="+", default=["ERM", "DAMatch"])
    args = parser.parse_args()
    files = sorted(args.folder.glob("*.npz"))
    if not files:
        parser.error(f"{args.folder} holds no .npz file.")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers

    methods = dict.fromkeys([*PEERS, "ERM", *args.algorithms, "DAMatch"])
    works = [
        Work(file, method, seed, args.output_dir)
        for seed in range(args.seeds)
        for file in files
        for method in methods
        if seed == 0 or PEERS.get(method) not in _UNSEEDED
    ]
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        results = [row for rows in progress(pool.map(Work.rows, works), "Scoring", total=len(works)) for row in rows]
    print(f"{hardware()}\n\n{render(site_tables.tables(pd.DataFrame(results)), 'markdown')}")


if __name__ == "__main__":
    main()
