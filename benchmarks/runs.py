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


@dataclass(frozen=True)
class Work:
    """`held_out[trial]` lists the test domains of that trial's runs. Costly algorithms get one in `thin`."""

    data: str
    held_out: list[list[list[int]]]
    steps: int = 501
    batch_size: int = 64
    thin: int = 1

    def job(self, folder: Path, name: str, trial: int, envs: list[int], label: str = "", **hparams: Any) -> Job:
        return Job(
            self.data,
            str(folder / f"{label or name}-trial{trial}-env{envs[0]}"),
            name,
            test_envs=[f"index:{env}" for env in envs],
            steps=self.steps,
            checkpoint_freq=100 * max(self.steps // 1000, 1),
            seed=100 * trial + envs[0],
            trial_seed=trial,
            hparams={"batch_size": self.batch_size, "eval_train_points": 16, **hparams},
        )


def given_work(files: list[str]) -> dict[str, Work]:
    """For each NAME=FILE.npz: every domain in turn, or of more than six a quarter at a time."""
    work = {}
    for name, file in (text.split("=") for text in files):
        count = len(open_dataset(file, Settings()).domains)
        if count <= 6:
            work[name] = Work(file, [[[env] for env in range(count)]] * TRIALS, thin=count)
        elif count <= 12:
            work[name] = Work(file, [[list(range(fold, count, 4)) for fold in range(4)]] * TRIALS, 501, 32, thin=4)
        else:
            work[name] = Work(file, [[list(range(trial, count, 4))] for trial in range(TRIALS)], 1001, 8)
    return work


def train_missing(jobs: list[Job]) -> None:
    unique = {job.output_dir: job for job in jobs}
    train_all([job for folder, job in unique.items() if not Path(folder, "done").exists()])


def selected(job: Job) -> dict[str, Any]:
    return max(read_run(Path(job.output_dir), []), key=lambda record: record["val_acc"])


def score(by_trial: pd.Series) -> Score:
    return Score(by_trial.mean(), by_trial.sem())
