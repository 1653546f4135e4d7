"""The plan of a comparison: every algorithm and peer, in every trial, with each group of domains held out in turn."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.errors import DaermError, choices_hint, few, option
from ..core.progress import note
from ..data.checks import act_on, held_out_findings
from ..data.dataset import Dataset, Domain
from ..data.names import TRAIN
from ..data.splits import Splits
from ..evaluation.scoring import Scores
from ..settings.job import AUROC, BALANCED, METRICS, Training
from ..variants.registry import find_algorithm
from .checkpoint_scores import record_of, scored_splits
from .loop import Record
from .preparation import Prepared, prepare_on

# What a user with vectors would pick in place of our algorithms: scikit-learn's classifiers, which do not adapt.
#
# They get the inputs and the splits of the baseline's job, and give a record as that does.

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


# The plan of a comparison: every algorithm, in every trial, with each group of domains held out in turn.

BASELINE = "ERM"


class Fold(NamedTuple):
    """One trial with one group of domains held out, and the baseline's job for that."""

    trial: int
    group: list[int]
    job: Training


@dataclass(frozen=True)
class Plan:
    """A comparison whose data and settings have been checked.

    Attributes
    ----------
    dataset
        As it was read.
    prepared
        What all runs share, with every domain trained on that can be.
    algorithms
        The baseline, and then those that are compared with it.
    peers
        What a user would pick in their place.
    groups
        The domains on which one run is scored, by their index.
    untrainable
        The domains that have no train rows. Every run holds them out, and they are scored as one group.
    """

    dataset: Dataset
    prepared: Prepared
    algorithms: list[str]
    peers: list[str]
    trials: int
    groups: list[list[int]]
    untrainable: list[int]

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        shared: Training,
        algorithms: Sequence[str],
        peers: Sequence[str] | None,
        trials: int,
        most_groups: int,
    ) -> "Plan":
        """Deal the domains into groups. Bad data and settings stop here, and not in every run."""
        if len(dataset.domains) < 2 or most_groups < 2:
            raise DaermError(
                f"A comparison needs two domains or more, and as many {option('groups')}: one to hold out, "
                f"one to train on."
            )
        names = [find_algorithm(name).name for name in dict.fromkeys([BASELINE, *algorithms])]
        has_train_rows = [domain.splits is None or TRAIN in domain.splits for domain in dataset.domains]
        trainable = [env for env, has_rows in enumerate(has_train_rows) if has_rows]
        untrainable = [env for env, has_rows in enumerate(has_train_rows) if not has_rows]
        if not trainable:
            raise DaermError("No domain has train rows, so there is nothing to train on. Check the data's splits.")

        shared = dataclasses.replace(shared, algorithm=names[-1], test_envs=_by_index(untrainable))
        prepared = prepare_on(dataset, dataclasses.replace(shared, device="cpu"))  # the GPU is left to the runs
        prepared = dataclasses.replace(prepared, job=shared)

        groups = []
        if len(trainable) > 1:
            groups += [trainable[first::most_groups] for first in range(min(len(trainable), most_groups))]
        if untrainable:
            groups.append(untrainable)
            shown = few([dataset.names[env] for env in untrainable])
            note(f"There are no train rows in {shown}, so no run trains there. One run of each trial is scored there.")
        for group in groups:
            splits = Splits.of(dataset, [], sorted({*group, *untrainable}), shared.holdout_fraction, 0)
            act_on([finding for finding in held_out_findings(dataset, splits) if finding.stops], dataset.reading)
        return cls(dataset, prepared, names, peers_for(dataset, peers), trials, groups, untrainable)

    def folds(self) -> list[Fold]:
        """The methods of one fold share their seed and their splits, so they can be paired."""
        folds = []
        for trial in range(self.trials):
            for group in self.groups:
                job = dataclasses.replace(
                    self.prepared.job,
                    algorithm=BASELINE,
                    test_envs=_by_index(sorted({*group, *self.untrainable})),
                    seed=1000 * trial + group[0],
                    trial_seed=trial,
                )
                folds.append(Fold(trial, group, job))
        return folds


def _by_index(envs: list[int]) -> list[str | int]:
    return [f"index:{env}" for env in envs]
