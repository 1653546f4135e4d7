"""The Feed: the host packs bytes, one upload takes them across, and the device makes them into inputs."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ...core.devices import upload
from ...core.errors import DaermError, option
from ...core.prefetch import prefetch
from ...core.progress import progress
from ...core.ranks import Ranks, current_ranks
from ..inputs import Inputs, in_batches
from .plans import Batch, Plan
from .support import Frozen, Support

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
