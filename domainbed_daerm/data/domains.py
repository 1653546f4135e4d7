"""A dataset in memory: named domains that share one list of classes."""

from dataclasses import dataclass, field

import numpy as np

from ..settings.reading import Reading
from .inputs import Inputs
from .preprocessing import Preprocessing


@dataclass(frozen=True)
class Domain:
    """`labels` is (rows,), or (rows, k) padded with -1 for label sets. `splits` has each row's, if the data says."""

    name: str
    inputs: Inputs
    labels: np.ndarray
    splits: np.ndarray | None = None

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
    reading: Reading = field(default_factory=Reading)  # with the layout that was worked out
    skipped: list[str] = field(default_factory=list)  # unreadable files
    copies: list[tuple[int, int]] = field(default_factory=list)  # domains that the checks found alike, and let pass
    has_repeats: bool = False  # whether equal arrays are one image that a manifest listed several times

    @property
    def names(self) -> list[str]:
        return [domain.name for domain in self.domains]

    @property
    def is_split(self) -> bool:
        return self.domains[0].splits is not None

    def repeats_images(self) -> bool:
        """Whether one file stands in several rows, as a manifest with fixed splits may have it."""
        rows = np.concatenate([domain.inputs.rows for domain in self.domains])
        return self.has_repeats or (rows.dtype == object and len(set(rows)) < len(rows))
