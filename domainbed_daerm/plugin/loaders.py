"""With `fast`, DomainBed's loaders take their batches from the image store, and give them on the device."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from ..core.devices import choose_device
from ..core.errors import DaermError
from ..data.domains import Domain
from ..data.feeding.feed import Feed
from ..data.feeding.stored import Store, StoredImages
from ..data.files import usual_augmentation
from ..data.inputs import in_batches
from ..data.preprocessing import Preprocessing
from ..networks.backbones import IMAGENET


def store_folders(folders: Sequence[Any]) -> None:
    """Give each of a dataset's ImageFolders its `daerm_stored`, if they all use transforms that we know."""
    recipes = [_recipe(folder) for folder in folders]
    if None in recipes or len({recipe[0] for recipe in recipes if recipe}) != 1:
        return
    paths = [[os.fspath(path) for path, _ in folder.samples] for folder in folders]
    preprocessing = Preprocessing((3, *recipes[0][0]), normalised=True)  # type: ignore[index]
    store = Store([path for own in paths for path in own], preprocessing, _as_domainbed_reads)
    store.hold_if_it_fits(choose_device(None))
    for folder, own, recipe in zip(folders, paths, recipes):
        inputs = StoredImages(own, store, augment=recipe[1])  # type: ignore[index]
        folder.daerm_stored = _Stored(
            Domain("", inputs, np.array([y for _, y in folder.samples])), repr(folder.transform)
        )


@dataclasses.dataclass(frozen=True)
class _Stored:
    domain: Domain
    transform: str  # as it was when it was recognised


def stored_domain(split: Any) -> Domain | None:
    """The split's images and labels, if they are in a store."""
    if hasattr(split, "underlying_dataset") and hasattr(split, "keys"):
        whole = stored_domain(split.underlying_dataset)
        return None if whole is None else whole.take(np.array(split.keys, dtype=np.int64))
    found = getattr(split, "daerm_stored", None)
    if isinstance(found, _Stored):  # a subclass may have changed the folder after its parent's constructor
        is_same = found.transform == repr(split.transform) and _recipe(split) is not None
        is_same &= split.samples == list(zip(found.domain.inputs.rows, found.domain.labels.tolist()))
        return found.domain if is_same else None
    return found


class Batches:
    """What one of DomainBed's loaders gives, with the same distribution. Without `endless`, one shuffled pass."""

    def __init__(self, domain: Domain, size: int, workers: int, weights: Any, endless: bool) -> None:
        self.feed = Feed([domain.inputs], choose_device(None), workers, labels=[domain.labels.astype(np.int64)])
        self.count, self.size, self.seed, self.passes = len(domain), size, int(torch.randint(2**31, ())), 0
        self.chances = (
            None if weights is None else np.asarray(weights, dtype=float) / np.sum(np.asarray(weights, float))
        )
        self.stream = self.feed.stream(self._draw, range(2**40)) if endless else None

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        self.passes += 1
        rng = np.random.default_rng([self.seed, self.passes, 1])
        parts = [] if self.stream else in_batches(rng.permutation(self.count), self.size)
        seeds = [rng.integers(2**31, size=len(part)) for part in parts]
        for batch in self.stream or self.feed.stream(functools.partial(_part, parts, seeds), range(len(parts))):
            yield batch["x"], batch["labels"]

    def _draw(self, number: int) -> tuple[int, np.ndarray, np.ndarray]:
        rng = np.random.default_rng([self.seed, number])
        return 0, rng.choice(self.count, self.size, p=self.chances), rng.integers(2**31, size=self.size)


def _part(parts: list[np.ndarray], seeds: list[np.ndarray], number: int) -> tuple[int, np.ndarray, np.ndarray]:
    return 0, parts[number], seeds[number]


def _recipe(folder: Any) -> tuple[tuple[int, ...], bool] | None:
    """The size of its images and whether it augments them, if it does just what DomainBed's own folders do."""
    if type(folder) is not ImageFolder or folder.loader is not default_loader or folder.target_transform is not None:
        return None
    steps = folder.transform.transforms if type(folder.transform) is transforms.Compose else []
    size = getattr(steps[0], "size", None) if steps else None
    if isinstance(size, (tuple, list)) and len(size) == 2:
        last = [transforms.ToTensor(), transforms.Normalize(*map(list, IMAGENET))]
        for augments, first in enumerate(([transforms.Resize(size)], usual_augmentation(tuple(size)).transforms)):
            if [(type(step), repr(step)) for step in steps] == [(type(step), repr(step)) for step in first + last]:
                return tuple(size), bool(augments)
    return None


def _as_domainbed_reads(path: str) -> Image.Image:
    try:
        return default_loader(path)
    except Exception as error:  # decoders raise many types
        raise DaermError(f"{path} is not a readable image ({error}). Repair or remove it.") from error
