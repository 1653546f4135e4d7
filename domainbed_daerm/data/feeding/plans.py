"""A step's plan, drawn on the host, and the batch that it becomes on the device."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ...core.devices import at_least_float32
from ...core.ranks import Ranks
from ...core.seeding import seeded


@dataclass(frozen=True)
class Plan:
    """The step reads `sizes[i]` inputs from the training domain at position `domains[i]`.

    Its group g is `weights[g]` of the inputs `left[g]`, and the rest of `right[g]`; it is as long as the former.
    `redraw[g]` picks, as fractions of a domain's stored points, those that stand in for its prototype.
    """

    domains: np.ndarray
    sizes: np.ndarray
    left: np.ndarray
    right: np.ndarray
    weights: np.ndarray
    redraw: np.ndarray = field(default_factory=lambda: np.empty(0))
    indices: np.ndarray = field(default_factory=lambda: np.empty(0))  # of each input, within its domain
    seeds: np.ndarray = field(default_factory=lambda: np.empty(0))  # of each input's augmentation

    def reading(self, indices: Sequence[np.ndarray], rng: np.random.Generator) -> "Plan":
        flat = np.concatenate(indices)
        return dataclasses.replace(self, indices=flat, seeds=rng.integers(2**31, size=len(flat)))

    def lay_out(self, ranks: Ranks) -> tuple[np.ndarray, dict[str, Any]]:
        """The inputs that this process needs, and the arrays with which `Batch.of` makes its rows from them."""
        starts, lengths = np.cumsum(self.sizes) - self.sizes, self.sizes[self.left]
        groups = np.repeat(np.arange(len(lengths)), lengths)
        within = np.arange(len(groups)) - (np.cumsum(lengths) - lengths)[groups]
        left = starts[self.left[groups]] + within
        right = starts[self.right[groups]] + within % self.sizes[self.right[groups]]
        mine = ranks.share(len(groups))
        needed, pairs = np.unique(np.concatenate([left[mine], right[mine]]), return_inverse=True)
        by_group = {"domains": self.domains, "partners": self.right, "weights": self.weights, "redraw": self.redraw}
        by_row = {"groups": groups[mine], "partner_rows": right, "row_weights": self.weights[groups]}
        return needed, {**by_group, **by_row, "pairs": pairs.reshape(2, -1)}


@dataclass(frozen=True)
class Batch:
    """`x` and `groups` cover this process's share of the rows. The other tensors cover all rows, or all groups."""

    x: Tensor
    sizes: list[int]  # of the groups
    is_blended: bool
    ranks: Ranks
    groups: Tensor
    domains: Tensor
    partners: Tensor
    weights: Tensor
    redraw: Tensor
    partner_rows: Tensor
    row_weights: Tensor
    labels: Any = None  # pretraining has none

    @classmethod
    def of(cls, plan: Plan, ranks: Ranks, uploaded: Mapping[str, Tensor]) -> "Batch":
        tensors, is_blended = dict(uploaded), bool((plan.weights < 1).any())
        x, pairs = tensors.pop("x"), tensors.pop("pairs")
        if is_blended:
            weights = tensors["row_weights"][ranks.share(len(tensors["row_weights"]))].to(x.dtype)
            x = x.index_select(0, pairs[1]).lerp_(x.index_select(0, pairs[0]), weights.view(-1, *[1] * (x.dim() - 1)))
        return cls(x, plan.sizes[plan.left].tolist(), is_blended, ranks, **tensors)

    def whole(self, outputs: Tensor) -> Tensor:
        """A network's outputs for all rows, from those for `x`."""
        return self.ranks.gather(at_least_float32(outputs), sum(self.sizes))

    def seeded(self, seed: int, step: int) -> Any:
        """The context for a step's dropout, which differs between processes and is the same after a resume."""
        return seeded(seed + step * self.ranks.size + self.ranks.rank, self.x.device)
