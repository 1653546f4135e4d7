"""The plots of a report."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..storage.files import replacing
from .results import algorithm_order, scores_by_domain
from .runs import domain_names, score
from .selection import Gain, differences, margin_of, mean_and_error, metric_in, training_domain_score
from .tables import file_stem

# What all plots share. They draw on a bare Figure, which needs no screen.

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_OWN_COLOURS = {
    "ERM": "#999999",
    "MMD": "#117733",
    "CORAL": "#882255",
    "DAERM": "#E69F00",
    "DAMMD": "#009E73",
    "DACORAL": "#D55E00",
    "DAERMPlus": "#56B4E9",
    "DAMatch": "#0072B2",
}
_SPARE_COLOURS = ("#CC79A7", "#0072B2", "#999933", "#44AA99", "#AA4499", "#DDCC77", "#8C564B", "#88CCEE", "#CC6677")
_LEGEND_WIDTH = 70  # characters
_LEGEND_KEY_WIDTH = 6
_MOST_LEGEND_COLUMNS = 4


def colours_for(labels: list[str]) -> dict[str, str]:
    """A colour for each row. Our algorithms and their baselines have the same one in every plot."""
    taken = {_OWN_COLOURS.get(label) for label in labels}
    spare = itertools.cycle(colour for colour in _SPARE_COLOURS if colour not in taken)
    return {label: _OWN_COLOURS.get(label) or next(spare) for label in labels}


def literal(text: str) -> str:
    """`text`, such that matplotlib does not read it as mathematics."""
    return text.replace("$", r"\$")


def new_axes(title: str, x_label: str, y_label: str, width: float = 7, height: float = 4.2) -> Axes:
    """The axes of a new figure, whose size is in inches."""
    figure = Figure(figsize=(width, height), dpi=110, constrained_layout=True)
    axes = figure.add_subplot(title=literal(title), xlabel=x_label, ylabel=literal(y_label), axisbelow=True)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def save(axes: Axes, path: Path) -> Path:
    """Put the legend under the axes, and write their figure as a PDF or else as a PNG."""
    _, labels = axes.get_legend_handles_labels()
    column_width = max(len(label) for label in labels) + _LEGEND_KEY_WIDTH
    columns = min(max(_LEGEND_WIDTH // column_width, 1), _MOST_LEGEND_COLUMNS)
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncol=columns)
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    with replacing(path) as scratch:
        figure.savefig(scratch, format="pdf" if path.suffix == ".pdf" else "png")
    return path


# The three charts of one dataset in a sweep. Each takes that dataset's rows of `select`'s table.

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


# The plots that the commands save.


def plot_sweep(records: pd.DataFrame, selected: pd.DataFrame, folder: Path, mark: str = "") -> list[Path]:
    """For each dataset, save as PNG and PDF the accuracy and the gain per test domain, and the learning curves.

    Parameters
    ----------
    records
        A Sweep's.
    selected
        What `select` made of them.
    mark
        Words to follow the dataset's name in each title.
    """
    colours = colours_for(algorithm_order(records))
    paths = []
    for dataset, chosen in selected.groupby("dataset"):
        domains = domain_names(records, dataset)
        title = f"{dataset}{mark}"
        charts = {
            "accuracy": accuracy_chart(chosen, title, domains, colours),
            "gain": gain_chart(chosen, title, domains, colours),
            "curves": curves_chart(chosen, title, colours),
        }
        for kind, axes in charts.items():
            if axes is not None:
                paths += [save(axes, folder / f"{file_stem(dataset)}-{kind}.{suffix}") for suffix in ("png", "pdf")]
    return paths


def plot_prototypes(known: np.ndarray, names: Sequence[str], new: np.ndarray, new_name: str, path: Path) -> Path:
    """Save a map of prototypes, on the first two principal axes of the training domains' ones.

    Parameters
    ----------
    known, names
        The training domains' prototypes, one in each row, and their names.
    new, new_name
        A held-out domain's prototype, and its name.
    """
    centre = known.mean(axis=0)
    _, singular_values, directions = np.linalg.svd(known - centre, full_matrices=False)
    shares = singular_values**2 / (singular_values**2).sum()
    points = (np.vstack([known, new]) - centre) @ directions[:2].T

    x_label = f"first axis ({shares[0]:.0%} of the spread)"
    y_label = f"second axis ({shares[1]:.0%})"
    axes = new_axes("Map of the domains' prototypes", x_label, y_label, width=6, height=5.5)
    axes.scatter(points[:-1, 0], points[:-1, 1], color=COLOURS[0], label="training domains")
    new_label = "held out, from unlabelled inputs"
    axes.scatter(points[-1, 0], points[-1, 1], color=COLOURS[1], marker="*", s=220, label=new_label)
    for name, point in zip([*names, new_name], points):
        axes.annotate(literal(name), point, xytext=(7, 5), textcoords="offset points")
    axes.margins(0.12)
    return save(axes, path)


def plot_consistency(table: pd.DataFrame, path: Path) -> Path:
    """Save accuracy against the size of the support. `table` has `domain`, `points`, `accuracy` and `spread`.

    Each domain's first row has 0 points.
    """
    axes = new_axes(
        "Accuracy against the size of the support; dotted: no adapting", "unlabelled inputs", "accuracy (%)"
    )
    for number, (domain, rows) in enumerate(table.groupby("domain", sort=False)):
        colour = COLOURS[number % len(COLOURS)]
        has_own_colour = number < len(COLOURS)
        label = literal(domain) if has_own_colour else None
        axes.axhline(rows["accuracy"].iloc[0], color=colour, linestyle=":", linewidth=1)
        rows = rows[rows["points"] > 0].fillna({"spread": 0})
        low = rows["accuracy"] - rows["spread"]
        high = rows["accuracy"] + rows["spread"]
        axes.plot(rows["points"], rows["accuracy"], "o-", color=colour, label=label)
        axes.fill_between(rows["points"], low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    return save(axes, path)
