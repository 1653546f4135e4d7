"""A comparison's table, and the sentence that says whether its gain is beyond noise."""

import pandas as pd

from .rendering import render
from .selection import METHODS
from .statistics import Gain, differences
from .tables import Table, accuracy_table, gain_table

_SELECTION = METHODS["training-domain"].title


def conclusion(records: pd.DataFrame, selected: pd.DataFrame) -> str:
    """`selected` is of one dataset. Every algorithm is compared with ERM."""
    selected = selected.assign(baseline=selected["algorithm"].map(lambda name: None if name == "ERM" else "ERM"))
    tables: list[Table] = [accuracy_table(records, selected, selected["dataset"].iloc[0], _SELECTION)]
    tables.append(gain_table(selected, _SELECTION))
    sentences = [_sentence(str(name), paired) for name, paired in differences(selected).groupby("algorithm")]
    return "\n".join([render([table for table in tables if table.rows], "text"), *sentences])


def _sentence(name: str, paired: pd.DataFrame) -> str:
    gain, by_domain = Gain.of(paired), paired.groupby("env")["gain"].mean()
    verdict = (
        "beyond noise"
        if abs(gain.mean) > gain.margin
        else "within the noise, so more --n_trials would be needed to be sure"
    )
    return (
        f"{name} scores {abs(gain.mean):.1f} points {'above' if gain.mean >= 0 else 'below'} ERM on unseen domains, "
        f"and is ahead on {(by_domain > 0).sum()} of {len(by_domain)}; that is {verdict} (95% interval "
        f"{gain.mean - gain.margin:.1f} to {gain.mean + gain.margin:.1f}, over {gain.count} {gain.unit})."
    )
