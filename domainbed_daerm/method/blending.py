"""Virtual domains: rows that are weighted sums of two loaded rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Blend:
    """Row r of the result is `weight[r] * x[left[r]] + (1 - weight[r]) * x[right[r]]`."""

    left: np.ndarray
    right: np.ndarray
    weight: np.ndarray

    @classmethod
    def of_groups(cls, sizes: np.ndarray, left: np.ndarray, right: np.ndarray, weight: np.ndarray) -> "Blend":
        """Blend whole groups of consecutive rows. Each result is as long as its left group."""
        starts, lengths = np.cumsum(sizes) - sizes, sizes[left]
        within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        first, second = np.repeat(left, lengths), np.repeat(right, lengths)
        return cls(starts[first] + within, starts[second] + within % sizes[second], np.repeat(weight, lengths))

    def __len__(self) -> int:
        return len(self.left)

    def part(self, rows: slice) -> tuple[np.ndarray, "Blend"]:
        """The source rows that `rows` of the result need, and the blend of just those."""
        needed, positions = np.unique(np.concatenate([self.left[rows], self.right[rows]]), return_inverse=True)
        left, right = np.split(positions, 2)
        return needed, Blend(left, right, self.weight[rows])

    def __call__(self, x: Tensor) -> Tensor:
        if np.array_equal(self.left, np.arange(len(x))) and (self.weight == 1).all():
            return x
        left, right = (x.index_select(0, torch.from_numpy(i).to(x.device)) for i in (self.left, self.right))
        return right.lerp_(left, torch.from_numpy(self.weight).to(x).view(-1, *[1] * (x.dim() - 1)))
