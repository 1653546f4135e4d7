"""One of DomainBed's splits, seen as unlabelled inputs."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from ..core.progress import progress
from ..core.seeding import seed_cpu, seeded
from ..data.inputs import BATCH, Inputs, TensorInputs, digest_of
from ..storage.fingerprints import files_digest
from .bridge import Environment
from .datasets import DomainView


def inputs_of(split: Any, environment: Environment) -> Inputs:
    """The cheapest reader that is sure to give what `split[i][0]` gives."""
    whole = environment.whole
    if hasattr(split, "keys") and hasattr(split, "underlying_dataset") and split.underlying_dataset is whole:
        rows = np.array(split.keys, dtype=np.int64)
        if type(whole) is TensorDataset and whole.tensors[0].is_floating_point():
            return TensorInputs(whole.tensors[0]).take(rows)
        if isinstance(whole, DomainView):
            return whole.domain.inputs.take(rows)
        if type(whole) is ImageFolder and whole.loader is default_loader and _describes_itself(whole.transform):
            return _FolderInputs(split, [os.fspath(whole.samples[row][0]) for row in rows], repr(whole.transform))
    return _AnyInputs(split, environment.workers)


def _describes_itself(transform: Any) -> bool:
    """Whether its repr gives all its parameters. That of a lambda, or of a user's class, does not."""
    if type(transform).__name__ == "Compose":
        return all(map(_describes_itself, transform.transforms))
    plain = ["Resize", "ToTensor", "Normalize"]
    plain += ["RandomResizedCrop", "RandomHorizontalFlip", "ColorJitter", "RandomGrayscale"]
    return type(transform).__module__.startswith("torchvision.") and type(transform).__name__ in plain


class _AnyInputs(Inputs):
    """Reads item by item. The dataset may augment whether asked to or not, so each item gets a seed."""

    def __init__(self, split: Any, workers: int = 0) -> None:
        self.split, self.rows, self.workers = split, np.arange(len(split)), workers

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        items = []
        with seeded(0):
            for index, seed in zip(self.rows[indices].tolist(), (indices if seeds is None else seeds).tolist()):
                seed_cpu(seed)
                items.append(torch.as_tensor(self.split[index][0]))
        return torch.stack(items)

    def digest(self) -> str:
        total = -(-len(self) // BATCH)
        return digest_of(progress(self.batches(self.workers), "Hashing inputs", total=total, leave=False))


class _FolderInputs(_AnyInputs):
    """Hashed without decoding."""

    def __init__(self, split: Any, paths: list[str], transform: str) -> None:
        super().__init__(split)
        self.paths, self.transform = paths, transform

    def digest(self) -> str:
        return files_digest(self.paths, lambda path: Path(path).read_bytes(), self.transform)
