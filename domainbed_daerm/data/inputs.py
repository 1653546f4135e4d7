"""Inputs by index. A batch depends on its indices and seeds alone, never on what was read before."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.prefetch import prefetch
from .preprocessing import Preprocessing

BATCH = 64  # outside training steps


class Inputs:
    """The inputs of one split of one domain: `rows` of some source. There is no way to a label from here."""

    rows: np.ndarray
    preprocessing: Preprocessing | None = None  # set if `load` gives bytes

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: np.ndarray) -> "Inputs":
        subset = copy.copy(self)
        subset.rows = self.rows[indices]
        return subset

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """The inputs at `indices` in their smallest form. With `seeds`, one per input, they may be augmented."""
        raise NotImplementedError

    def finish(self, loaded: Tensor) -> Tensor:
        """From what `load` gave to the network's inputs, on whichever device it is."""
        return loaded if self.preprocessing is None else self.preprocessing.finish(loaded / 255)

    def pack(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, Tensor]:
        """What is to be uploaded for these inputs. Each part has a row for each of them."""
        return {"x": self.load(indices, seeds)}

    def unpack(self, uploaded: Mapping[str, Tensor]) -> Tensor:
        return self.finish(uploaded["x"])

    def useful_workers(self, wanted: int) -> int:
        """How many processes should pack ahead."""
        return wanted

    def read(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        return self.finish(self.load(indices, seeds))

    def batches(self, workers: int = 0) -> Iterator[Tensor]:
        """All of them on the CPU, not augmented."""
        return prefetch(self.read, in_batches(np.arange(len(self))), workers)

    def digest(self) -> str:
        """A hash of the content and order of the inputs, and of how they are augmented."""
        return digest_of(self.batches())


class TensorInputs(Inputs):
    def __init__(self, tensor: Tensor, preprocessing: Preprocessing | None = None) -> None:
        self.tensor, self.rows, self.preprocessing = tensor, np.arange(len(tensor)), preprocessing

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        return self.tensor.index_select(0, torch.from_numpy(self.rows[indices]))


def in_batches(indices: np.ndarray, size: int = BATCH) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def typical_size(sources: Sequence[Inputs]) -> float:
    """The root mean square of some inputs of some of the sources."""
    some = [source.read(np.arange(len(source))[:16]) for source in sources[:: -(-len(sources) // 16)]]
    return float(torch.cat(some).double().square().mean().sqrt())


def digest_of(batches: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for x in batches:
        digest.update(f"{x.dtype}{tuple(x.shape)}".encode() + x.contiguous().numpy().tobytes())
    return digest.hexdigest()
