"""A step's plan, which is drawn on the host, and the batch that it becomes on the device.

A step reads some inputs from each of some domains. The network is then given *groups* of rows. A group is either the
inputs of one domain, or a row-by-row blend of the inputs of two.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ...core.devices import at_least_float32
from ...core.ranks import Ranks, current_ranks
from ...core.seeding import seeded


def _empty() -> np.ndarray:
    return np.empty(0)


@dataclass(frozen=True)
class Plan:
    """All random choices of one step.

    Attributes
    ----------
    domains : array of shape (domains,)
        The positions of the training domains that the step reads.
    sizes : array of shape (domains,)
        How many inputs it reads from each.
    left, right, weights : arrays of shape (groups,)
        Group g is `weights[g]` times the inputs of `domains[left[g]]`, plus the rest times those of
        `domains[right[g]]`. A weight of 1 means no blending. The group is as long as its left part.
    redraw : array of shape (domains, points)
        Numbers from 0 to 1, which pick the embedded inputs whose mean stands in for each domain's prototype.
    matched : array of shape (groups,)
        Whether each group is to have its columns matched, if the algorithm does that.
    indices, seeds : arrays of shape (inputs,)
        Each input's index within its domain, and the seed of its augmentation.
    """

    domains: np.ndarray
    sizes: np.ndarray
    left: np.ndarray
    right: np.ndarray
    weights: np.ndarray
    redraw: np.ndarray = field(default_factory=_empty)
    matched: np.ndarray = field(default_factory=_empty)
    indices: np.ndarray = field(default_factory=_empty)
    seeds: np.ndarray = field(default_factory=_empty)

    def reading(self, indices: Sequence[np.ndarray], rng: np.random.Generator) -> "Plan":
        """This plan with the inputs to read from each domain, and a seed from `rng` for each input."""
        all_indices = np.concatenate(indices)
        seeds = rng.integers(2**31, size=len(all_indices))
        return dataclasses.replace(self, indices=all_indices, seeds=seeds)

    def lay_out(self, ranks: Ranks) -> tuple[np.ndarray, dict[str, Any]]:
        """The inputs that this process must read, and the arrays with which `Batch.of` makes its rows from them."""
        first_input_of_domain = np.cumsum(self.sizes) - self.sizes
        group_sizes = self.sizes[self.left]
        first_row_of_group = np.cumsum(group_sizes) - group_sizes

        group_of_row = np.repeat(np.arange(len(group_sizes)), group_sizes)
        place_in_group = np.arange(len(group_of_row)) - first_row_of_group[group_of_row]
        left_domain = self.left[group_of_row]
        right_domain = self.right[group_of_row]
        left_input = first_input_of_domain[left_domain] + place_in_group
        right_input = first_input_of_domain[right_domain] + place_in_group % self.sizes[right_domain]

        own_rows = ranks.share(len(group_of_row))
        used_inputs = np.concatenate([left_input[own_rows], right_input[own_rows]])
        needed_inputs, pairs = np.unique(used_inputs, return_inverse=True)
        return needed_inputs, {
            "domains": self.domains,
            "partners": self.right,
            "weights": self.weights,
            "redraw": self.redraw,
            "matched": self.matched.astype(np.int64),
            "groups": group_of_row[own_rows],
            "partner_rows": right_input,
            "row_weights": self.weights[group_of_row],
            "pairs": pairs.reshape(2, -1),
        }


@dataclass(frozen=True)
class Batch:
    """One step's tensors. Under torchrun, `x` and `groups` hold only this process's share of the rows."""

    x: Tensor  # the inputs, already blended
    sizes: list[int]  # the number of rows in each group
    is_blended: bool
    matched_groups: list[int]  # `matched`, on the host
    groups: Tensor  # for each row of `x`, its group
    domains: Tensor  # the positions of the step's training domains
    partners: Tensor  # for each group, the one that it is blended with
    weights: Tensor  # for each group, its own share of the blend
    redraw: Tensor  # as in the plan
    matched: Tensor  # as in the plan, with 1 for true
    partner_rows: Tensor  # for each row, the one that it is blended with
    row_weights: Tensor  # for each row, its own share of the blend
    labels: Any = None  # for each row, its own label; pretraining has none
    has_prototype: Tensor | None = None  # for each group; with None, all have theirs

    @classmethod
    def of(cls, plan: Plan, uploaded: Mapping[str, Tensor]) -> "Batch":
        """`uploaded` holds the arrays of `plan.lay_out`, the inputs `x` that it asked for, and any `labels`."""
        tensors = dict(uploaded)
        x = tensors.pop("x")
        pairs = tensors.pop("pairs")
        is_blended = bool((plan.weights < 1).any())
        if is_blended:
            row_weights = tensors["row_weights"]
            x = _blend(x, pairs, row_weights[current_ranks().share(len(row_weights))])
        group_sizes = plan.sizes[plan.left].tolist()
        return cls(x, group_sizes, is_blended, np.flatnonzero(plan.matched).tolist(), **tensors)

    def whole(self, outputs: Tensor) -> Tensor:
        """A network's outputs for the rows of all processes, from its outputs for `x`."""
        return current_ranks().gather(at_least_float32(outputs), sum(self.sizes))

    def seeded(self, seed: int, step: int) -> AbstractContextManager[None]:
        """The context for a step's dropout, which differs between processes and is the same after a resume."""
        ranks = current_ranks()
        return seeded(seed + step * ranks.size + ranks.rank, self.x.device)


def _blend(inputs: Tensor, pairs: Tensor, weights: Tensor) -> Tensor:
    """w · left + (1 - w) · right for each pair of inputs."""
    left = inputs.index_select(0, pairs[0])
    right = inputs.index_select(0, pairs[1])
    weights = weights.to(inputs.dtype).view(-1, *[1] * (inputs.dim() - 1))
    return right.lerp_(left, weights)
