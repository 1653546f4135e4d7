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
from .augmentation import unaugmented
from .bridge import Environment
from .datasets import DomainView
from .loaders import stored_domain


def training_inputs_of(environments: list[Environment], always_augmented: bool = False) -> list[Inputs]:
    """For one feed, whose sources must all be in a store or none."""
    stored = all(stored_domain(env.in_split) for env in environments)
    return [inputs_of(env.in_split, env, always_augmented, stored) for env in environments]


def inputs_of(split: Any, environment: Environment, always_augmented: bool = False, stored: bool = True) -> Inputs:
    """The cheapest reader that is sure to give what `split[i][0]` gives."""
    if stored and (domain := stored_domain(split)) and not always_augmented:
        return domain.inputs
    whole, plain = environment.whole, split if always_augmented else unaugmented(split)
    if hasattr(split, "keys") and hasattr(split, "underlying_dataset") and split.underlying_dataset is whole:
        rows = np.array(split.keys, dtype=np.int64)
        if type(whole) is TensorDataset and whole.tensors[0].is_floating_point():
            return TensorInputs(whole.tensors[0]).take(rows)
        if isinstance(whole, DomainView):
            return whole.domain.inputs.take(rows)
        if type(whole) is ImageFolder and whole.loader is default_loader and _describes_itself(whole.transform):
            return _FolderInputs(
                split, plain, [os.fspath(whole.samples[row][0]) for row in rows], repr(whole.transform)
            )
    return _AnyInputs(split, plain, environment.workers)


def labels_of(split: Any) -> np.ndarray:
    whole: Any = getattr(split, "underlying_dataset", None)
    if type(whole) is ImageFolder and whole.target_transform is None:
        return np.array(whole.targets)[split.keys]
    with seeded(0):
        return np.array([int(split[index][1]) for index in progress(range(len(split)), "Reading labels", leave=False)])


def is_random(inputs: Inputs) -> bool:
    """Whether inputs that should be plain still differ from one reading to the next."""
    if not isinstance(inputs, _AnyInputs):
        return False
    plain, rows = _AnyInputs(inputs.plain, inputs.plain), np.arange(len(inputs))[:4]
    return not torch.equal(plain.load(rows, rows).nan_to_num(), plain.load(rows, rows + 4).nan_to_num())


def _describes_itself(transform: Any) -> bool:
    """Whether its repr gives all its parameters. That of a lambda, or of a user's class, does not."""
    if type(transform).__name__ == "Compose":
        return all(map(_describes_itself, transform.transforms))
    plain = ["Resize", "ToTensor", "Normalize"]
    plain += ["RandomResizedCrop", "RandomHorizontalFlip", "ColorJitter", "RandomGrayscale"]
    return type(transform).__module__.startswith("torchvision.") and type(transform).__name__ in plain


class _AnyInputs(Inputs):
    """Reads item by item. Even the `plain` dataset may draw random numbers, so each item gets a seed."""

    def __init__(self, split: Any, plain: Any, workers: int = 0) -> None:
        self.split, self.plain, self.rows, self.workers = split, plain, np.arange(len(split)), workers

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        items, dataset = [], self.plain if seeds is None else self.split
        with seeded(0):
            for index, seed in zip(self.rows[indices].tolist(), (indices if seeds is None else seeds).tolist()):
                seed_cpu(seed)
                items.append(torch.as_tensor(dataset[index][0]))
        return torch.stack(items)

    def digest(self) -> str:
        augmented, total = _AnyInputs(self.split, self.split), -(-len(self) // BATCH)
        return digest_of(progress(augmented.batches(self.workers), "Hashing inputs", total=total, leave=False))


class _FolderInputs(_AnyInputs):
    """Hashed without decoding."""

    def __init__(self, split: Any, plain: Any, paths: list[str], transform: str) -> None:
        super().__init__(split, plain)
        self.paths, self.transform = paths, transform

    def digest(self) -> str:
        return files_digest(self.paths, lambda path: Path(path).read_bytes(), self.transform)
