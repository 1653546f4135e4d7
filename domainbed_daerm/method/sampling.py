"""Reading inputs by index. A batch depends on a seed and a step number alone, never on what ran before."""

import copy
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .errors import DaermError

T = TypeVar("T")


class Inputs(Protocol):
    """The inputs of one split of one domain. There is no way to a label from here."""

    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """The inputs at `indices`, stacked. With `seeds`, one per input, they may be augmented."""

    def digest(self) -> str:
        """A hash of the content and order of the inputs, and of how they are augmented."""


class TensorInputs:
    """Inputs held in memory: the given `rows` of `tensor`, or all. Bytes are read as 0 to 1."""

    def __init__(self, tensor: Tensor, rows: np.ndarray | None = None) -> None:
        self.tensor, self.rows = tensor, np.arange(len(tensor)) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray) -> "TensorInputs":
        subset = copy.copy(self)
        subset.rows = self.rows[rows]
        return subset

    def read(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        x = self.tensor.index_select(0, torch.from_numpy(self.rows[indices]))
        return x / 255 if x.dtype == torch.uint8 else x

    def digest(self) -> str:
        return digest_of(in_batches(self, np.arange(len(self)), workers=0))


def digest_of(batches: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for x in batches:
        digest.update(f"{x.dtype}{tuple(x.shape)}".encode() + x.contiguous().numpy().tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Rows:
    """Which inputs make up a batch. All three arrays have one entry per row."""

    domains: np.ndarray
    indices: np.ndarray
    seeds: np.ndarray

    @classmethod
    def of(cls, domains: np.ndarray, indices: Sequence[np.ndarray], rng: np.random.Generator) -> "Rows":
        """`indices[i]` from `domains[i]`, one domain after the other."""
        flat = np.concatenate(indices)
        return cls(np.repeat(domains, [len(i) for i in indices]), flat, rng.integers(2**31, size=len(flat)))

    def __getitem__(self, which: slice | np.ndarray) -> "Rows":
        return Rows(self.domains[which], self.indices[which], self.seeds[which])

    def read(self, sources: Sequence[Inputs]) -> Tensor:
        runs = np.split(np.arange(len(self.domains)), np.flatnonzero(np.diff(self.domains)) + 1)
        return torch.cat([sources[self.domains[r[0]]].read(self.indices[r], self.seeds[r]) for r in runs])


def seed_cpu(seed: int) -> None:
    """Seed every generator that an augmentation may draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Run a block from `seed`, and leave the caller's random state as it was."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        seed_cpu(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class _Calls(torch.utils.data.Dataset):
    def __init__(self, load: Callable[[Any], Any], keys: Sequence[Any]) -> None:
        self.load, self.keys = load, keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Any:
        try:
            return self.load(self.keys[index])
        except DaermError as error:
            return error  # raised in the worker, it would reach the user wrapped in a traceback


def _unchanged(item: T) -> T:
    return item


def prefetch(load: Callable[[Any], T], keys: Sequence[Any], workers: int) -> Iterator[T]:
    """`load(key)` for each key in order, computed ahead by `workers` processes."""
    if workers == 0 or len(keys) < 2:
        yield from map(load, keys)
        return
    loader = DataLoader(
        _Calls(load, keys),
        batch_size=None,
        num_workers=min(workers, len(keys)),
        collate_fn=_unchanged,
        generator=torch.Generator(),  # or the loader would draw from the job's random state
    )
    for item in loader:
        if isinstance(item, DaermError):
            raise item
        yield item


def in_batches(source: Inputs, indices: np.ndarray, workers: int, size: int = 64) -> Iterator[Tensor]:
    """The inputs at `indices`, not augmented, `size` at a time."""
    return prefetch(source.read, [indices[i : i + size] for i in range(0, len(indices), size)], workers)
