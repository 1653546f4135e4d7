"""What a user with vectors would pick in place of our algorithms: scikit-learn's classifiers, which do not adapt.

They get the inputs and the splits of the baseline's job, and give a record as that does.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..core.errors import DaermError, choices_hint
from ..data.domains import Dataset, Domain
from ..evaluation.metrics import Scores
from ..settings.metrics import AUROC, BALANCED, METRICS
from .checkpoint_scores import record_of, scored_splits
from .journal import Record
from .preparation import Prepared

_PENALTIES = (0.001, 0.01, 0.1, 1, 10)  # scikit-learn's C
_MOST_ROWS_FOR_A_TREE = 50_000  # a full tree's memory grows with its rows
_SCORED_TRAINING_ROWS = 500  # of each domain; no selection reads those scores
_LEAST_PROBABILITY = 1e-12  # trees give exact zeros


def _logistic_regressions(rows: int, seed: int) -> list[Any]:
    from sklearn.linear_model import LogisticRegression  # scikit-learn is slow to import.

    return [LogisticRegression(C=penalty, max_iter=300) for penalty in _PENALTIES]


def _extra_trees(rows: int, seed: int) -> list[Any]:
    from sklearn.ensemble import ExtraTreesClassifier

    sampling = {"bootstrap": True, "max_samples": _MOST_ROWS_FOR_A_TREE} if rows > _MOST_ROWS_FOR_A_TREE else {}
    return [ExtraTreesClassifier(random_state=seed, **sampling)]


def _gradient_boosting(rows: int, seed: int) -> list[Any]:
    from sklearn.ensemble import HistGradientBoostingClassifier

    return [HistGradientBoostingClassifier(random_state=seed)]


# Each gives the candidates for so many training rows, among which validation chooses.
PEERS: dict[str, Callable[[int, int], list[Any]]] = {
    "LogisticRegression": _logistic_regressions,
    "ExtraTrees": _extra_trees,
    "GradientBoosting": _gradient_boosting,
}


def peers_for(dataset: Dataset, wanted: Sequence[str] | None) -> list[str]:
    """The `wanted` peers, or by default all that can train on this data."""
    are_possible = len(dataset.input_shape) == 1 and dataset.domains[0].labels.ndim == 1
    if wanted is None:
        return list(PEERS) if are_possible else []
    for name in wanted:
        if name not in PEERS:
            raise DaermError(f"Unknown peer {name!r}. {choices_hint(name, PEERS)}")
    if wanted and not are_possible:
        raise DaermError("The peers take vectors with one label each. Turn images into `daerm features` first.")
    return list(dict.fromkeys(wanted))


def peer_record(name: str, prepared: Prepared) -> Record:
    """Train the peer of this name for the job, and give the record of the candidate that validates best."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils.class_weight import compute_sample_weight

    job = prepared.job
    training = [prepared.splits.ins[env] for env in prepared.splits.train]
    x = np.concatenate([_rows_of(domain) for domain in training])
    y = np.concatenate([domain.labels for domain in training])
    weights = compute_sample_weight("balanced", y) if job.metric == BALANCED.name else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # validation judges the result
        candidates = [candidate.fit(x, y, sample_weight=weights) for candidate in PEERS[name](len(y), job.seed)]

    records = [_scores(candidate, prepared) for candidate in candidates]
    best = max(records, key=lambda record: record[f"val_{METRICS[job.metric].ending}"] or 0)
    args = prepared.args() | {"algorithm": name, "is_peer": True, "hparams": None, "steps": None, "epochs": None}
    return {"step": 0, **best, "hparams": {}, "args": args}


def _scores(classifier: Any, prepared: Prepared) -> dict[str, float | None]:
    classes = len(prepared.dataset.classes)
    with_auroc = prepared.job.metric == AUROC.name or classes == 2
    scores = {}
    for name, split in scored_splits(prepared.splits, _SCORED_TRAINING_ROWS).items():
        probabilities = np.zeros((len(split), classes))
        probabilities[:, classifier.classes_] = classifier.predict_proba(_rows_of(split))
        scores[name] = Scores(classes, with_auroc)
        scores[name].add(torch.from_numpy(probabilities + _LEAST_PROBABILITY).log(), torch.from_numpy(split.labels))
    return record_of(scores, prepared.splits, with_auroc)


def _rows_of(domain: Domain) -> np.ndarray:
    return domain.inputs.read(np.arange(len(domain))).numpy()
