"""Runs of `daerm train` that are not leave-one-domain-out: with validation domains, or no or several test domains."""

from collections import defaultdict
from typing import NamedTuple

import pandas as pd

from ..settings.metrics import ACCURACY, Metric, metrics_to_show
from .gains import gain_table
from .records import Record, training_envs
from .runs import Run
from .selection import Candidate, as_table, choice_of, metric_in
from .statistics import mean_and_error
from .tables import Score, Table

_METRICS = ("val_acc", "val_top5", "test_acc", "test_top5")
_HEADER = ["Dataset", "Algorithm", "Testing", "Validating", "Trials"]


class _Split(NamedTuple):
    dataset: str
    test_envs: tuple[int, ...]
    validation_envs: tuple[int, ...]


def has_fixed_split(run: Run) -> bool:
    """Whether the run belongs in these tables, and not in those with a column for each test domain."""
    return not run.scored_envs and all(_has_metrics(record) for record in run.records)


def fixed_split_tables(records: pd.DataFrame) -> list[Table]:
    """The runs' accuracies, and for each split of the domains the gains on it. `records` are a Sweep's."""
    metric = metric_in(records)
    columns = _columns(metric, records)
    jobs_by_row = defaultdict(list)
    for job in records.drop_duplicates("run").itertuples():
        if has_fixed_split(job.run):
            validation_envs = job.run.validation_envs
            test_envs = tuple(env for env in job.run.held_out if env not in validation_envs)
            jobs_by_row[_Split(job.dataset, test_envs, validation_envs), job.algorithm].append(job)

    rows = []
    choices = defaultdict(list)
    for (split, algorithm), jobs in sorted(jobs_by_row.items()):
        winners = _winner_of_each_trial([job.run for job in jobs])
        marked = any(job.marked for job in jobs)
        scores = _scores([winner.record for winner in winners], list(columns), marked)
        domains = [_as_ranges(split.test_envs), _as_ranges(split.validation_envs)]
        rows.append([split.dataset, algorithm, *domains, len(winners), *scores])
        for winner in winners:
            for env in split.test_envs:
                choices[split].append(choice_of(winner, split.dataset, algorithm, jobs[0].baseline, env, marked))

    splits = {split for split, _ in jobs_by_row}
    header = _HEADER + [f"{group} {name}" for group in ("Train", "Val", "Test") for name in columns.values()]
    legend = f"{metric.title} in percent. The domains are given by their numbers."
    tables = [Table("Runs with a fixed split of domains, by validation", header, rows, len(splits) == 1, legend)]
    for split, chosen in choices.items():
        method = f"validation, testing {_as_ranges(split.test_envs)} and validating {_as_ranges(split.validation_envs)}"
        tables.append(gain_table(as_table(chosen), method))
    return tables


def _has_metrics(record: Record) -> bool:
    """Only `daerm train` records these. A run without test domains has just the first two."""
    return "val_acc" in record and all(isinstance(record[name], float) for name in _METRICS if name in record)


def _winner_of_each_trial(runs: list[Run]) -> list[Candidate]:
    by_trial: dict[int, list[Candidate]] = defaultdict(list)
    for run in runs:
        key = f"val_{run.metric.ending}"
        by_trial[run.args["trial_seed"]] += [Candidate(record[key], run, record) for record in run.records]
    return [max(by_trial[trial], key=lambda candidate: candidate.val) for trial in sorted(by_trial)]


def _columns(metric: Metric, records: pd.DataFrame) -> dict[str, str]:
    """The ending of the keys of each metric that is shown, and what the header calls it."""
    if metric != ACCURACY:
        return {metric.ending: metric.words}
    imbalance = max(record.get("imbalance", 1) for record in records["record"])
    unasked = metrics_to_show(metric, imbalance)[1:]
    return {"acc": "top-1", "top5": "top-5"} | {other.ending: other.name for other in unasked}


def _scores(winners: list[Record], endings: list[str], marked: bool) -> list[Score | None]:
    """The columns of numbers, from each trial's selected record."""
    columns = [[_on_training_domains(record, ending) for record in winners] for ending in endings]
    for group in ("val", "test"):
        columns += [[record.get(f"{group}_{ending}") for record in winners] for ending in endings]
    scores: list[Score | None] = []
    for column in columns:
        values = [value for value in column if value is not None]
        scores.append(Score(*mean_and_error(values), marked) if len(values) == len(column) else None)
    return scores


def _on_training_domains(record: Record, metric: str) -> float | None:
    """On their test rows, or else on their `out` splits if those did not select the model."""
    if f"train_test_{metric}" in record:
        names = [f"train_test_{metric}"]
    elif record["args"].get("val_envs"):
        names = [f"env{env}_out_{metric}" for env in training_envs(record)]
    else:
        return None
    if not all(isinstance(record.get(name), float) for name in names):
        return None
    return sum(record[name] for name in names) / len(names)


def _as_ranges(envs: tuple[int, ...]) -> str:
    """(1, 2, 3, 7) as "1-3 7"."""
    firsts = [env for env in envs if env - 1 not in envs]
    lasts = [env for env in envs if env + 1 not in envs]
    ranges = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts)]
    return " ".join(ranges) or "none"
