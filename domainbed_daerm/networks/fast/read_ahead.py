"""Preparing the next batches while the GPU runs a replay.

DomainBed waits for the GPU at the end of each step, and only then asks its loaders for more. Whatever they do at
that moment leaves the GPU idle. So they do it earlier, when a replay has just been started.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_readers: "weakref.WeakSet[ReadAhead[Any]]" = weakref.WeakSet()


class ReadAhead(Iterator[T]):
    """The batches of each group in turn. Making a group must draw from no global random generator."""

    def __init__(self, groups: Iterable[list[T]]) -> None:
        self._groups = iter(groups)
        self._ready: deque[T] = deque()
        _readers.add(self)

    def __next__(self) -> T:
        self.prepare()
        if not self._ready:
            raise StopIteration
        return self._ready.popleft()

    def prepare(self) -> None:
        """Make the next group, if the last is used up."""
        if self._ready:
            return
        # The replay's caller may compute in bfloat16, which must not reach the augmentation.
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.autocast(device_type, enabled=False):
            self._ready.extend(next(self._groups, []))


def prepare_next_batches() -> None:
    """Have every reader that is in use get its next batch ready."""
    for reader in list(_readers):
        reader.prepare()
