"""What an algorithm adapts to."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.errors import DaermError
from ..inputs import BATCH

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
