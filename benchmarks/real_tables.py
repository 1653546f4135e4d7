"""The tables and the figure of real_data.py."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from runs import score
from supports import TWO_CLASSES, WHOLE

from domainbed_daerm.report.statistics import margin_of
from domainbed_daerm.report.tables import Table

AVERAGED = "averaged ERM"
FIXED_RECIPE = "DAMatch, calibrate both"
TRAINING_MIX = "DAMatch, class_mix training"
MEAN = "Mean"


def by_trial(results: pd.DataFrame, method: str, condition: str = WHOLE, measure: str = "accuracy") -> pd.DataFrame:
    """The mean over test domains, with a row for each trial, a column for each dataset, and one for their mean."""
    own = results[(results["method"] == method) & (results["condition"] == condition)]
    table = own.pivot_table(measure, index="trial", columns="data").reindex(columns=results["data"].unique())
    table[MEAN] = table.mean(axis=1)
    return table


def best_peer(results: pd.DataFrame) -> str:
    """The method that is not ours with the best mean accuracy."""
    others = [method for method in results["method"].unique() if not method.startswith("DA")]
    return max(others, key=lambda method: by_trial(results, method)[MEAN].mean())


def tables(results: pd.DataFrame) -> list[Table]:
    """`results` has a row for each dataset, trial, test domain, condition and method."""
    header = ["", *results["data"].unique(), MEAN]
    methods = sorted(results["method"].unique(), key=lambda method: method.startswith("DA"))
    conditions = list(results["condition"].unique())
    damatch = by_trial(results, "DAMatch")

    def scores(label: str, table: pd.DataFrame) -> list[object]:
        return [label, *(score(table[column]) for column in table)]

    def means(label: str, table: pd.DataFrame, form: str) -> list[object]:
        return [label, *(format(mean, form) for mean in table.mean())]

    def intervals(label: str, gains: pd.DataFrame) -> list[object]:
        return [label, *(_with_interval(gains[column].to_numpy()) for column in gains)]

    def gains_over(baseline: str) -> list[list[object]]:
        return [
            means(condition, by_trial(results, "DAMatch", condition) - by_trial(results, baseline, condition), "+.1f")
            for condition in conditions
        ]

    accuracies = [scores(method, by_trial(results, method)) for method in methods]
    paired = [intervals(f"over {other}", damatch - by_trial(results, other)) for other in ("ERM", best_peer(results))]
    gain_with_training_mix = by_trial(results, TRAINING_MIX, TWO_CLASSES) - by_trial(results, AVERAGED, TWO_CLASSES)
    over_averaged = [*gains_over(AVERAGED), means(f"{TWO_CLASSES}; class_mix training", gain_with_training_mix, "+.1f")]
    log_losses = [
        means(method, by_trial(results, method, measure="log_loss"), ".2f")
        for method in ("ERM", FIXED_RECIPE, "DAMatch")
    ]
    return [
        Table("Accuracy on unseen domains", header, accuracies),
        Table("DAMatch's paired gain, with its 95% interval over trials", header, paired),
        Table("DAMatch's gain over averaged ERM, by the support", header, over_averaged),
        Table("DAMatch's gain over calibrate both, by the support", header, gains_over(FIXED_RECIPE)),
        Table("Log loss on unseen domains", header, log_losses),
    ]


def _with_interval(gains: np.ndarray) -> str:
    mean = gains.mean()
    margin = margin_of(gains)
    return f"{mean:+.1f} ({mean - margin:.1f} to {mean + margin:.1f})"


def draw(results: pd.DataFrame, path: Path) -> None:
    """Bars of the paired gain over ERM, with 95% intervals."""
    colours = {best_peer(results): "#999999", "DAERM": "#E69F00", "DAMatch": "#0072B2"}
    gains = {method: (by_trial(results, method) - by_trial(results, "ERM")).drop(columns=MEAN) for method in colours}
    means = pd.DataFrame({method: gain.mean() for method, gain in gains.items()})
    margins = pd.DataFrame(
        {method: gain.apply(lambda own: margin_of(own.to_numpy())) for method, gain in gains.items()}
    )

    figure = Figure(figsize=(9, 3.2), dpi=100, constrained_layout=True)
    axes = figure.add_subplot(ylabel="gain over ERM (points)", axisbelow=True)
    means.plot.bar(ax=axes, yerr=margins, rot=0, xlabel="", width=0.8, color=colours, error_kw={"linewidth": 0.8})
    axes.axhline(0, color="black", linewidth=0.8)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path)
