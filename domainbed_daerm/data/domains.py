"""A dataset in memory: named domains that share one list of classes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .inputs import Inputs
from .preprocessing import Preprocessing


@dataclass(frozen=True)
class Domain:
    """`labels` is (rows,), or (rows, k) padded with -1 for label sets. `is_train` is a split that the data fixes."""

    name: str
    inputs: Inputs
    labels: np.ndarray
    is_train: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Domain":
        return Domain(self.name, self.inputs.take(rows), self.labels[rows])


@dataclass(frozen=True)
class Dataset:
    """`preprocessing` turns an image file into an input, if that is possible."""

    domains: list[Domain]
    classes: list[str]
    input_shape: tuple[int, ...]
    preprocessing: Preprocessing | None
    steps: int = 5001
    checkpoint_freq: int = 300

    @property
    def names(self) -> list[str]:
        return [domain.name for domain in self.domains]


def ordered(names: Iterable[str]) -> list[str]:
    """The distinct names in the order that numbers them: by value if all are integers, else as text."""
    distinct = sorted(set(names))
    return sorted(distinct, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in distinct) else distinct
