"""Classes are named by text. A caller in Python gets its labels back as it gave them: as numbers, say."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

_PLAIN_TYPES = (bool, int, float, str)
_TRUTH_VALUES = {"True": True, "False": False}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})\.[0-9]{1,15}")


def labels_of(classes: Sequence[str], stored: list[Any] | None) -> np.ndarray:
    """The label of each class: the `stored` one, or else its name, as a number or truth value if all names are such."""
    if stored is not None:
        have_one_type = len({type(label) for label in stored}) == 1
        return np.array(stored, dtype=None if have_one_type else object)
    if set(classes) <= _TRUTH_VALUES.keys():
        return np.array([_TRUTH_VALUES[name] for name in classes])
    if all(_INTEGER.fullmatch(name) for name in classes):
        return np.array([int(name) for name in classes])
    if all(_INTEGER.fullmatch(name) or _DECIMAL.fullmatch(name) for name in classes):
        numbers = [float(name) for name in classes]
        if len(set(numbers)) == len(classes):  # 1.1 and 1.10 may be two classes
            return np.array(numbers)
    return np.array(classes)


def as_stored(labels: np.ndarray) -> list[Any] | None:
    """The labels for a model file, or None if JSON cannot hold them."""
    if labels.dtype.kind in "mM":  # these would turn into integers
        return None
    values = [label.item() if isinstance(label, np.generic) else label for label in labels.tolist()]
    return values if all(type(value) in _PLAIN_TYPES for value in values) else None
