"""What all plots share. They draw on a bare Figure, which needs no screen."""

import itertools
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..storage.atomic import replacing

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
