"""The plots. They draw on a bare Figure, which needs no screen."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ..storage.atomic import replacing
from .records import env_count
from .rendering import file_stem
from .statistics import Gain, differences, mean_and_error
from .tables import algorithm_order, domain_names
from .variants import name_in

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_OWN_COLOURS = {"ERM": "#999999", "DAMatch": "#0072B2", "DAERM": "#E69F00", "DAERMPlus": "#56B4E9", "DAMMD": "#009E73"}
_OWN_COLOURS |= {"DACORAL": "#D55E00", "MMD": "#117733", "CORAL": "#882255"}
_SPARE_COLOURS = ("#CC79A7", "#0072B2", "#999933", "#44AA99", "#AA4499", "#DDCC77", "#8C564B", "#88CCEE", "#CC6677")
_Bars = dict[str, tuple[list[tuple[float, float]], bool]]  # by algorithm: each bar and its whisker, and whether marked


def plot_sweep(records: pd.DataFrame, selected: pd.DataFrame, folder: Path) -> list[Path]:
    """For each dataset, as PNG and PDF: the accuracy and the gain per test domain, and the learning curves."""
    taken = {_OWN_COLOURS.get(name) for name in records["algorithm"]}
    spare = itertools.cycle(colour for colour in _SPARE_COLOURS if colour not in taken)
    colours, paths = {name: _OWN_COLOURS.get(name) or next(spare) for name in algorithm_order(records)}, []
    for dataset, own in selected.groupby("dataset"):
        names, accuracy, gains = domain_names(records, dataset), _Bars(), _Bars()
        for name in algorithm_order(own):
            rows, paired = own[own["algorithm"] == name], differences(own).query("algorithm == @name")
            cells = [rows[rows["env"] == env]["test"] for env in range(len(names))]
            bars = [mean_and_error(cell) if len(cell) else (np.nan, 0) for cell in cells]
            accuracy[name] = [*bars, (np.mean(bars, 0)[0], 0)], rows["marked"].any()
            if len(paired):
                # As in the table, only the average has an interval.
                by_env, gain = paired.groupby("env")["gain"].mean(), Gain.of(paired)
                bars = [(by_env.get(env, np.nan), 0) for env in range(len(names))]
                gains[name] = [*bars, (gain.mean, gain.margin)], paired["marked"].any()
        names, over = [*names, "Avg"], " or ".join(dict.fromkeys(map(name_in, own["baseline"].dropna())))
        figures = {"accuracy": _bars(accuracy, colours, names, dataset, "accuracy (%), with its standard error")}
        if gains:
            figures["gain"] = _bars(gains, colours, names, dataset, f"points over {over}, 95% interval")
        figures["curves"] = _curves(records[records["dataset"] == dataset], own, colours, dataset)
        for kind, (figure, axes) in figures.items():
            paths += [_save(figure, axes, folder / f"{file_stem(dataset)}-{kind}.{form}") for form in ("png", "pdf")]
    return paths


def plot_prototypes(known: np.ndarray, names: Sequence[str], new: np.ndarray, new_name: str, path: Path) -> Path:
    """Training prototypes and a held-out one, on the first two principal axes of the former."""
    centre = known.mean(0)
    _, sizes, directions = np.linalg.svd(known - centre, full_matrices=False)
    points = (np.vstack([known, new]) - centre) @ directions[:2].T
    share = sizes**2 / (sizes**2).sum()
    x, y = f"first axis ({share[0]:.0%} of the spread)", f"second axis ({share[1]:.0%})"
    figure, axes = _figure("Map of the domains' prototypes", x, y, 6, 5.5)
    axes.scatter(*points[:-1].T, color=_COLOURS[0], label="training domains")
    axes.scatter(*points[-1], color=_COLOURS[1], marker="*", s=220, label="held out, from unlabelled inputs")
    for name, point in zip([*names, new_name], points):
        axes.annotate(_literal(name), point, xytext=(7, 5), textcoords="offset points")
    axes.margins(0.12)
    return _save(figure, axes, path)


def plot_consistency(table: pd.DataFrame, path: Path) -> Path:
    """`table` has `domain`, `points`, `accuracy` and `spread`."""
    figure, axes = _figure("Accuracy against the size of the prototype", "prototype points", "accuracy (%)", 7, 4.2)
    domains = table.groupby("domain", sort=False)
    for number, (name, rows) in enumerate(domains):
        colour = _COLOURS[number % len(_COLOURS)]
        points, accuracy, spread = rows["points"], rows["accuracy"], rows["spread"]
        label = f"domain {_literal(name)}" if number < len(_COLOURS) else None
        axes.plot(points, accuracy, "o-", color=colour, label=label)
        axes.fill_between(points, accuracy - spread, accuracy + spread, color=colour, alpha=0.15, lw=0)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    return _save(figure, axes, path)


def _curves(records: pd.DataFrame, selected: pd.DataFrame, colours: dict[str, Any], title: str) -> tuple[Figure, Any]:
    """Of the winning draws: the mean over test domains, with its standard error over trials."""
    figure, axes = _figure(
        f"{title}: unseen domains, and training-domain validation (dashed)", "step", "accuracy (%)", 7, 4.2
    )
    runs = selected.assign(test_envs=[tuple(sorted(set(record["args"]["test_envs"]))) for record in selected["record"]])
    key = ["algorithm", "trial", "draw", "test_envs"]
    steps = records.merge(runs[[*key, "env"]], on=key)
    steps["test"] = [record[f"env{env}_in_acc"] for record, env in zip(steps["record"], steps["env"])]
    steps["val"] = [
        np.mean([record[f"env{env}_out_acc"] for env in range(env_count(record)) if env not in held_out])
        for record, held_out in zip(steps["record"], steps["test_envs"])
    ]
    for name in algorithm_order(selected):
        by_step = steps[steps["algorithm"] == name].groupby(["step", "trial"])[["test", "val"]].mean().groupby("step")
        x, (mean, error) = by_step.mean().index, np.transpose([mean_and_error(own["test"]) for _, own in by_step])
        axes.plot(x, mean, ".-", color=colours[name], label=_literal(name))
        axes.fill_between(x, mean - error, mean + error, color=colours[name], alpha=0.2, lw=0)
        axes.plot(x, 100 * by_step["val"].mean(), "--", color=colours[name], lw=1)
    return figure, axes


def _bars(series: _Bars, colours: dict[str, Any], names: list[str], title: str, label: str) -> tuple[Figure, Any]:
    figure, axes = _figure(title, "test domain", label, min(max(7, 0.16 * len(names) * (len(series) + 1)), 30), 4.2)
    width = 0.8 / len(series)
    for number, (name, (bars, is_marked)) in enumerate(series.items()):
        places, (heights, whiskers) = np.arange(len(names)) + (number + 0.5) * width - 0.4, np.transpose(bars)
        style = {"color": colours[name], "label": _literal(name) + " (* has marked results)" * bool(is_marked)}
        axes.bar(places, heights, width, yerr=np.nan_to_num(whiskers), error_kw={"lw": 0.8}, **style)
    axes.axhline(0, color="black", lw=0.8)
    slant = {"rotation": 40, "ha": "right"} if sum(map(len, names)) > 60 else {}
    axes.set_xticks(range(len(names)), [_literal(name) for name in names], **slant)
    return figure, axes


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib reads it as mathematics


def _figure(title: str, x: str, y: str, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), dpi=110, constrained_layout=True)
    axes = figure.add_subplot(title=_literal(title), xlabel=x, ylabel=y, axisbelow=True)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _save(figure: Figure, axes: Any, path: Path) -> Path:
    longest = max(map(len, axes.get_legend_handles_labels()[1]))
    axes.legend(
        frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncol=min(max(70 // (longest + 6), 1), 4)
    )
    with replacing(path) as scratch:
        figure.savefig(scratch, format="pdf" if path.suffix == ".pdf" else "png")
    return path
