"""Feeding a device: a step's plan and its batch, a support, and the `Feed` that gives them."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..core.devices import at_least_float32, upload
from ..core.errors import DaermError, option
from ..core.progress import progress
from ..core.ranks import Ranks, current_ranks
from ..core.seeding import seeded
from .inputs import BATCH, Inputs, in_batches, prefetch

# A step's plan, which is drawn on the host, and the batch that it becomes on the device.
#
# A step reads some inputs from each of some domains. The network is then given *groups* of rows. A group is either the
# inputs of one domain, or a row-by-row blend of the inputs of two.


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


# What an algorithm adapts to.

# A network that no longer changes, as a function from batches to each batch's outputs.
Frozen = Callable[[Iterable[Tensor]], Iterable[Tensor]]
_Keyed = tuple[np.ndarray, np.ndarray, Tensor]  # the random keys, the numbers and the inputs of some rows
_MOST_HELD = 1.25  # times the size of a sample, while it is drawn


class Support:
    """Unlabelled inputs of one domain. Iterating gives them a batch at a time.

    Parameters
    ----------
    batches : iterable of Tensor
    position : int, optional
        The domain's place among the training domains, if it is one of them.
    """

    def __init__(self, batches: Iterable[Tensor], position: int | None = None) -> None:
        self.batches = batches
        self.position = position

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.batches)

    def sample(self, limit: int, like: Tensor) -> "Support":
        """At most `limit` of the inputs in random order, on the device and in the type of `like`.

        The sample can be read again and again, though these inputs are read only once, and only when they are needed.
        """
        return _Sample(self, limit, like)

    def original_rows(self) -> Sequence[int] | None:
        """For a sample, where each of its inputs stood among all inputs."""
        return None

    def through(self, network: Frozen) -> Iterable[Tensor]:
        """The network's outputs. A subclass may share the work between processes, or keep the result."""
        return network(self)


class _Drawn(NamedTuple):
    batches: list[Tensor]
    numbers: Sequence[int]  # of their rows, among all inputs


class _Sample(Support):
    def __init__(self, source: Support, limit: int, like: Tensor) -> None:
        self.source = source
        self.limit = limit
        self.like = like
        self.position = source.position

    def __iter__(self) -> Iterator[Tensor]:
        return (batch.to(self.like) for batch in self._drawn.batches)

    def sample(self, limit: int, like: Tensor) -> Support:
        return self if limit >= self.limit else _Sample(self, limit, like)

    def original_rows(self) -> Sequence[int]:
        return self._drawn.numbers

    @functools.cached_property
    def _drawn(self) -> _Drawn:
        # The rows with the largest random keys are an even sample. A row is held only while it may be among them.
        rng = np.random.RandomState([0])
        held: list[_Keyed] = []
        least_key = 0.0
        seen = 0
        for batch in self.source:
            keys = rng.random_sample(len(batch))
            hopeful = np.flatnonzero(keys >= least_key)
            held.append((keys[hopeful], seen + hopeful, batch[torch.from_numpy(hopeful)]))
            seen += len(batch)
            if sum(len(keys) for keys, _, _ in held) > _MOST_HELD * self.limit:
                held = [_with_largest_keys(held, self.limit)]
                least_key = held[0][0][-1]
        if seen == 0:
            raise DaermError("Adapting needs at least one input, and there are none. Give some of the domain's.")
        _, numbers, rows = _with_largest_keys(held, self.limit)
        if not rows.isfinite().all():
            raise DaermError("The inputs to adapt to are not finite. Check them for NaN or infinity.")
        return _Drawn(list(rows.contiguous().split(BATCH)), numbers.tolist())


def _with_largest_keys(held: list[_Keyed], count: int) -> _Keyed:
    keys, numbers, rows = zip(*held)
    all_keys = np.concatenate(keys)
    chosen = np.argsort(-all_keys)[:count]
    return all_keys[chosen], np.concatenate(numbers)[chosen], torch.cat(rows)[torch.from_numpy(chosen)]


# The Feed: the host packs bytes, one upload takes them across, and the device makes them into inputs.

# The number of a source, indices in it, and the seeds of their augmentation if they are to be augmented.
Part = tuple[int, np.ndarray, np.ndarray | None]

_LEAST_FROM_A_SOURCE = 16  # in `some`, since fewer say little of a source's variance


