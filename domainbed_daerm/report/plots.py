"""The plots that the commands save."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from .datasets import domain_names
from .figures import COLOURS, colours_for, literal, new_axes, save
from .rendering import file_stem
from .results import algorithm_order
from .sweep_charts import accuracy_chart, curves_chart, gain_chart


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
