"""Why a cell is empty, or rests on fewer jobs than its neighbours."""

import itertools
from collections.abc import Callable
from typing import Any

import pandas as pd

from .doubts import JOB
from .records import Sweep
from .selection import Method

_LISTED = 6


def gaps(sweep: Sweep, selected: pd.DataFrame, method: Method, names_of: Callable[[str], list[str]]) -> list[list[Any]]:
    """A cell is expected to have every trial and draw that occurs anywhere on its dataset."""
    finished = set(sweep.records[sweep.records["done"]][JOB].itertuples(index=False, name=None))
    known = pd.DataFrame(list(finished | sweep.failures.keys()), columns=JOB)
    filled = set(selected[["dataset", "algorithm", "env"]].itertuples(index=False, name=None))
    rows = []
    for dataset in sorted(set(known["dataset"])):
        jobs = known[known["dataset"] == dataset]
        if dataset not in set(sweep.records["dataset"]):
            example = next(text for job, text in sweep.failures.items() if job[0] == dataset)
            rows.append([dataset, "all", "all", "empty", f"No job wrote a record: {example}"])
            continue
        if method.needs_pairs and not any(len(envs) == 2 for envs in jobs["test_envs"]):
            reason = "Needs the jobs with two test domains. Launch the sweep without --single_test_envs."
            rows.append([dataset, "all", "all", "empty", reason])
            continue
        names = names_of(dataset)
        grid = list(itertools.product(sorted(set(jobs["trial"])), sorted(set(jobs["draw"]))))
        for algorithm, env in itertools.product(sorted(set(jobs["algorithm"])), range(len(names))):
            partners = range(len(names)) if method.needs_pairs else [env]
            needed = [(dataset, algorithm, t, tuple(sorted({env, p})), d) for t, d in grid for p in partners]
            missing, has_result = ([job for job in needed if job not in finished], (dataset, algorithm, env) in filled)
            if missing or not has_result:
                reason = _describe(missing, len(needed), sweep) if missing else "Its jobs share no step, or repeat one."
                rows.append([dataset, algorithm, names[env], "incomplete" if has_result else "empty", reason])
    return rows


def _describe(missing: list[tuple[Any, ...]], needed: int, sweep: Sweep) -> str:
    missing = sorted(missing, key=lambda job: job not in sweep.failures)  # those with an error say more
    listed = [
        f"trial_seed {job[2]}, hparams_seed {job[4]}, test_envs {list(job[3])} ({sweep.failures.get(job, 'not run')})"
        for job in missing[:_LISTED]
    ]
    more = [f"and {len(missing) - _LISTED} more"] if len(missing) > _LISTED else []
    return f"{len(missing)} of {needed} jobs are missing: {'; '.join(listed + more)}"
