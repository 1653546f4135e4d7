"""Why a cell is empty, or rests on fewer jobs than its neighbours."""

import itertools
from collections.abc import Iterator

import pandas as pd

from ..settings.metrics import AUROC
from ..storage.pruning import Entry
from .datasets import domain_names
from .fixed_splits import has_fixed_split
from .runs import Run
from .selection import Method
from .sweep import JobKey, Sweep
from .tables import Table

_MOST_LISTED = 6


def gaps_table(sweep: Sweep, selected: pd.DataFrame, method: Method) -> Table:
    """A cell is expected to have every trial and draw that occurs anywhere on its dataset."""
    rows: list[list[str]] = []
    for dataset in sorted({job.dataset for job in sweep.jobs.values()}):
        jobs = {run: job for run, job in sweep.jobs.items() if job.dataset == dataset}
        if not any(run.records for run in jobs):
            example = next(iter(jobs))
            rows.append([dataset, "all", "all", "empty", f"No job wrote a record: {example.name} {example.fate()}"])
            continue
        if all(has_fixed_split(run) for run in jobs):
            continue
        names = domain_names(sweep.records, dataset)
        if method.needs_pairs and not any(run.is_pair for run in jobs):
            rows.append([dataset, "all", "all", "empty", _why_no_pairs(list(jobs), len(names))])
        else:
            held_back = {job: entry for job, entry in sweep.held_back.items() if job.dataset == dataset}
            rows += _gaps_in_cells(jobs, held_back, names, selected[selected["dataset"] == dataset], method)
    header = ["Dataset", "Algorithm", "Test domain", "Cell", "Reason and missing jobs"]
    return Table(f"Empty and incomplete cells, by {method.title}", header, rows)


def _why_no_pairs(runs: list[Run], domain_count: int) -> str:
    if domain_count < 3:
        return "Needs three domains or more: one to test on, one to validate on, and one to train on."
    if any(run.is_from_domainbed for run in runs):
        return "Needs the jobs with two test domains. Launch the sweep without --single_test_envs or DAERM_PRUNE."
    return "Needs a run for each pair of test domains, as DomainBed's sweep makes them."


def _gaps_in_cells(
    jobs: dict[Run, JobKey], held_back: dict[JobKey, Entry], names: list[str], selected: pd.DataFrame, method: Method
) -> Iterator[list[str]]:
    """The table's rows for one dataset."""
    finished = {job for run, job in jobs.items() if run.is_done and run.records and not run.validation_envs}
    stopped = {job for job, entry in held_back.items() if entry.state == "stopped"}
    failures = {job: f"its probe failed with {entry.error}" for job, entry in held_back.items() if entry.error}
    failures |= {job: f"{run.name} {run.fate()}" for run, job in jobs.items() if not run.is_done}
    filled = set(zip(selected["algorithm"], selected["env"]))
    dataset = next(iter(jobs.values())).dataset
    trials = sorted({job.trial for job in [*jobs.values(), *held_back]})
    draws = sorted({job.draw for job in [*jobs.values(), *held_back]})
    # `daerm compare` may hold out several domains in the run that it scores on one of them.
    held_out_with = {env: run.held_out for run in jobs for env in run.scored_envs}

    for algorithm in sorted({job.algorithm for job in jobs.values()}):
        for env, name in enumerate(names):
            if method.needs_pairs:
                held_out = [tuple(sorted({env, second})) for second in range(len(names))]
            else:
                held_out = [held_out_with.get(env, (env,))]
            grid = itertools.product(trials, draws, held_out)
            needed = [JobKey(dataset, algorithm, trial, test_envs, draw) for trial, draw, test_envs in grid]
            missing = [job for job in needed if job not in finished and job not in stopped]
            has_result = (algorithm, env) in filled
            if missing:
                state = "incomplete" if has_result else "empty"
                yield [dataset, algorithm, name, state, _describe(missing, len(needed), failures)]
            elif not has_result and next(iter(jobs)).metric == AUROC:
                yield [dataset, algorithm, name, "empty", "The rows that score it or select for it have one class."]
            elif not has_result:
                yield [dataset, algorithm, name, "empty", "Its jobs share no step, or repeat one."]


def _describe(missing: list[JobKey], needed: int, failures: dict[JobKey, str]) -> str:
    failed_first = sorted(missing, key=lambda job: job not in failures)  # those with an error say more
    listed = []
    for job in failed_first[:_MOST_LISTED]:
        fate = failures.get(job, "not run")
        listed.append(f"trial_seed {job.trial}, hparams_seed {job.draw}, test_envs {list(job.test_envs)} ({fate})")
    if len(missing) > _MOST_LISTED:
        listed.append(f"and {len(missing) - _MOST_LISTED} more")
    return f"{len(missing)} of {needed} jobs are missing: {'; '.join(listed)}"
