"""What was read, in a few lines or in full."""

from collections.abc import Sequence

import numpy as np

from ..core.errors import few
from ..settings.reading import Reading
from .columns import Columns
from .dataset import Dataset, Domain
from .inputs import Inputs, in_batches
from .names import SPLITS

_MOST_SHOWN = 12
_MOST_IN_FULL = 100  # domains


def summary(dataset: Dataset, full: bool = False, with_shape: bool = True) -> str:
    """The domains, classes, splits and columns.

    Parameters
    ----------
    full
        Cut no list short but one of very many domains, and count each domain's classes.
    with_shape
        Say which shape the inputs were read in.
    """
    shape = f" of shape {dataset.input_shape}" if with_shape else ""
    layout = f", laid out as {dataset.reading.layout}" if dataset.reading.layout else ""
    lists_all = full and len(dataset.domains) <= _MOST_IN_FULL
    domains = [f"{env}={domain.name} ({len(domain)})" for env, domain in enumerate(dataset.domains)]
    lines = [
        f"Read {dataset.size} inputs{shape}{layout}.",
        f"  {len(domains)} {'domain' if len(domains) == 1 else 'domains'}: {_joined(domains, lists_all)}",
        f"  {len(dataset.classes)} classes: {_joined(dataset.classes, full)}",
        f"  splits: {_split_sizes(dataset.domains) or 'drawn at random'}{_subjects(dataset)}",
    ]
    if dataset.columns:
        lines.append(f"  {len(dataset.columns.names)} features{_other_columns(dataset.columns, dataset.reading)}:")
        lines += column_lines(dataset.columns, [domain.inputs for domain in dataset.domains], full)
    if full:
        for domain in dataset.domains if lists_all else dataset.domains[:_MOST_SHOWN]:
            lines += _lines_about(domain, dataset.classes)
    return "\n".join(lines)


def _other_columns(columns: Columns, reading: Reading) -> str:
    """Such as `, with the label in 'ill', without 'id'`."""
    roles = " and ".join(f"the {role} in {name!r}" for role, name in columns.roles.items())
    with_roles = f", with {roles}" if roles else ""
    without_dropped = f", without {few(reading.dropped(), _MOST_SHOWN)}" if reading.drop else ""
    return with_roles + without_dropped


def _subjects(dataset: Dataset) -> str:
    count = sum(len(np.unique(domain.subjects)) for domain in dataset.domains if domain.subjects is not None)
    return f", with each of {count} subjects on one side" if count else ""


def _joined(items: list[str], full: bool) -> str:
    if not full and len(items) > _MOST_SHOWN:
        items = [*items[:_MOST_SHOWN], f"and {len(items) - _MOST_SHOWN} more"]
    return ", ".join(items)


def _split_sizes(domains: list[Domain]) -> str:
    """Such as `train 80, test 20`, or nothing if the data fixes no splits."""
    counts = np.zeros(len(SPLITS), dtype=int)
    for domain in domains:
        if domain.splits is not None:
            counts += np.bincount(domain.splits, minlength=len(SPLITS))
    return ", ".join(f"{name} {count}" for name, count in zip(SPLITS, counts) if count)


def _lines_about(domain: Domain, classes: list[str]) -> list[str]:
    heading = f"{domain.name}: {len(domain)} inputs"
    if domain.splits is not None:
        heading += f" ({_split_sizes([domain])})"
    counts = domain.class_counts(len(classes))
    present = [f"{name}: {count}" for name, count in zip(classes, counts) if count]
    absent = [name for name, count in zip(classes, counts) if not count]
    lines = ["", heading, "  " + ", ".join(present)]
    if absent:
        lines.append("  lacks " + ", ".join(absent))
    return lines


# How each column of a table was read. A range that is not the one the user expects shows a misread.

_MOST_COLUMNS_SHOWN = 25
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
        places = sorted(sorted(places, key=is_plain.__getitem__)[:_MOST_COLUMNS_SHOWN])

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
