"""Columns of a table that would give a number for the wrong task: ids, copies of the label, a continuous target."""

import re

import numpy as np

from ...core.errors import few

_FEW = 20  # So few distinct values are no sign of an id or of a measurement.
_SAMPLE = 2000  # rows, which clear nearly every column at no cost
_ID_NAME = re.compile(r"(.*[\W_])?(id|Id|ID|idx|uuid)|.*[a-z](Id|ID)|(?i:index|row|rowid|row_?number)|Unnamed: \d+")
_DATE_OR_MEASUREMENT = re.compile(r"[<>~+-]?\s*\d.*|.*\d{4}")
_CODES_FOR_MISSING = (-99999, -9999, -999, -99, 99, 999, 9999, 99999)
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def column_problem(name: str, values: np.ndarray, categories: list[str] | None, labels: np.ndarray) -> str | None:
    """What is suspect about a feature, as the rest of a sentence that begins with its name."""
    if _is_copy_of_label(values, labels):
        return "looks like a copy of the label, since each of its values goes with a single class"
    if categories is None:
        return "looks like a row's id" if _is_numbered_id(name, values) else None
    if len(categories) <= _FEW:
        return None
    if sum(bool(_DATE_OR_MEASUREMENT.fullmatch(category)) for category in categories) > 0.9 * len(categories):
        example = min(categories, key=lambda category: bool(_NUMBER.fullmatch(category)))
        return f"looks like ids, dates or measurements that are written as text, such as {example!r}"
    if len(categories) > np.count_nonzero(~np.isnan(values)) / 2 or _ID_NAME.fullmatch(name):
        return f"looks like an id, with {len(categories)} different texts in {len(values)} rows"
    return None


def _is_numbered_id(name: str, values: np.ndarray) -> bool:
    first_values = values[:_SAMPLE].astype(np.float64)
    first_values = first_values[np.isfinite(first_values)]
    if len(first_values) <= _FEW or (first_values % 1 != 0).any():
        return False
    # A counter may start again in each domain.
    counts_rows = np.mean(np.diff(first_values) == 1) > 0.9
    if counts_rows:
        return True
    if _ID_NAME.fullmatch(name):
        return len(np.unique(values)) > _FEW
    # A measurement with so narrow a range would repeat some of its values.
    is_narrow = float(values.max()) - float(values.min()) < len(values) ** 2 / 20
    has_no_repeats = len(np.unique(first_values)) == len(first_values)
    return is_narrow and has_no_repeats and len(np.unique(values)) == len(values)


def _is_copy_of_label(values: np.ndarray, labels: np.ndarray) -> bool:
    stride = len(values) // _SAMPLE + 1
    if not _determines(values[::stride], labels[::stride]):
        return False
    return stride == 1 or _determines(values, labels)


def _determines(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether most rows have a value, those values repeat, and each goes with one of several labels."""
    is_present = ~np.isnan(values)
    if is_present.mean() < 0.5:
        return False
    labels = labels[is_present]
    distinct, first_rows, places = np.unique(values[is_present], return_index=True, return_inverse=True)
    if len(labels) < max(5 * len(distinct), _FEW) or labels.min() == labels.max():
        return False
    return bool((labels[first_rows][places] == labels).all())


def code_for_missing(values: np.ndarray) -> int | None:
    """A value such as -999 that lies far outside the column's other values, if there is one."""
    for extreme in (np.fmin.reduce(values), np.fmax.reduce(values)):
        if extreme not in _CODES_FOR_MISSING:
            continue
        others = values[(values != extreme) & ~np.isnan(values)]
        if len(others) and np.abs(others).max() < abs(extreme) / 2:
            return int(extreme)
    return None


def target_problem(classes: list[str], rows: int) -> str | None:
    """What to say if the labels look like measurements, and not like classes."""
    if not all(_NUMBER.fullmatch(name) for name in classes):
        return None
    values = np.array([float(name.replace(",", ".")) for name in classes])
    if (values % 1 != 0).any():
        is_continuous = len(classes) > min(_FEW / 2, rows / 2)
    else:
        are_class_numbers = values.min() in (0, 1) and values.max() < 1.1 * len(classes) and len(classes) < rows / 2
        is_continuous = len(classes) > _FEW and not are_class_numbers
    if not is_continuous:
        return None
    return (
        f"The label has {len(classes)} different values, such as {few(classes, 3)}, so it looks continuous. This tool "
        "classifies, and does no regression. Cut the values into classes, or name another column as the label."
    )
