"""DomainBed's three ways to choose a draw and a step (Gulrajani and Lopez-Paz, 2021), ties included."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ..settings.job import ACCURACY, Metric
from .runs import Record, Run, env_count, score, training_envs


class Candidate(NamedTuple):
    """A checkpoint that could be chosen, with its validation score."""

    val: float
    run: Run
    record: Record


class Choice(NamedTuple):
    """The checkpoint that was chosen for one trial of one cell. These are the columns of `select`'s table."""

    dataset: str
    algorithm: str
    baseline: str | None
    trial: int
    env: int
    draw: int
    step: int
    val: float
    test: float
    marked: bool
    run: Run
    record: Record


@dataclass(frozen=True)
class Method:
    """A way to select a model.

    Attributes
    ----------
    candidates
        Takes the runs of one draw and trial that hold out a test domain, and that domain.
    needs_pairs
        Whether it also reads the runs that hold out a second domain.
    """

    title: str
    candidates: Callable[[list[Run], int], list[Candidate]]
    needs_pairs: bool = False


def training_domain_score(record: Record, metric: Metric = ACCURACY) -> float:
    """The metric on the training domains' `out` splits, for a run without validation domains."""
    if metric != ACCURACY:
        # This need not be the plain mean over domains. See `validation_score`.
        return record[f"val_{metric.ending}"]
    return float(np.mean([score(record, env, "out", metric) for env in training_envs(record)]))


def _by_training_domains(runs: list[Run], env: int) -> list[Candidate]:
    """Every step, by the training domains' `out` splits."""
    return [Candidate(training_domain_score(record, run.metric), run, record) for run, record in _scored_on(env, runs)]


def _by_test_domain(runs: list[Run], env: int) -> list[Candidate]:
    """The last step alone, by the test domain's `out` split."""
    checkpoints = sorted(_scored_on(env, runs), key=lambda checkpoint: checkpoint[1]["step"])
    return [Candidate(score(record, env, "out", run.metric), run, record) for run, record in checkpoints[-1:]]


def leaving_one_out_scores(runs: list[Run], env: int) -> dict[int, float]:
    """For each step that every other domain has validated, the mean over the runs that hold out one of those too."""
    by_step: dict[int, dict[int, float]] = defaultdict(dict)  # and then by the second domain
    others = 0
    for run in runs:
        if run.is_pair:
            (second,) = set(run.held_out) - {env}
            for record in run.records:
                by_step[record["step"]][second] = score(record, second, "in", run.metric)
                others = env_count(record) - 1
    means = {}
    for step, scores in by_step.items():
        if len(scores) == others:
            defined = [scores[second] for second in sorted(scores) if not np.isnan(scores[second])]
            means[step] = np.sum(defined) / len(defined) if defined else np.nan
    return means


def _by_leaving_one_out(runs: list[Run], env: int) -> list[Candidate]:
    """Every step, by its `leaving_one_out_scores`."""
    validation = leaving_one_out_scores(runs, env)
    by_step = defaultdict(list)
    for run, record in _scored_on(env, runs):
        by_step[record["step"]].append((run, record))

    candidates = []
    for step in sorted(by_step):
        run, record = by_step[step][0]
        # As in DomainBed, a step counts only if it has one record, and every other domain has validated it.
        if len(by_step[step]) == 1 and step in validation:
            candidates.append(Candidate(validation[step], run, record))
    return candidates


def _scored_on(env: int, runs: list[Run]) -> list[tuple[Run, Record]]:
    return [(run, record) for run in runs if env in run.scored_envs for record in run.records]


TRAINING_DOMAIN = Method("training-domain validation", _by_training_domains)
METHODS = {
    "training-domain": TRAINING_DOMAIN,
    "leave-one-out": Method("leave-one-domain-out validation", _by_leaving_one_out, needs_pairs=True),
    "oracle": Method("test-domain validation (oracle)", _by_test_domain),
}


def select(records: pd.DataFrame, method: Method) -> pd.DataFrame:
    """Choose a checkpoint for each dataset, algorithm, trial and test domain.

    Parameters
    ----------
    records
        A Sweep's.

    Returns
    -------
    pandas.DataFrame
        A row for each Choice. It is `marked` if any run that the choice was made from is.
    """
    cells = defaultdict(list)
    for job in records.drop_duplicates("run").itertuples():
        envs = job.run.held_out if method.needs_pairs and job.run.is_pair else job.run.scored_envs
        for env in envs:
            cells[job.dataset, job.algorithm, job.trial, env].append(job)

    choices = []
    for (dataset, algorithm, _, env), jobs in sorted(cells.items()):
        winner = _winner([job.run for job in jobs], env, method)
        if winner is not None:
            marked = any(job.marked for job in jobs)
            choices.append(choice_of(winner, dataset, algorithm, jobs[0].baseline, env, marked))
    return as_table(choices)


