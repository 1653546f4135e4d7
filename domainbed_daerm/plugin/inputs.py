"""One of DomainBed's splits, seen as unlabelled inputs."""

import math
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
from ..storage.cache import files_digest
from .datasets import DomainView
from .loaders import stored_domain
from .splits import Environment, unaugmented, unsplit

# The repr of each of these transforms gives all its parameters. That of a lambda, or of a user's class, does not.
_SELF_DESCRIBING = {
    "ColorJitter",
    "Normalize",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "ToTensor",
}


def training_inputs_of(environments: list[Environment]) -> list[Inputs]:
    """The inputs of each environment's `in` split. One feed reads them, so either all come from a store or none."""
    are_all_stored = all(stored_domain(environment.in_split) for environment in environments)
    return [inputs_of(environment.in_split, environment, are_all_stored) for environment in environments]


def inputs_of(split: Any, environment: Environment, stored: bool = True) -> Inputs:
    """The cheapest reader that is sure to give what `split[i][0]` gives.

    Parameters
    ----------
    split
        A result of DomainBed's `split_dataset`.
    environment
        The domain that it is a part of.
    stored
        Whether the image store of `fast` may be read, if it holds the split.
    """
    if stored:
        domain = stored_domain(split)
        if domain:
            return domain.inputs

    whole, rows = unsplit(split)
    plain = unaugmented(split)
    # Types are compared exactly, because a subclass may read its items in another way.
    if type(whole) is TensorDataset and whole.tensors[0].is_floating_point():
        return TensorInputs(whole.tensors[0]).take(rows)
    if isinstance(whole, DomainView):
        return whole.domain.inputs.take(rows)
    if type(whole) is ImageFolder and whole.loader is default_loader and _describes_itself(whole.transform):
        paths = [os.fspath(whole.samples[row][0]) for row in rows]
        return _FolderInputs(split, plain, paths, repr(whole.transform))
    return _AnyInputs(split, plain, environment.workers)


def labels_of(split: Any) -> np.ndarray:
    """The label of each item of `split`. An ImageFolder's are known without reading its images."""
    whole, rows = unsplit(split)
    if type(whole) is ImageFolder and whole.target_transform is None:
        return np.array(whole.targets)[rows]
    with seeded(0):  # reading an item may augment it, which must not move the job's random state
        indices = progress(range(len(split)), "Reading labels", leave=False)
        return np.array([int(split[index][1]) for index in indices])


def is_random(inputs: Inputs) -> bool:
    """Whether inputs that should be plain still differ from one reading to the next."""
    if not isinstance(inputs, _AnyInputs):
        return False
    plain = _AnyInputs(inputs.plain, inputs.plain)
    rows = np.arange(min(len(inputs), 4))
    first_reading = plain.load(rows, seeds=rows)
    second_reading = plain.load(rows, seeds=rows + 4)
    return not torch.equal(first_reading.nan_to_num(), second_reading.nan_to_num())


def _describes_itself(transform: Any) -> bool:
    """Whether the transform's repr can stand for it in a digest."""
    kind = type(transform)
    if kind.__name__ == "Compose":
        return all(_describes_itself(step) for step in transform.transforms)
    return kind.__module__.startswith("torchvision.") and kind.__name__ in _SELF_DESCRIBING


class _AnyInputs(Inputs):
    """Reads any dataset, item by item. `plain` is `split` without its augmentation."""

    def __init__(self, split: Any, plain: Any, workers: int = 0) -> None:
        self.split = split
        self.plain = plain
        self.rows = np.arange(len(split))
        self.workers = workers

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """Plain inputs, or with `seeds` augmented ones."""
        dataset = self.split
        if seeds is None:
            dataset = self.plain
            seeds = indices  # even the plain dataset may draw random numbers
        items = []
        with seeded(0):
            for row, seed in zip(self.rows[indices].tolist(), seeds.tolist()):
                seed_cpu(seed)
                items.append(torch.as_tensor(dataset[row][0]))
        return torch.stack(items)

    def digest(self) -> str:
        """A hash of the augmented inputs, so that it covers the augmentation too."""
        batches = _AnyInputs(self.split, self.split).batches(self.workers)
        total = math.ceil(len(self) / BATCH)
        return digest_of(progress(batches, "Hashing inputs", total=total, leave=False))


class _FolderInputs(_AnyInputs):
    """The inputs of an ImageFolder whose transform has the repr `transform`."""

    def __init__(self, split: Any, plain: Any, paths: list[str], transform: str) -> None:
        super().__init__(split, plain)
        self.paths = paths
        self.transform = transform

    def digest(self) -> str:
        """A hash of the files' bytes and of the transform, for which no image is decoded."""
        return files_digest(self.paths, lambda path: Path(path).read_bytes(), self.transform)
