"""What an algorithm adapts to."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

# A network that no longer changes, as a function from batches to each batch's outputs.
Frozen = Callable[[Iterable[Tensor]], Iterable[Tensor]]


class Support:
    """Unlabelled inputs of one domain, a batch at a time. `position` is set if they are a training domain's."""

    position: int | None = None

    def __init__(self, batches: Iterable[Tensor]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.batches)

    def through(self, network: Frozen) -> Iterable[Tensor]:
        """The network's outputs. A subclass may share the work between processes, or keep its result."""
        return network(self)
