"""A comparison's tables, and the sentence that says whether its gain is beyond noise."""

import pandas as pd

from .contents import marks_table
from .rendering import render
from .results import accuracy_table, gain_table
from .selection import TRAINING_DOMAIN
from .statistics import Gain, differences
from .sweep import Sweep
from .tables import Table


def summary_tables(sweep: Sweep, selected: pd.DataFrame) -> list[Table]:
    """The accuracies, the gains and the reasons for any marks. `selected` is by training-domain validation."""
    method = TRAINING_DOMAIN.title
    tables = [accuracy_table(sweep.records, selected, dataset, method) for dataset in sorted(set(selected["dataset"]))]
    tables += [gain_table(selected, method), marks_table(sweep)]
    return [table for table in tables if table.rows]


def conclusion(sweep: Sweep, selected: pd.DataFrame) -> str:
    """Those tables as text, and then a sentence on each algorithm that has a baseline."""
    lines = [render(summary_tables(sweep, selected), "text")]
    for (_, algorithm, baseline), paired in differences(selected).groupby(["dataset", "algorithm", "baseline"]):
        lines.append(_sentence(algorithm, baseline, paired))
    return "\n".join(lines)


def _sentence(algorithm: str, baseline: str, paired: pd.DataFrame) -> str:
    gain = Gain.of(paired)
    by_domain = paired.groupby("env")["gain"].mean()
    side = "above" if gain.mean >= 0 else "below"
    finding = (
        f"{algorithm} scores {abs(gain.mean):.1f} points {side} {baseline} on unseen domains, "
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
