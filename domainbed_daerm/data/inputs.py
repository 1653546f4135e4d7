"""Inputs by index. A batch depends on its indices and seeds alone, never on what was read before."""

import copy
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..core.errors import DaermError
from .preprocessing import Preprocessing

BATCH = 64  # the size of a batch outside training steps


class Inputs:
    """The inputs of one split of one domain: `rows` of some source. There is no way to a label from here."""

    rows: np.ndarray
    preprocessing: Preprocessing | None = None  # set if `load` gives bytes

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: np.ndarray) -> "Inputs":
        """The inputs at `indices`, which share their source with these."""
        subset = copy.copy(self)
        subset.rows = self.rows[indices]
        return subset

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """The inputs at `indices` in their smallest form. With `seeds`, one per input, they may be augmented."""
        raise NotImplementedError

    def finish(self, loaded: Tensor) -> Tensor:
        """From what `load` gave to the network's inputs, on whichever device it is."""
        if self.preprocessing is None:
            return loaded
        return self.preprocessing.finish(loaded / 255)

    def pack(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, Tensor]:
        """What is to be uploaded for these inputs. Each part has a row for each of them."""
        return {"x": self.load(indices, seeds)}

    def unpack(self, uploaded: Mapping[str, Tensor]) -> Tensor:
        """The network's inputs, from what `pack` gave once it is on the device."""
        return self.finish(uploaded["x"])

    def useful_workers(self, wanted: int) -> int:
        """How many processes should pack ahead."""
        return wanted

    def read(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """The network's inputs at `indices`, on the CPU. With `seeds`, one per input, they may be augmented."""
        return self.finish(self.load(indices, seeds))

    def batches(self, workers: int = 0) -> Iterator[Tensor]:
        """All of them on the CPU, not augmented."""
        return prefetch(self.read, in_batches(np.arange(len(self))), workers)

    def digest(self) -> str:
        """A hash of the content and order of the inputs, and of how they are augmented."""
        return digest_of(self.batches())


class TensorInputs(Inputs):
    """Rows of a tensor in memory. With `preprocessing`, the tensor holds images as bytes."""

    def __init__(self, tensor: Tensor, preprocessing: Preprocessing | None = None) -> None:
        self.tensor = tensor
        self.rows = np.arange(len(tensor))
        self.preprocessing = preprocessing

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """The tensor's rows at `indices`, which are never augmented."""
        return self.tensor.index_select(0, torch.from_numpy(self.rows[indices]))


def in_batches(indices: np.ndarray, size: int = BATCH) -> list[np.ndarray]:
    """`indices` cut into pieces of `size`, of which the last may be shorter."""
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def typical_size(sources: Sequence[Inputs]) -> float:
    """The root mean square of the first 16 inputs of up to 16 of the sources."""
    stride = math.ceil(len(sources) / 16)
    samples = [source.read(np.arange(min(len(source), 16))) for source in sources[::stride]]
    return float(torch.cat(samples).double().square().mean().sqrt())


def digest_of(batches: Iterable[Tensor]) -> str:
    """A hash of the types, shapes and values of tensors on the CPU."""
    digest = hashlib.sha256()
    for batch in batches:
        digest.update(f"{batch.dtype}{tuple(batch.shape)}".encode())
        digest.update(batch.contiguous().numpy().tobytes())
    return digest.hexdigest()


# Loading ahead, in worker processes.

Key = TypeVar("Key")
T = TypeVar("T")


def prefetch(load: Callable[[Key], T], keys: Sequence[Key], workers: int) -> Iterator[T]:
    """`load(key)` for each key in order, computed ahead by `workers` processes."""
    if workers == 0 or len(keys) < 2:
        yield from map(load, keys)
        return
    loader: DataLoader = DataLoader(
        keys,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=partial(_result_or_error, load),  # type: ignore[arg-type]
        num_workers=min(workers, len(keys)),
        generator=torch.Generator(),  # without one of its own, the loader draws from the job's random state
    )
    for result in loader:
        if isinstance(result, DaermError):
            raise result
        yield result


def _result_or_error(load: Callable[[Key], T], key: Key) -> T | DaermError:
    """An error that was raised in a worker would reach the user wrapped in a traceback, so it is returned instead."""
    try:
        return load(key)
    except DaermError as error:
        return error
