"""The plan of a comparison: every algorithm, in every trial, with each group of domains held out in turn."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..algorithm.registry import find_algorithm
from ..core.errors import DaermError, few, option
from ..core.progress import note
from ..data.checks.task import act_on, held_out_findings
from ..data.domains import Dataset
from ..data.names import TRAIN
from ..data.splits import Splits
from ..settings.job import Training
from .peers import peers_for
from .preparation import Prepared, prepare_on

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
