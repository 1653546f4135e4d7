"""`compare`: what `daerm compare` does, for a caller in Python and without a folder."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from .core.errors import DaermError
from .core.progress import progress, progress_hidden, say
from .report.contents import verdict
from .report.runs import Run
from .report.selection import Gain, as_table, best_checkpoint, differences
from .settings.job import METRICS, RECOMMENDED
from .training.fitting import called_from_python, job_and_data
from .training.holding_out import BASELINE, Fold, Plan, peer_record
from .training.loop import Journal, Loop, Record
from .training.preparation import prepare_on

_DECIDED_HERE = ("algorithm", "seed", "trial_seed", "train_envs", "val_envs", "test_envs")


def compare(
    x: Any,
    y: Any = None,
    domains: Any = None,
    algorithms: Sequence[str] = (RECOMMENDED,),
    steps: int | None = None,
    hparams: Mapping[str, Any] | None = None,
    *,
    n_trials: int = 3,
    groups: int = 6,
    peers: Sequence[str] | None = None,
    subjects: Any = None,
    quiet: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Will adapting help on this data? Hold out each domain in turn, and compare with ERM and with scikit-learn.

    The scores are those of `daerm compare`. No file is left behind.

    Parameters
    ----------
    x, y, domains
        As for `fit`.
    algorithms : sequence of str
        Those to compare with ERM.
    steps, hparams
        As for `fit`. ERM gets them too.
    n_trials : int
        The number of repeats, with other splits and seeds. One cannot tell a gain from noise.
    groups : int
        More domains than this are held out in this many groups.
    peers : sequence of str, optional
        Any of "LogisticRegression", "ExtraTrees" and "GradientBoosting". By default, vectors get all three.
    subjects : array-like or str, optional
        As for `fit`.
    quiet : bool
        Whether to show nothing but warnings. Otherwise the verdict is printed.
    **options
        Other keywords of `fit`, such as `metric="auroc"`.

    Returns
    -------
    pandas.DataFrame
        A row for each algorithm and peer. It has the score in percent on each unseen domain, their `mean`, and the
        `gain` over ERM, whose 95% interval is from `gain_low` to `gain_high`. `attrs["verdict"]` says it in words.

    Examples
    --------
    >>> import numpy as np
    >>> from domainbed_daerm import compare
    >>> rng = np.random.default_rng(0)
    >>> site = np.repeat(["north", "south"], 100)
    >>> y = rng.integers(2, size=200)
    >>> x = rng.normal(size=(200, 5)) + y[:, None]
    >>> table = compare(x, y, site, steps=10, n_trials=1, peers=["ExtraTrees"], quiet=True)
    >>> table.index.tolist()
    ['ERM', 'DAMatch', 'ExtraTrees']
    >>> table.columns.tolist()
    ['north', 'south', 'mean', 'gain', 'gain_low', 'gain_high']
    """
    for name in options.keys() & _DECIDED_HERE:
        raise DaermError(f"compare decides {name!r} for each run. Leave it out, and see `algorithms` and `n_trials`.")
    if n_trials < 1:
        raise DaermError(f"n_trials must be 1 or more, not {n_trials}.")
    algorithms = [algorithms] if isinstance(algorithms, str) else algorithms
    given = {"algorithm": [BASELINE, *algorithms][-1], "steps": steps, "hparams": hparams or {}, **options}
    with called_from_python(quiet):
        job, dataset, _ = job_and_data(x, y, domains, subjects, given, quiet)
        plan = Plan.of(dataset, job, algorithms, peers, n_trials, groups)
        runs = [run for fold in progress(plan.folds(), "Comparing") for run in _runs_of(plan, fold)]

    selected = as_table(best_checkpoint(run, env, BASELINE) for run in runs for env in run.scored_envs)
    table = _table_of(selected, [*plan.algorithms, *plan.peers], dataset.names)
    table.attrs["verdict"] = "\n".join(verdict(selected))
    if not quiet:
        say(table.attrs["verdict"])
    return table


def _runs_of(plan: Plan, fold: Fold) -> Iterator[Run]:
    def run_of(records: list[Record]) -> Run:
        metric = METRICS[fold.job.metric]
        return Run("", Path(), records[0]["args"], records, is_done=True, group=tuple(fold.group), metric=metric)

    for algorithm in plan.algorithms:
        prepared = prepare_on(plan.dataset, dataclasses.replace(fold.job, algorithm=algorithm))
        with progress_hidden(True):
            log = Loop(prepared, Journal(), quiet=True).run()
        yield run_of(log.records)
        if algorithm == BASELINE:
            yield from (run_of([peer_record(peer, prepared)]) for peer in plan.peers)


def _table_of(selected: pd.DataFrame, methods: list[str], domains: list[str]) -> pd.DataFrame:
    by_domain = 100 * selected.pivot_table("test", "algorithm", "env")
    by_domain = by_domain.reindex(index=methods, columns=range(len(domains)))
    gains = {name: Gain.of(paired) for name, paired in differences(selected).groupby("algorithm")}
    bounds = {name: [gain.mean, gain.mean - gain.margin, gain.mean + gain.margin] for name, gain in gains.items()}
    summary = pd.DataFrame(bounds, ["gain", "gain_low", "gain_high"], dtype=float).T.reindex(methods)
    summary.insert(0, "mean", by_domain.mean(axis=1))
    return pd.concat([by_domain.set_axis(domains, axis=1), summary], axis=1)
