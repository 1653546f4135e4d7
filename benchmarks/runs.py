"""Many short runs of `daerm train`, resumable, and their selected records."""

from pathlib import Path
from typing import Any

import pandas as pd

from domainbed_daerm.report.runs import read_run
from domainbed_daerm.report.tables import Score
from domainbed_daerm.settings.job import Job
from domainbed_daerm.training.runs import train_all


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
