"""A dataset in memory: named domains that share one list of classes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..settings.reading import Reading
from .columns import Columns, ColumnTransform
from .images import ImageFiles
from .inputs import Inputs
from .preprocessing import Preprocessing


@dataclass(frozen=True)
class Domain:
    """One source of labelled data.

    Parameters
    ----------
    name, inputs
        What the domain is called, and its inputs.
    labels
        Class numbers of shape (rows,). Where a row may have several, the shape is (rows, k), padded with -1.
    splits
        TRAIN, VAL or TEST for each row, if the data fixes its splits.
    subjects
        A number for each row, if the data names subjects. The rows of one subject stay on one side of every split.
    """

    name: str
    inputs: Inputs
    labels: np.ndarray
    splits: np.ndarray | None = None
    subjects: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Domain":
        """The domain with just these rows. The result is one split, so it has no `splits` or `subjects`."""
        return Domain(self.name, self.inputs.take(rows), self.labels[rows])

    def class_counts(self, classes: int) -> np.ndarray:
        """How many rows have each of the `classes` labels."""
        return np.bincount(self.labels[self.labels >= 0], minlength=classes)


def domains_of(
    names: list[str],
    envs: np.ndarray,
    inputs: Inputs,
    labels: np.ndarray,
    splits: np.ndarray | None,
    subjects: np.ndarray | None,
) -> list[Domain]:
    """The rows of a whole dataset, divided by `envs`, which has each row's place among the `names`."""
    domains = []
    for name, rows in zip(names, rows_by_group(envs, len(names))):
        own_splits = None if splits is None else splits[rows]
        own_subjects = None if subjects is None else subjects[rows]
        domains.append(Domain(name, inputs.take(rows), labels[rows], own_splits, own_subjects))
    return domains


def rows_by_group(groups: np.ndarray, count: int) -> list[np.ndarray]:
    """The row numbers of each of `count` groups, given each row's group."""
    ends = np.cumsum(np.bincount(groups, minlength=count))
    return np.split(np.argsort(groups, kind="stable"), ends[:-1])


@dataclass(frozen=True)
class Dataset:
    """Named domains that share one list of classes.

    Parameters
    ----------
    domains, classes
        In the order that numbers them.
    input_shape
        That of one input, as the network gets it.
    preprocessing
        How an image file becomes an input, if that is possible.
    steps, checkpoint_freq
        The defaults of a run.
    reading
        How it was read, with the layout that was worked out.
    skipped
        The unreadable files that were left out.
    copies
        The pairs of domains that the checks found alike, and let pass.
    has_repeats
        Whether equal arrays stand for one image that a manifest listed several times.
    columns
        Those of a table of features.
    transform
        What a job has fitted to its training rows, and the inputs now pass through. Data as it was read has none.
    doubts
        What the reader found suspect. The checks stop on it, together with what they find themselves.
    has_text_labels
        Whether the data declares its labels to be text, so that `0` is no number.
    """

    domains: list[Domain]
    classes: list[str]
    input_shape: tuple[int, ...]
    preprocessing: Preprocessing | None
    steps: int = 5001
    checkpoint_freq: int = 300
    reading: Reading = field(default_factory=Reading)
    skipped: list[str] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    has_repeats: bool = False
    columns: Columns | None = None
    transform: ColumnTransform | None = None
    doubts: list[str] = field(default_factory=list)
    has_text_labels: bool = False

    @property
    def names(self) -> list[str]:
        """The names of the domains."""
        return [domain.name for domain in self.domains]

    @property
    def size(self) -> int:
        """The number of rows in all domains."""
        return sum(len(domain) for domain in self.domains)

    @property
    def is_split(self) -> bool:
        """Whether the data fixes its own splits."""
        return self.domains[0].splits is not None

    @property
    def has_subjects(self) -> bool:
        """Whether the data says which rows belong to one subject."""
        return self.domains[0].subjects is not None

    @property
    def has_files(self) -> bool:
        """Whether its inputs are image files, and not arrays."""
        return isinstance(self.domains[0].inputs, ImageFiles)

    @property
    def is_standardized(self) -> bool:
        """Whether its `transform` changes the scale of its numbers."""
        return self.transform is not None and self.transform.deviations is not None

    def repeats_images(self) -> bool:
        """Whether one file stands in several rows, as a manifest with fixed splits may have it."""
        if not self.has_files:
            return self.has_repeats
        paths = {path for domain in self.domains for path in domain.inputs.rows}
        return len(paths) < self.size


# Classes are named by text. A caller in Python gets its labels back as it gave them: as numbers, say.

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
