"""A comparison's tables, and the sentence that says whether its gain is beyond noise."""

import pandas as pd

from ..core.errors import few
from ..settings.metrics import ACCURACY, AUROC, BALANCED
from .contents import marks_table
from .records import has_auroc
from .rendering import render
from .results import accuracy_flatters, accuracy_table, gain_table, uneven_tables
from .selection import TRAINING_DOMAIN, metric_in, rescored
from .statistics import Gain, differences
from .sweep import Sweep
from .tables import Table


def summary_tables(sweep: Sweep, selected: pd.DataFrame) -> list[Table]:
    """The accuracies, the gains and the reasons for any marks. `selected` is by training-domain validation."""
    method = TRAINING_DOMAIN.title
    tables = []
    for dataset in sorted(set(selected["dataset"])):
        tables.append(accuracy_table(sweep.records, selected, dataset, method))
        tables += uneven_tables(sweep.records, selected, dataset, method)
    tables += [gain_table(selected, method), marks_table(sweep)]
    return [table for table in tables if table.rows]


def conclusion(sweep: Sweep, selected: pd.DataFrame) -> str:
    """Those tables as text, and then a sentence on each algorithm that has a baseline."""
    lines = [render(summary_tables(sweep, selected), "text")]
    lines += _sentences(selected)
    if accuracy_flatters(selected):
        lines.append("The classes are far from even, so the accuracy may mislead. With the same checkpoints:")
        lines += _sentences(rescored(selected, BALANCED))
        lines.append("To select and to judge by that, pass --metric balanced, or else --metric auroc.")
    if metric_in(sweep.records) == AUROC:
        lines += _domains_without_auroc(sweep)
    return "\n".join(lines)


def _domains_without_auroc(sweep: Sweep) -> list[str]:
    names = set()
    for run in sweep.jobs:
        names |= {run.args["env_names"][env] for env in run.scored_envs if not has_auroc(run.records[0], env)}
    return [f"The rows scored in {few(names)} have one class, so they have no AUROC and do not count."] if names else []


def _sentences(selected: pd.DataFrame) -> list[str]:
    by_pair = differences(selected).groupby(["dataset", "algorithm", "baseline"])
    return [_sentence(algorithm, baseline, paired) for (_, algorithm, baseline), paired in by_pair]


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
    if gain.count == 1:
        return f"{finding}; one result cannot be told from noise, so more --n_trials would be needed to be sure."
    if abs(gain.mean) > gain.margin:
        verdict = "beyond noise"
    else:
        verdict = "within the noise, so more --n_trials would be needed to be sure"
    interval = f"{gain.mean - gain.margin:.1f} to {gain.mean + gain.margin:.1f}"
    return f"{finding}; that is {verdict} (95% interval {interval}, over {gain.basis})."
