"""What an algorithm adapts to."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ...core.errors import DaermError
from ..inputs import BATCH

# A network that no longer changes, as a function from batches to each batch's outputs.
Frozen = Callable[[Iterable[Tensor]], Iterable[Tensor]]


class Support:
    """Unlabelled inputs of one domain, a batch at a time. `position` is set if they are a training domain's."""

    position: int | None = None

    def __init__(self, batches: Iterable[Tensor]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.batches)

    def sample(self, limit: int) -> "Support":
        """At most `limit` of them, in random order, to be read again and again. It never holds more than that."""
        rng = random.Random(0)
        rows = heapq.nlargest(limit, (row.clone() for batch in self for row in batch), lambda _: rng.random())
        if not rows:
            raise DaermError("Calibration needs at least one input, and there are none. Give some of the domain's.")
        some = Support([torch.stack(rows[start : start + BATCH]) for start in range(0, len(rows), BATCH)])
        if not all(batch.isfinite().all() for batch in some):
            raise DaermError("The inputs to adapt to are not finite. Check them for NaN or infinity.")
        some.position = self.position
        return some

    def through(self, network: Frozen) -> Iterable[Tensor]:
        """The network's outputs. A subclass may share the work between processes, or keep its result."""
        return network(self)
