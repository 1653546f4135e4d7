"""Means, errors and paired gains, in percentage points."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit


def mean_and_error(accuracies: Iterable[float]) -> tuple[float, float]:
    """With DomainBed's standard error, which divides by n and not n - 1, and so is 0 for one trial."""
    values = np.array(list(accuracies), dtype=float)
    return float(100 * values.mean()), float(100 * (values / np.sqrt(len(values))).std())


def differences(selected: pd.DataFrame) -> pd.DataFrame:
    """Each adaptive algorithm's `gain` over its `baseline`, wherever both have a result for a trial and domain."""
    adaptive, baselines = selected.astype({"baseline": object}), selected.drop(columns="baseline")
    baselines = baselines.rename(columns={"algorithm": "baseline", "test": "baseline_test"}).astype(
        {"baseline": object}
    )
    keys = ["dataset", "baseline", "trial", "env"]
    paired = adaptive.dropna(subset=["baseline"]).merge(
        baselines[[*keys, "baseline_test", "marked"]], on=keys, suffixes=("", "_baseline")
    )
    return paired.assign(
        gain=100 * (paired["test"] - paired["baseline_test"]), marked=paired["marked"] | paired["marked_baseline"]
    )


@dataclass(frozen=True)
class Gain:
    """`margin` is half the width of a 95% t interval over `count` of `unit`, or NaN if there is just one."""

    mean: float
    margin: float
    count: int
    unit: str

    @classmethod
    def of(cls, paired: pd.DataFrame) -> "Gain":
        """Trials are the independent repeats. With one, the interval can only say how much the domains differ."""
        table = paired.pivot(index="trial", columns="env", values="gain")
        complete = table.dropna()  # a trial that lacks a domain has a mean of something else
        if len(complete) > 1:
            values, unit = complete.mean(axis=1).to_numpy(float), "trials"
        else:
            values, unit = table.mean(axis=0).to_numpy(float), "domains"
        count = len(values)
        margin = stdtrit(count - 1, 0.975) * values.std(ddof=1) / np.sqrt(count) if count > 1 else np.nan
        return cls(float(values.mean()), float(margin), count, unit)
