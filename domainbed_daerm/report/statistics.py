"""Means, errors and paired gains, in percentage points."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit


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
