"""The plots. They draw on a bare Figure, which needs no screen."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ..storage.atomic import replacing
from .statistics import differences
from .tables import algorithm_order, domain_names

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


def plot_sweep(records: pd.DataFrame, selected: pd.DataFrame, folder: Path) -> list[Path]:
    """For each dataset, the accuracy and the gain per test domain."""
    paths = []
    for dataset, own in selected.groupby("dataset"):
        names, stem = domain_names(records, dataset), re.sub(r"[^\w-]", "_", dataset)
        percent = own.assign(value=100 * own["test"])
        accuracy = {name: percent[percent["algorithm"] == name] for name in algorithm_order(own)}
        paths.append(_bars(accuracy, names, dataset, "accuracy (%)", folder / f"{stem}-accuracy.png"))
        pairs = differences(own).groupby(["algorithm", "baseline"])
        if gains := {f"{name} over {baseline}": group.assign(value=group["gain"]) for (name, baseline), group in pairs}:
            paths.append(_bars(gains, names, dataset, "gain (points)", folder / f"{stem}-gain.png"))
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


def _bars(series: dict[str, pd.DataFrame], names: list[str], title: str, label: str, path: Path) -> Path:
    """Each frame has `env` and `value`, one row per trial. Whiskers are one standard error over trials."""
    figure, axes = _figure(title, "test domain", label, min(max(7, 0.16 * len(names) * (len(series) + 1)), 30), 4.2)
    width = 0.8 / len(series)
    for number, (name, frame) in enumerate(series.items()):
        values = frame.astype({"value": float}).groupby("env")["value"]
        places = values.mean().index.to_numpy(float) + (number + 0.5) * width - 0.4
        style = {"color": _COLOURS[number % len(_COLOURS)], "error_kw": {"lw": 0.8}}
        label = _literal(name) + " (* has marked results)" * bool(frame["marked"].any())
        axes.bar(places, values.mean(), width, yerr=values.sem().fillna(0), label=label, **style)
    axes.axhline(0, color="black", lw=0.8)
    slant = {"rotation": 40, "ha": "right"} if sum(map(len, names)) > 60 else {}
    axes.set_xticks(range(len(names)), [_literal(name) for name in names], **slant)
    return _save(figure, axes, path)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib reads it as mathematics


def _figure(title: str, x: str, y: str, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), dpi=110, constrained_layout=True)
    axes = figure.add_subplot(title=_literal(title), xlabel=x, ylabel=y, axisbelow=True)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _save(figure: Figure, axes: Any, path: Path) -> Path:
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncol=4)
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png")
    return path
