"""Many short runs of `daerm train`, resumable, and their selected records."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.report.records import read_run
from domainbed_daerm.report.tables import Score
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.job import Job
from domainbed_daerm.training.pool import train_all

TRIALS = 3
GROUPS = 4  # into which many domains are dealt, to be held out together


@dataclass(frozen=True)
class Work:
    """The runs on one dataset.

    Attributes
    ----------
    held_out
        For each trial, the test domains of each of its runs.
    """

    data: str
    held_out: list[list[list[int]]]
    steps: int = 501
    batch_size: int = 64

    def job(self, folder: Path, algorithm: str, trial: int, envs: list[int], label: str = "", **hparams: Any) -> Job:
        """One run. Its folder is named after `label`, or else after the algorithm."""
        return Job(
            self.data,
            str(folder / f"{label or algorithm}-trial{trial}-env{envs[0]}"),
            algorithm,
            test_envs=[f"index:{env}" for env in envs],
            steps=self.steps,
            checkpoint_freq=100 * max(self.steps // 1000, 1),
            seed=100 * trial + envs[0],
            trial_seed=trial,
            hparams={"batch_size": self.batch_size, "eval_train_points": 16, **hparams},
        )


def given_work(arguments: list[str]) -> dict[str, Work]:
    """The work for each NAME=FILE, by its name."""
    pairs = [argument.split("=") for argument in arguments]
    return {name: _work_on(file) for name, file in pairs}


def _work_on(file: str) -> Work:
    """Few domains are held out in turn, and more of them a quarter at a time. Of very many, a trial has one quarter."""
    domains = len(open_dataset(file, Settings()).domains)
    if domains <= 6:
        singles = [[env] for env in range(domains)]
        return Work(file, [singles] * TRIALS)
    groups = [list(range(first, domains, GROUPS)) for first in range(GROUPS)]
    if domains <= 12:
        return Work(file, [groups] * TRIALS, batch_size=32)
    return Work(file, [[groups[trial]] for trial in range(TRIALS)], steps=1001, batch_size=8)


def train_missing(jobs: list[Job]) -> None:
    """Run the jobs that have not finished, one on each core."""
    by_folder = {job.output_dir: job for job in jobs}
    train_all([job for folder, job in by_folder.items() if not Path(folder, "done").exists()])


def selected(job: Job) -> dict[str, Any]:
    """The record that training-domain validation selects."""
    return max(read_run(Path(job.output_dir), []), key=lambda record: record["val_acc"])


def score(by_trial: pd.Series) -> Score:
    """The mean over trials, with its standard error."""
    return Score(by_trial.mean(), by_trial.sem())
