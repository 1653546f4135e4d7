"""With `fast`, DomainBed's loaders take their batches from the image store, and give them on the device."""

import dataclasses
import functools
import itertools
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
from ..data.dataset import Domain
from ..data.feed import Feed
from ..data.images import usual_augmentation
from ..data.inputs import in_batches
from ..data.preprocessing import Preprocessing
from ..data.stored import Store, StoredImages
from ..networks.backbones import IMAGENET
from .splits import unsplit

# Augmenting takes about 90 launches however many images there are, so a GPU makes several batches at once.
_GROUP_IMAGES = 128
_ENDLESS = range(2**40)

Minibatch = tuple[Tensor, Tensor]


@dataclasses.dataclass(frozen=True)
class _UsualTransform:
    """What one of DomainBed's two usual transforms does."""

    size: tuple[int, ...]
    augments: bool


@dataclasses.dataclass(frozen=True)
class _StoredFolder:
    domain: Domain
    transform: str  # as it was when it was recognised

    def still_describes(self, folder: Any) -> bool:
        """A subclass of a dataset may have changed the folder after its parent's constructor."""
        if repr(folder.transform) != self.transform or _usual_transform_of(folder) is None:
            return False
        return folder.samples == list(zip(self.domain.inputs.rows, self.domain.labels.tolist()))


def store_folders(folders: Sequence[Any]) -> None:
    """Put a dataset's ImageFolders into one store, if they all use transforms that we know, at one size."""
    usuals = [usual for usual in map(_usual_transform_of, folders) if usual is not None]
    if len(usuals) != len(folders) or len({usual.size for usual in usuals}) != 1:
        return
    paths_by_folder = [[os.fspath(path) for path, _ in folder.samples] for folder in folders]
    all_paths = [path for paths in paths_by_folder for path in paths]
    preprocessing = Preprocessing((3, *usuals[0].size), normalised=True)
    store = Store(all_paths, preprocessing, _as_domainbed_reads)
    store.hold_if_it_fits(choose_device(None))
    for folder, paths, usual in zip(folders, paths_by_folder, usuals):
        inputs = StoredImages(paths, store, usual.augments)
        labels = np.array([label for _, label in folder.samples])
        folder.daerm_stored = _StoredFolder(Domain("", inputs, labels), repr(folder.transform))


def stored_domain(split: Any) -> Domain | None:
    """The images and labels of a DomainBed dataset, or of a split of one, if they are in a store."""
    whole, rows = unsplit(split)
    found = getattr(whole, "daerm_stored", None)
    if isinstance(found, _StoredFolder):
        found = found.domain if found.still_describes(whole) else None
    return None if found is None else found.take(rows)


class Batches:
    """What one of DomainBed's loaders gives, with the same distribution.

    Parameters
    ----------
    domain
        The stored images and their labels.
    size
        The images in a batch.
    workers
        The most processes that may read ahead.
    weights
        How often to draw each image, relative to the others. None draws them evenly.
    endless
        Whether to draw with replacement for ever. Otherwise each iteration is one shuffled pass.
    """

    def __init__(self, domain: Domain, size: int, workers: int, weights: Any, endless: bool) -> None:
        device = choose_device(None)
        self._feed = Feed([domain.inputs], device, workers, labels=[domain.labels.astype(np.int64)])
        self._count = len(domain)
        self._size = size
        self._batches_per_group = max(_GROUP_IMAGES // size, 1) if device.type == "cuda" else 1
        self._seed = int(torch.randint(2**31, ()))
        self._passes = 0
        self._chances = None
        if weights is not None:
            weights = np.asarray(weights, dtype=float)
            self._chances = weights / weights.sum()
        self._endless = None
        if endless:
            self._endless = itertools.chain.from_iterable(
                map(self._split, self._feed.stream(self._draw_group, _ENDLESS))
            )

    def __iter__(self) -> Iterator[Minibatch]:
        if self._endless is not None:
            return self._endless
        return itertools.chain.from_iterable(map(self._split, self._one_pass()))

    def _draw_group(self, group: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Each batch has a generator of its own, so that it does not depend on the size of a group."""
        indices = []
        seeds = []
        for batch in range(group * self._batches_per_group, (group + 1) * self._batches_per_group):
            rng = np.random.default_rng([self._seed, batch])
            indices.append(rng.choice(self._count, self._size, p=self._chances))
            seeds.append(rng.integers(2**31, size=self._size))
        return 0, np.concatenate(indices), np.concatenate(seeds)

    def _one_pass(self) -> Iterator[dict[str, Tensor]]:
        self._passes += 1
        rng = np.random.default_rng([self._seed, self._passes, 1])
        group_size = self._size * self._batches_per_group
        indices = in_batches(rng.permutation(self._count), group_size)
        seeds = in_batches(rng.integers(2**31, size=self._count), group_size)
        return self._feed.stream(functools.partial(_group_of_pass, indices, seeds), range(len(indices)))

    def _split(self, group: dict[str, Tensor]) -> list[Minibatch]:
        parts = [slice(start, start + self._size) for start in range(0, len(group["x"]), self._size)]
        return [(group["x"][part], group["labels"][part]) for part in parts]


def _group_of_pass(
    indices: list[np.ndarray],
    seeds: list[np.ndarray],
    group: int,
) -> tuple[int, np.ndarray, np.ndarray]:
    return 0, indices[group], seeds[group]


def _usual_transform_of(folder: Any) -> _UsualTransform | None:
    """None unless the folder does just what DomainBed's own do."""
    if type(folder) is not ImageFolder or folder.loader is not default_loader or folder.target_transform is not None:
        return None
    if type(folder.transform) is not transforms.Compose or not folder.transform.transforms:
        return None
    steps = folder.transform.transforms
    size = getattr(steps[0], "size", None)
    if not isinstance(size, (tuple, list)) or len(size) != 2:
        return None

    mean, std = IMAGENET
    ending = [transforms.ToTensor(), transforms.Normalize(list(mean), list(std))]
    if _described(steps) == _described([transforms.Resize(size), *ending]):
        return _UsualTransform(tuple(size), augments=False)
    if _described(steps) == _described([*usual_augmentation(tuple(size)).transforms, *ending]):
        return _UsualTransform(tuple(size), augments=True)
    return None


def _described(steps: Sequence[object]) -> list[tuple[type, str]]:
    """Transforms do not compare equal, but their text gives their arguments."""
    return [(type(step), repr(step)) for step in steps]


def _as_domainbed_reads(path: str) -> Image.Image:
    try:
        return default_loader(path)
    except Exception as error:  # decoders raise many types
        raise DaermError(f"{path} is not a readable image ({error}). Repair or remove it.") from error
