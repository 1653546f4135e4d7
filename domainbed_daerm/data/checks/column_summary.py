"""How each column of a table was read. A range that is not the one the user expects shows a misread."""

from collections.abc import Sequence

import numpy as np

from ...core.errors import few
from ..columns import Columns
from ..inputs import Inputs, in_batches

_MOST_SHOWN = 25
_WIDEST_NAME = 30
_BLOCK = 2048  # rows, which stay in the processor's cache


def column_lines(columns: Columns, sources: Sequence[Inputs], full: bool = False) -> list[str]:
    """A line for each feature. Unless `full`, a wide table shows first those that have text or missing cells.

    Parameters
    ----------
    columns, sources
        The table's columns, and its raw rows.
    full
        Whether to show every column.
    """
    lows, highs, missing = _ranges_and_missing(sources, len(columns.names))
    places = list(range(len(columns.names)))
    if not full:
        is_plain = [name not in columns.categories and not missing[place] for place, name in enumerate(columns.names)]
        places = sorted(sorted(places, key=is_plain.__getitem__)[:_MOST_SHOWN])

    width = min(max(len(columns.names[place]) for place in places), _WIDEST_NAME)
    lines = []
    for place in places:
        name = columns.names[place]
        if np.isnan(lows[place]):
            content = "no values"
        elif name in columns.categories:
            content = f"{len(columns.categories[name])} categories: {few(columns.categories[name])}"
        else:
            content = f"numbers from {lows[place]:.6g} to {highs[place]:.6g}"
        lacking = f"; {missing[place]} missing" if missing[place] else ""
        lines.append(f"    {name:<{width}}  {content}{lacking}")

    others = set(columns.names) - {columns.names[place] for place in places}
    if others:
        kinds = "numbers" if others.isdisjoint(columns.categories) else "numbers and categories"
        lines.append(f"    and {len(others)} more of {kinds}; `daerm dataset show` lists them all")
    return lines


def _ranges_and_missing(sources: Sequence[Inputs], width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    lows = np.full(width, np.nan, dtype=np.float32)
    highs = lows.copy()
    missing = np.zeros(width, dtype=np.int64)
    for inputs in sources:
        for rows in in_batches(np.arange(len(inputs)), _BLOCK):
            block = inputs.load(rows).numpy()
            lows = np.fmin(lows, np.fmin.reduce(block))
            highs = np.fmax(highs, np.fmax.reduce(block))
            missing += np.isnan(block).sum(0, dtype=np.int32)
    return lows, highs, missing
