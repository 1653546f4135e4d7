"""The three charts of one dataset in a sweep. Each takes that dataset's rows of `select`'s table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .figures import literal, new_axes
from .records import score
from .results import algorithm_order, scores_by_domain
from .selection import metric_in, training_domain_score
from .statistics import Gain, differences, margin_of, mean_and_error

_GROUP_WIDTH = 0.8  # of the distance between two domains
_INCHES_PER_BAR = 0.16
_LONGEST_UPRIGHT_NAMES = 60  # characters in all


@dataclass(frozen=True)
class _Series:
    """One algorithm's bars: one for each domain, then their mean. A missing height or whisker is NaN."""

    label: str
    heights: list[float]
    whiskers: list[float]
    is_marked: bool


def accuracy_chart(selected: pd.DataFrame, dataset: str, domains: list[str], colours: dict[str, str]) -> Axes:
    """The accuracy table as bars."""
    series = []
    for label in algorithm_order(selected):
        chosen = selected[selected["algorithm"] == label]
        scores = scores_by_domain(chosen, len(domains))
        heights = [np.nan if cell is None else cell.mean for cell in scores]
        whiskers = [np.nan if cell is None or cell.error is None else cell.error for cell in scores]
        series.append(_Series(label, heights, whiskers, chosen["marked"].any()))
    has_errors = any(np.isfinite(each.whiskers).any() for each in series)
    errors = "with each domain's standard error" if has_errors else "in one trial"
    y_label = f"{metric_in(selected).words} (%), {errors}"
    return _bars(series, dataset, y_label, domains, colours)


def gain_chart(selected: pd.DataFrame, dataset: str, domains: list[str], colours: dict[str, str]) -> Axes | None:
    """The gains over the baselines as bars, or None if nothing can be paired."""
    all_paired = differences(selected)
    if all_paired.empty:
        return None
    series = []
    for label in algorithm_order(all_paired):
        paired = all_paired[all_paired["algorithm"] == label]
        by_domain = [paired[paired["env"] == env]["gain"].to_numpy(float) for env in range(len(domains))]
        overall = Gain.of(paired)
        heights = [gains.mean() if len(gains) else np.nan for gains in by_domain] + [overall.mean]
        whiskers = [margin_of(gains) for gains in by_domain] + [overall.margin]
        series.append(_Series(label, heights, whiskers, paired["marked"].any()))

    baselines = " or ".join(all_paired["baseline"].unique())
    intervals = "with 95% intervals" if any(np.isfinite(each.whiskers).any() for each in series) else "in one trial"
    return _bars(series, f"{dataset}: gain over {baselines}", f"points, {intervals}", domains, colours)


def curves_chart(selected: pd.DataFrame, dataset: str, colours: dict[str, str]) -> Axes:
    """The winning draws during training: the mean over test domains, with its standard error over trials."""
    metric = metric_in(selected)
    title = f"{dataset}: unseen domains, and training-domain validation (dashed)"
    axes = new_axes(title, "step", f"{metric.words} (%)")
    for label in algorithm_order(selected):
        points = []
        for choice in selected[selected["algorithm"] == label].itertuples():
            for record in choice.run.records:
                test = score(record, choice.env, "in", metric)
                points.append((record["step"], choice.trial, test, training_domain_score(record, metric)))
        table = pd.DataFrame(points, columns=["step", "trial", "test", "val"])
        by_step = table.groupby(["step", "trial"]).mean().groupby("step")

        steps = [step for step, _ in by_step]
        summaries = [mean_and_error(trials["test"]) for _, trials in by_step]
        means = np.array([mean for mean, _ in summaries])
        errors = np.array([error or 0 for _, error in summaries])
        colour = colours[label]
        axes.plot(steps, means, ".-", color=colour, label=literal(label))
        axes.fill_between(steps, means - errors, means + errors, color=colour, alpha=0.2, linewidth=0)
        axes.plot(steps, 100 * by_step["val"].mean(), "--", color=colour, linewidth=1)
    return axes


def _bars(series: list[_Series], title: str, y_label: str, domains: list[str], colours: dict[str, str]) -> Axes:
    names = [*domains, "Avg"]
    inches = _INCHES_PER_BAR * len(names) * (len(series) + 1)
    axes = new_axes(title, "test domain", y_label, width=min(max(inches, 7), 30))
    centres = np.arange(len(names))
    bar_width = _GROUP_WIDTH / len(series)
    for number, each in enumerate(series):
        offset = (number + 0.5) * bar_width - _GROUP_WIDTH / 2
        mark = " (* has marked results)" if each.is_marked else ""
        axes.bar(
            centres + offset,
            each.heights,
            bar_width,
            yerr=np.nan_to_num(each.whiskers),
            error_kw={"linewidth": 0.8},
            color=colours[each.label],
            label=literal(each.label) + mark,
        )
    axes.axhline(0, color="black", linewidth=0.8)
    tick_labels = [literal(name) for name in names]
    if len("".join(names)) > _LONGEST_UPRIGHT_NAMES:
        axes.set_xticks(centres, tick_labels, rotation=40, horizontalalignment="right")
    else:
        axes.set_xticks(centres, tick_labels)
    return axes