def best_checkpoint(run: Run, env: int, baseline: str) -> Choice:
    """What training-domain validation chooses from a single run, as a row of `select`'s table."""
    winner = _winner([run], env, TRAINING_DOMAIN)
    assert winner is not None
    own_baseline = None if run.algorithm == baseline else baseline
    return choice_of(winner, run.args["dataset"], run.algorithm, own_baseline, env, marked=False)


def choice_of(winner: Candidate, dataset: str, algorithm: str, baseline: str | None, env: int, marked: bool) -> Choice:
    """The winner as a row of `select`'s table, with its score on the test domain `env`."""
    return Choice(
        dataset=dataset,
        algorithm=algorithm,
        baseline=baseline,
        trial=winner.run.args["trial_seed"],
        env=env,
        draw=winner.run.args["hparams_seed"],
        step=winner.record["step"],
        val=winner.val,
        test=score(winner.record, env, "in", winner.run.metric),
        marked=marked,
        run=winner.run,
        record=winner.record,
    )


def as_table(choices: Iterable[Choice]) -> pd.DataFrame:
    """A table of the choices that have a test score. It has its columns even if it is empty."""
    return pd.DataFrame([choice for choice in choices if not np.isnan(choice.test)], columns=list(Choice._fields))


def metric_in(table: pd.DataFrame) -> Metric:
    """The metric of a Sweep's records, or of what `select` made of them."""
    return ACCURACY if table.empty else table["run"].iloc[0].metric


def rescored(selected: pd.DataFrame, metric: Metric) -> pd.DataFrame:
    """The same checkpoints, with their test scores in another metric. Their records must hold it."""
    tests = [score(choice.record, choice.env, "in", metric) for choice in selected.itertuples()]
    return selected.assign(test=tests, run=[replace(run, metric=metric) for run in selected["run"]])


def _winner(runs: list[Run], env: int, method: Method) -> Candidate | None:
    """Of equal steps DomainBed takes the first, and of equal draws the last."""
    by_draw = defaultdict(list)
    for run in runs:
        by_draw[run.args["hparams_seed"]].append(run)
    winner = None
    for draw in sorted(by_draw):
        candidates = [each for each in method.candidates(by_draw[draw], env) if not np.isnan(each.val)]
        best = max(candidates, key=lambda candidate: candidate.val, default=None)
        if best is not None and (winner is None or best.val >= winner.val):
            winner = best
    return winner


# Means, errors and paired gains, in percentage points.


def mean_and_error(accuracies: Iterable[float]) -> tuple[float, float | None]:
    """The mean of the trials' accuracies in percent, and its standard error, or None if there is one trial.

    The error is DomainBed's, s / √n with an s that divides by n and not by n - 1.
    """
    values = np.array(list(accuracies), dtype=float)
    mean = float(100 * values.mean())
    if len(values) == 1:
        return mean, None
    return mean, float(100 * (values / np.sqrt(len(values))).std())


def margin_of(values: np.ndarray) -> float:
    """Half the width of the 95% t interval of a mean: t(0.975, n - 1) s / √n. It is NaN for one value."""
    count = len(values)
    if count < 2:
        return np.nan
    return float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / np.sqrt(count))


def differences(selected: pd.DataFrame) -> pd.DataFrame:
    """The rows of `selected` whose `baseline` has a result for the same trial and domain, with their `gain` over it."""
    keys = ["dataset", "baseline", "trial", "env"]
    theirs = selected[["dataset", "algorithm", "trial", "env", "test", "marked"]]
    theirs = theirs.rename(columns={"algorithm": "baseline", "test": "baseline_test", "marked": "baseline_marked"})
    ours = selected.dropna(subset=["baseline"])
    # pandas would not merge a column that held only None with one of text.
    paired = ours.astype({"baseline": object}).merge(theirs.astype({"baseline": object}), on=keys)
    paired["gain"] = 100 * (paired["test"] - paired["baseline_test"])
    is_unlike = [baseline in run.unlike_rows for run, baseline in zip(paired["run"], paired["baseline"])]
    paired["marked"] = paired["marked"] | paired["baseline_marked"] | np.array(is_unlike, dtype=bool)
    return paired


@dataclass(frozen=True)
class Gain:
    """A mean paired difference.

    Attributes
    ----------
    margin
        Half the width of its 95% t interval, or NaN if there is one trial.
    trials
        How many it is paired over.
    """

    mean: float
    margin: float
    trials: int

    @property
    def basis(self) -> str:
        """What it is paired over, in words, such as "3 trials"."""
        return f"{self.trials} trials" if self.trials > 1 else "1 trial"

    @classmethod
    def of(cls, paired: pd.DataFrame) -> "Gain":
        """From a table with `trial`, `env` and `gain`.

        Trials are the independent repeats. The domains of one trial share their seeds, and so say nothing of noise.
        """
        table = paired.pivot(index="trial", columns="env", values="gain")
        complete_trials = table.dropna()  # a trial that lacks a domain has a mean of something else
        if len(complete_trials) < 2:
            return cls(float(table.mean(axis=0).mean()), np.nan, 1)
        values = complete_trials.mean(axis=1).to_numpy(float)
        return cls(float(values.mean()), margin_of(values), len(values))
