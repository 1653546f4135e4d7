"""Several jobs on one GPU, as far as the memory that finished jobs were measured to take allows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .commands import Command
from .needs import GIB

_SAFETY_FACTOR = 1.15
_CUDA_CONTEXT = 1 * GIB  # which is not in what torch measures


class _Measurement(NamedTuple):
    rows_per_step: int
    peak: int


class Cards:
    """Decides which jobs may share a GPU.

    Parameters
    ----------
    memory
        Each GPU's bytes, by its name. A GPU that is not listed takes any number of jobs.
    """

    def __init__(self, memory: Mapping[str, int]) -> None:
        self._memory = memory
        self._kept_alone: set[Command] = set()
        self._measurements: dict[tuple[str | None, ...], list[_Measurement]] = defaultdict(list)

    def measured(self, job: Command, peak: int) -> None:
        """Note the most bytes that a finished job held on its GPU."""
        self._measurements[_kind(job)].append(_Measurement(job.needs.rows_per_step, peak))

    def keep_alone(self, job: Command) -> None:
        """Give a job a whole card from now on, since it ran out of memory while it shared one."""
        self._kept_alone.add(job)

    def admits(self, gpu: str | None, job: Command, others: Sequence[Command]) -> bool:
        """Whether `job` may join the `others` that run on `gpu`."""
        if gpu is None or not others:
            return True
        together = [job, *others]
        if self._kept_alone.intersection(together):
            return False
        if gpu not in self._memory:
            return True
        return sum(self._expected_peak(each) for each in together) <= self._memory[gpu]

    def _expected_peak(self, job: Command) -> float:
        measurements = self._measurements[_kind(job)]
        if not measurements:
            return math.inf  # so the first job of a kind gets a card to itself
        # Memory grows at most in proportion to the rows of a step, so each measurement gives an upper bound.
        rows = job.needs.rows_per_step
        bounds = [known.peak * max(rows / known.rows_per_step, 1) for known in measurements]
        return _CUDA_CONTEXT + _SAFETY_FACTOR * min(bounds)


def _kind(job: Command) -> tuple[str | None, ...]:
    """Jobs of one kind train the same network, and differ only in their draw and their domains."""
    return tuple(job.flags.get(name) for name in ("dataset", "algorithm", "hparams"))
