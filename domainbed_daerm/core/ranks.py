"""How the rows of a batch are shared between processes."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

T = TypeVar("T")


class Ranks:
    """One process with every row. Under torchrun, `DistributedRanks` takes its place."""

    rank = 0  # this process's number
    size = 1  # the number of processes

    def share(self, rows: int) -> slice:
        """This process's part of `rows` rows. Parts are contiguous and in rank order."""
        start = rows * self.rank // self.size
        stop = rows * (self.rank + 1) // self.size
        return slice(start, stop)

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process alone, and give its result to all."""
        return work()

    def gather(self, part: Tensor, rows: int) -> Tensor:
        """All `rows` rows, from each process's share. Gradients flow back to this one's."""
        return part

    def total(self, part: Tensor) -> Tensor:
        """The sum over processes."""
        return part

    def mean(self, part: Tensor) -> Tensor:
        """The mean row of the whole batch, for each process to use on its own share. Gradients flow back."""
        return part.mean(0)

    def synchronised(self, module: nn.Module) -> nn.Module:
        """`module`, with its gradients and batch-norm statistics combined over processes."""
        return module


ALONE = Ranks()
