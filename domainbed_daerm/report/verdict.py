"""A comparison's tables, and the sentence that says whether its gain is beyond noise."""

import dataclasses

import pandas as pd

from ..core.errors import few
from ..settings.metrics import ACCURACY, AUROC, BALANCED
from .contents import marks_table
from .gains import gain_table
from .records import has_auroc
from .rendering import render
from .results import accuracy_flatters, accuracy_table, uneven_tables
from .selection import TRAINING_DOMAIN, metric_in, rescored
from .statistics import Gain, differences
from .sweep import Sweep
from .tables import Table

_MOST_COLUMNS = 16


def summary_tables(sweep: Sweep, selected: pd.DataFrame) -> list[Table]:
    """The accuracies, the gains and the reasons for any marks. `selected` is by training-domain validation."""
    method = TRAINING_DOMAIN.title
    tables = []
    for dataset in sorted(set(selected["dataset"])):
        tables.append(accuracy_table(sweep.records, selected, dataset, method))
        tables += uneven_tables(sweep.records, selected, dataset, method)
    tables += [gain_table(selected, method, sweep.controls), marks_table(sweep)]
    return [table for table in tables if table.rows]


def conclusion(sweep: Sweep, selected: pd.DataFrame) -> str:
    """Those tables as text, and then the `verdict`."""
    tables = summary_tables(sweep, selected)
    lines = [
        render([_without_domains(table) if len(table.header) > _MOST_COLUMNS else table for table in tables], "text")
    ]
    lines += verdict(selected)
    if metric_in(sweep.records) == AUROC:
        lines += _domains_without_auroc(sweep)
    return "\n".join(lines)


def verdict(selected: pd.DataFrame) -> list[str]:
    """A sentence on each algorithm that has a baseline, and one on the best peer."""
    lines = _sentences(selected)
    if accuracy_flatters(selected):
        lines.append("The classes are far from even, so the accuracy may mislead. With the same checkpoints:")
        lines += _sentences(rescored(selected, BALANCED))
        lines.append("To select and to judge by that, set the metric to balanced, or else to auroc.")
    return lines


def _without_domains(table: Table) -> Table:
    legend = f"{table.legend} `daerm report` has each domain."
    rows = [[row[0], row[-1]] for row in table.rows]
    return dataclasses.replace(table, header=[table.header[0], table.header[-1]], rows=rows, legend=legend)


def _domains_without_auroc(sweep: Sweep) -> list[str]:
    names = set()
    for run in sweep.jobs:
        names |= {run.args["env_names"][env] for env in run.scored_envs if not has_auroc(run.records[0], env)}
    return [f"The rows scored in {few(names)} have one class, so they have no AUROC and do not count."] if names else []


def _sentences(selected: pd.DataFrame) -> list[str]:
    is_peer = pd.Series([run.is_peer for run in selected["run"]], selected.index, dtype=bool)
    by_pair = differences(selected[~is_peer]).groupby(["dataset", "algorithm", "baseline"])
    sentences = [_sentence(algorithm, baseline, paired) for (_, algorithm, baseline), paired in by_pair]
    if not is_peer.any():
        return sentences

    best_peer, best_own = (selected[rows].groupby("algorithm")["test"].mean().idxmax() for rows in (is_peer, ~is_peer))
    paired = differences(selected.assign(baseline=best_peer))
    paired = paired[paired["algorithm"] == best_own]
    if Gain.of(paired).mean >= 0:
        return [*sentences, f"The best peer is {best_peer}. {_sentence(best_own, best_peer, paired)}"]
    return [*sentences, f"A peer wins. {_sentence(best_peer, best_own, paired.assign(gain=-paired['gain']))}"]


def _sentence(algorithm: str, baseline: str, paired: pd.DataFrame) -> str:
    gain = Gain.of(paired)
    by_domain = paired.groupby("env")["gain"].mean()
    side = "above" if gain.mean >= 0 else "below"
    metric = metric_in(paired)
    unit = "points" if metric == ACCURACY else f"points of {metric.words}"
    finding = (
        f"{algorithm} scores {abs(gain.mean):.1f} {unit} {side} {baseline} on unseen domains, "
        f"and is ahead on {(by_domain > 0).sum()} of {len(by_domain)}"
    )
    if gain.trials == 1:
        return f"{finding}; one trial cannot be told from noise, so more trials would be needed to be sure."
    if abs(gain.mean) > gain.margin:
        judgement = "beyond noise"
    else:
        judgement = "within the noise, so more trials would be needed to be sure"
    interval = f"{gain.mean - gain.margin:.1f} to {gain.mean + gain.margin:.1f}"
    return f"{finding}; that is {judgement} (95% interval {interval}, over {gain.basis})."
