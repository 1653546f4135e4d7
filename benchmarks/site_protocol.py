"""Which sites of a dataset are held out, and which supports each of those gets.

A dataset is an .npz with the arrays `x`, `y` and `domain`. Nothing here depends on the seed of a training, so all
methods and seeds are scored on the same rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

WHOLE = "whole"
KINDS = (WHOLE, "skewed", "half", "one class", "24 rows")

_ROWS_IN_ALL = 12_000  # larger datasets are thinned to about this,
_ROWS_OF_A_SITE = 150  # but no site to fewer rows than this
_MOST_SCORED = 500
_FEW_ROWS = 24
_SKEW = 20
_COMMON_CLASS = 8  # rows


@dataclass(frozen=True)
class Sites:
    """A dataset, with its labels and sites numbered from 0."""

    x: np.ndarray
    y: np.ndarray
    site: np.ndarray

    @classmethod
    def read(cls, file: Path) -> "Sites":
        """The dataset in an .npz, thinned if it is large."""
        with np.load(file) as arrays:
            names, site = np.unique(arrays["domain"], return_inverse=True)
            limit = max(_ROWS_IN_ALL // len(names), _ROWS_OF_A_SITE)
            rng = np.random.default_rng(0)
            is_kept = np.zeros(len(site), dtype=bool)
            for number in range(len(names)):
                is_kept[rng.permutation(np.flatnonzero(site == number))[:limit]] = True
            _, y = np.unique(arrays["y"][is_kept], return_inverse=True)
            return cls(arrays["x"][is_kept].astype(np.float32), y, site[is_kept])

    def held_out_groups(self) -> list[list[int]]:
        """The test sites of each training: three single ones of a few sites, or two quarters of many."""
        sites = list(range(self.site.max() + 1))
        if len(sites) > 7:
            return [sites[0::4][:8], sites[2::4][:8]]
        chosen = (0, 2, 5) if len(sites) > 5 else sites[:3]
        return [[site] for site in chosen]

    def filled_from(self, is_training: np.ndarray) -> "Sites":
        """The same, with the mean of these rows in each missing cell, so that the peers can take it too."""
        means = np.nan_to_num(np.nanmean(self.x[is_training], axis=0))
        return Sites(np.where(np.isfinite(self.x), self.x, means).astype(np.float32), self.y, self.site)

    def supports(self, site: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Each kind of site that this one allows, with the rows to adapt to and the rows to score."""
        rng = np.random.default_rng(site)
        rows = rng.permutation(np.flatnonzero(self.site == site))
        y = self.y[rows]
        classes = rng.permutation(np.unique(y))
        chance_of = dict(zip(classes, np.geomspace(1, 1 / _SKEW, len(classes))))
        is_drawn = rng.random(len(rows)) < np.array([chance_of[label] for label in y])
        is_common = np.bincount(y)[classes] >= _COMMON_CLASS
        common = classes[is_common] if is_common.any() else classes

        half = common[: max(len(classes) // 2, 1)]
        for kind, kept in zip(KINDS, (rows, rows[is_drawn], rows[np.isin(y, half)], rows[y == common[0]])):
            if len(kept) >= 3:
                yield kind, kept[:_MOST_SCORED], kept[:_MOST_SCORED]
        yield KINDS[-1], rows[:_FEW_ROWS], rows[:_MOST_SCORED]
