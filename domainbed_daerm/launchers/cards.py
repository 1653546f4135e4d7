"""Several jobs on one GPU, as far as the memory that finished jobs were measured to take allows."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from .commands import Command

_MARGIN, _CONTEXT = 1.15, 2**30  # CUDA's own context is not in what torch measures


class Cards:
    """`memory` has each GPU's bytes. `rows(job)` is its inputs per step, with which its memory grows."""

    def __init__(self, memory: Mapping[str, int], rows: Callable[[Command], int]) -> None:
        self.memory, self.rows = memory, rows
        self.alone: set[Command] = set()  # those that ran out while they shared a card
        self._peaks: dict[tuple[str | None, ...], list[tuple[int, int]]] = defaultdict(list)

    def measured(self, job: Command, peak: int) -> None:
        self._peaks[_kind(job)].append((self.rows(job), peak))

    def admits(self, gpu: str | None, job: Command, others: Sequence[Command]) -> bool:
        """Whether `job` may join `others` there."""
        if gpu is None or not others:
            return True
        if self.alone & {job, *others}:
            return False
        return gpu not in self.memory or sum(map(self._need, (job, *others))) <= self.memory[gpu]

    def _need(self, job: Command) -> float:
        """A job of a kind that has not been measured gets a card to itself."""
        if not (peaks := self._peaks[_kind(job)]):
            return float("inf")
        rows = self.rows(job)
        return _CONTEXT + _MARGIN * min(peak * max(rows / measured, 1) for measured, peak in peaks)


def _kind(job: Command) -> tuple[str | None, ...]:
    return tuple(job.flags.get(name) for name in ("dataset", "algorithm", "hparams"))