@dataclass(frozen=True)
class Feed:
    """Gives batches on a device.

    Attributes
    ----------
    sources : sequence of Inputs
        Usually one for each training domain. They share one preprocessing.
    device : torch.device
    workers : int
        How many processes may read ahead.
    labels : sequence of arrays
        The labels of each source. Without them, nothing that the feed gives holds a label.
    """

    sources: Sequence[Inputs]
    device: torch.device
    workers: int = 0
    labels: Sequence[np.ndarray] = ()

    def steps(self, draw: Callable[[int], Plan], numbers: Sequence[int]) -> Iterator[Batch]:
        """The batch of `draw(number)` for each of these steps."""
        load = functools.partial(self._load_step, draw, current_ranks())
        for plan, arrays in prefetch(load, numbers, self._workers):
            yield Batch.of(plan, self._uploaded(arrays))

    def stream(self, draw: Callable[[int], Part], numbers: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        """The inputs `x` and any `labels` of `draw(number)`, for each number."""
        load = functools.partial(self._load_part, draw)
        return map(self._uploaded, prefetch(load, numbers, self._workers))

    def scan(self, parts: Sequence[tuple[int, np.ndarray]]) -> Iterator[dict[str, Tensor]]:
        """The inputs `x`, not augmented, and any `labels`, for each (source, indices)."""
        return self.stream(functools.partial(_plain_part, parts), range(len(parts)))

    def support(self, source: int, limit: int, position: int | None = None) -> Support:
        """The first `limit` inputs of a source. Splits are shuffled, so these are a random sample."""
        size = len(self.sources[source])
        if size == 0:
            raise DaermError(f"A domain has no inputs to build its prototype from. Raise {option('holdout_fraction')}.")
        return _FedSupport(self, source, np.arange(min(size, limit)), position)

    def some(self, total: int) -> list[list[Tensor]]:
        """About `total` inputs, not augmented, in a list of batches for each of some sources. Each gives as many."""
        stride = math.ceil(len(self.sources) * _LEAST_FROM_A_SOURCE / total)
        numbers = range(0, len(self.sources), stride)
        from_each = math.ceil(total / len(numbers))
        parts = []
        for number in numbers:
            first_rows = np.arange(min(len(self.sources[number]), from_each))
            parts += [(number, indices) for indices in in_batches(first_rows)]
        batches_by_source = defaultdict(list)
        for (number, _), batch in zip(parts, self.scan(parts)):
            batches_by_source[number].append(batch["x"])
        return list(batches_by_source.values())

    def digests(self) -> list[str]:
        """A hash of each source's content."""
        return current_ranks().on_first(lambda: [source.digest() for source in self.sources])

    def progress(self, items: Iterable[Any], label: str, **options: Any) -> tqdm:
        """A progress bar that only the first process shows."""
        return progress(items, label, show=current_ranks().is_first, **options)

    @property
    def _workers(self) -> int:
        return self.sources[0].useful_workers(self.workers)

    def _load_step(self, draw: Callable[[int], Plan], ranks: Ranks, number: int) -> tuple[Plan, dict[str, Any]]:
        plan = draw(number)
        needed_inputs, arrays = plan.lay_out(ranks)
        if len(arrays["row_weights"]) < ranks.size:
            raise DaermError(
                f"A step has fewer inputs than the {ranks.size} processes. "
                "Raise batch_size and proto_batch_size, or use fewer processes."
            )
        arrays.update(self._packed(plan, needed_inputs))
        if self.labels:
            indices_by_domain = np.split(plan.indices, np.cumsum(plan.sizes))
            labels = [self.labels[domain][indices] for domain, indices in zip(plan.domains, indices_by_domain)]
            arrays["labels"] = np.concatenate(labels, dtype=np.int64)
        return plan, arrays

    def _packed(self, plan: Plan, needed_inputs: np.ndarray) -> dict[str, Tensor]:
        domain_of_input = np.repeat(plan.domains, plan.sizes)
        next_domain_starts = np.flatnonzero(np.diff(domain_of_input[needed_inputs])) + 1
        packs = []
        for inputs in np.split(needed_inputs, next_domain_starts):
            source = self.sources[domain_of_input[inputs[0]]]
            packs.append(source.pack(plan.indices[inputs], plan.seeds[inputs]))
        return {name: torch.cat([pack[name] for pack in packs]) for name in packs[0]}

    def _load_part(self, draw: Callable[[int], Part], number: int) -> dict[str, Any]:
        source, indices, seeds = draw(number)
        arrays: dict[str, Any] = self.sources[source].pack(indices, seeds)
        if self.labels:
            arrays["labels"] = self.labels[source][indices]
        return arrays

    def _uploaded(self, arrays: dict[str, Any]) -> dict[str, Tensor]:
        tensors = upload(arrays, self.device)
        tensors["x"] = self.sources[0].unpack(tensors)
        tensors.pop("drawn", None)  # the parameters of the augmentation, which `unpack` has applied
        return tensors


def _plain_part(parts: Sequence[tuple[int, np.ndarray]], number: int) -> Part:
    source, indices = parts[number]
    return source, indices, None


class _FedSupport(Support):
    """Some inputs of one source, which are read anew each time."""

    def __init__(self, feed: Feed, source: int, indices: np.ndarray, position: int | None) -> None:
        self.feed = feed
        self.source = source
        self.indices = indices
        self.position = position
        self._outputs: dict[Frozen, Tensor] = {}

    def __iter__(self) -> Iterator[Tensor]:
        return self._read(self.indices)

    def sample(self, limit: int, like: Tensor) -> Support:
        if limit >= len(self.indices):
            return self
        return _FedSupport(self.feed, self.source, self.indices[:limit], self.position)

    def through(self, network: Frozen) -> Iterable[Tensor]:
        # Kept, because every evaluation asks again.
        if network not in self._outputs:
            count = len(self.indices)
            ranks = current_ranks() if count >= current_ranks().size else Ranks()
            own_batches = self._read(self.indices[ranks.share(count)])
            own_outputs = torch.cat(list(network(own_batches)))
            self._outputs[network] = ranks.gather(own_outputs, count).cpu()
        return [self._outputs[network]]

    def _read(self, indices: np.ndarray) -> Iterator[Tensor]:
        parts = [(self.source, batch) for batch in in_batches(indices)]
        return (batch["x"] for batch in self.feed.scan(parts))
