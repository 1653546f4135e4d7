"""What an algorithm adapts to."""

import functools
import heapq
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import DaermError
from ..inputs import BATCH

# A network that no longer changes, as a function from batches to each batch's outputs.
Frozen = Callable[[Iterable[Tensor]], Iterable[Tensor]]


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
        # The rows with the largest random keys are an even sample, and the heap never holds more than the limit.
        rng = random.Random(0)
        all_rows = (row.clone() for batch in self.source for row in batch)
        numbered_rows = heapq.nlargest(self.limit, enumerate(all_rows), key=lambda row: rng.random())
        if not numbered_rows:
            raise DaermError("Adapting needs at least one input, and there are none. Give some of the domain's.")
        numbers, rows = zip(*numbered_rows)
        batches = [torch.stack(rows[start : start + BATCH]) for start in range(0, len(rows), BATCH)]
        if not all(batch.isfinite().all() for batch in batches):
            raise DaermError("The inputs to adapt to are not finite. Check them for NaN or infinity.")
        return _Drawn(batches, numbers)
