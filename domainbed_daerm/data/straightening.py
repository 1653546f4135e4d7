"""Gives skewed and heavy-tailed columns about the shape of a normal distribution.

A standardised column z becomes `gain · asinh((z - pivot) / width) + level`, which is Johnson's S_U transform (1949).
That is linear near the pivot and logarithmic far from it. So it spreads out counts and concentrations, and tames a
wild cell. Unlike a rank, it needs only four numbers for each column, and tells apart values beyond the training range.
"""

import dataclasses
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = (np.arange(64) + 0.5) / 64  # of the quantiles by which a column's shape is judged
_WIDTHS = (3, 1, 0.3, 0.1, 0.03, 0.01)  # in deviations, from nearly linear to nearly logarithmic
_LEAST_GAIN = 1e-3  # in correlation, for which a stronger transform is preferred to a milder one
_LIMIT = 5.0  # of the results, in deviations


@dataclass(frozen=True)
class Straightening:
    """The four numbers of each column."""

    pivots: list[float]
    widths: list[float]
    gains: list[float]
    levels: list[float]

    @classmethod
    def of(cls, standardised: np.ndarray) -> "Straightening":
        """For each column, the transform whose quantiles correlate best with those of a normal distribution.

        Parameters
        ----------
        standardised : array of shape (rows, columns)
            Training rows, with no missing cell.
        """
        quantiles = np.sort(standardised, axis=0)[(_LEVELS * len(standardised)).astype(int)].astype(np.float64)
        normal = torch.special.ndtri(torch.from_numpy(_LEVELS)).numpy()
        median = quantiles[len(quantiles) // 2]

        best = np.full(len(median), -np.inf)
        pivots = np.zeros_like(median)
        widths = np.ones_like(median)
        for width, pivot in itertools.product(_WIDTHS, (median, quantiles[0], quantiles[-1])):
            bent = np.arcsinh((quantiles - pivot) / width)
            correlation = normal @ bent / len(normal) / np.maximum(bent.std(0), 1e-9)
            is_better = correlation > best + _LEAST_GAIN
            best[is_better] = correlation[is_better]
            pivots[is_better] = pivot[is_better]
            widths[is_better] = width

        bent = np.arcsinh((standardised - pivots) / widths)
        gains = 1 / np.maximum(bent.std(0), 1e-3)
        levels = -gains * bent.mean(0)
        return cls(*(numbers.round(6).tolist() for numbers in (pivots, widths, gains, levels)))

    def centred(self) -> tuple["Straightening", np.ndarray]:
        """The same transform for columns whose 0 has been moved to where it gives 0, and how far that is."""
        origins = np.array(self.pivots) + self.widths * np.sinh(-np.array(self.levels) / self.gains)
        return dataclasses.replace(self, pivots=(self.pivots - origins).round(6).tolist()), origins


class StraighteningLayer(nn.Module):
    """A `Straightening` as a module on standardised numbers."""

    pivots: Tensor
    widths: Tensor
    gains: Tensor
    levels: Tensor

    def __init__(self, straightening: Straightening) -> None:
        super().__init__()
        for name, numbers in vars(straightening).items():
            self.register_buffer(name, torch.tensor(numbers, dtype=torch.float32))

    def forward(self, z: Tensor) -> Tensor:
        """Columns that have mean 0 and deviation 1 on the training rows."""
        scaled = (z - self.pivots) / self.widths
        # This is asinh, for which torch's own kernel is several times slower on a CPU.
        bent = scaled.sign() * (scaled.abs() + (scaled.square() + 1).sqrt()).log()
        return torch.addcmul(self.levels, self.gains, bent).clamp(-_LIMIT, _LIMIT)
