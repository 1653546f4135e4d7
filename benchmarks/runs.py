"""Many short runs of `daerm train`, resumable, and their selected records."""

from pathlib import Path
from typing import Any

import pandas as pd

from domainbed_daerm.report.records import read_run
from domainbed_daerm.report.tables import Score
from domainbed_daerm.settings.job import Job
from domainbed_daerm.training.pool import train_all


def train_missing(jobs: list[Job]) -> None:
    unique = {job.output_dir: job for job in jobs}
    train_all([job for folder, job in unique.items() if not Path(folder, "done").exists()])


def selected(job: Job) -> dict[str, Any]:
    return max(read_run(Path(job.output_dir), []), key=lambda record: record["val_acc"])


def score(by_trial: pd.Series) -> Score:
    return Score(by_trial.mean(), by_trial.sem())
