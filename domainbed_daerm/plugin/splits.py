"""DomainBed's splits: what the bridge has learnt of them, the datasets under them, and reading those quickly."""

import copy
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms

# What the bridge has learnt of DomainBed's data, and what an algorithm must offer to be told of it.


@dataclass(eq=False)
class Environment:
    """One domain, as `misc.split_dataset` first divided it. The three parts are torch datasets."""

    whole: Any
    out_split: Any
    in_split: Any
    workers: int = 0  # as many as DomainBed's loaders have
    trained_on: bool = False


class AdaptsToEnvironments(ABC):
    """An algorithm whose `predict` must know which domain its inputs come from."""

    @abstractmethod
    def adapted_to(self, environment: Environment | None) -> AbstractContextManager[None]:
        """Within this block, `predict` gets inputs of `environment`, or of an unknown one if that is None."""


def unsplit(split: Any) -> tuple[Any, np.ndarray]:
    """The dataset under any number of DomainBed's splits, and the row there of each item of `split`."""
    rows = np.arange(len(split))
    while hasattr(split, "underlying_dataset") and hasattr(split, "keys"):
        rows = np.array(split.keys, dtype=np.int64)[rows]
        split = split.underlying_dataset
    return split, rows


# One of DomainBed's datasets without its augmentation, which it applies to every input of a training domain.

_AUGMENTATIONS = {
    "AugMix",
    "AutoAugment",
    "ColorJitter",
    "RandAugment",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomVerticalFlip",
    "TrivialAugmentWide",
}


def unaugmented(dataset: Any) -> Any:
    """A copy of `dataset` that shares its data, and does not augment it.

    Only torchvision's usual augmentations are removed. Other random transforms stay, since they may be what
    makes the domain.
    """
    # Any object with items will do for DomainBed. Its WILDS domains have a transform, and are no torch Dataset.
    if not isinstance(dataset, Dataset) and not has_transform(dataset):
        return dataset
    plain = copy.copy(dataset)
    attributes = vars(plain)
    for name in ("underlying_dataset", "dataset"):  # DomainBed's splits, and torch's Subset
        if name in attributes:
            attributes[name] = unaugmented(attributes[name])
    if isinstance(attributes.get("datasets"), list):  # torch's ConcatDataset
        attributes["datasets"] = [unaugmented(part) for part in attributes["datasets"]]
    if "transform" in attributes:
        attributes["transform"] = _without_augmentation(attributes["transform"])
    return plain


def has_transform(dataset: Any) -> bool:
    """Whether the object holds a `transform`, as torchvision's datasets do."""
    return "transform" in getattr(dataset, "__dict__", {})


def _without_augmentation(transform: Any) -> Any:
    if not type(transform).__module__.startswith("torchvision."):
        return transform
    name = type(transform).__name__  # the same in both of torchvision's sets of transforms
    if name == "Compose":
        return transforms.Compose([_without_augmentation(step) for step in transform.transforms])
    if name == "RandomResizedCrop":  # a test domain gets the whole image at that size
        return transforms.Resize(transform.size, transform.interpolation)
    if name == "RandomCrop":
        return transforms.CenterCrop(transform.size)
    is_always_applied = getattr(transform, "p", 0) >= 1  # then it is part of the domain
    if name in _AUGMENTATIONS and not is_always_applied:
        return transforms.Compose([])
    return transform


# Gathers a batch of small inputs in one indexing operation, where DomainBed's loaders would fetch each in turn.
#
# DomainBed's own loader still draws the batches, but it is given the rows' numbers as its dataset. So it uses the same
# random numbers and picks the same rows as it does without this.


class Gatherer:
    """The inputs and labels of a split whose domain is held in memory.

    Parameters
    ----------
    inputs, labels
        Those of the whole domain.
    keys
        For each row of the split, its row in the domain.
    """

    def __init__(self, inputs: Tensor, labels: Tensor, keys: Tensor) -> None:
        self._inputs = inputs
        self._labels = labels
        self._keys = keys

    def __call__(self, row_numbers: Tensor) -> list[Tensor]:
        """The batch that a DataLoader makes of these rows of the split."""
        keys = self._keys[row_numbers]
        return [self._inputs[keys], self._labels[keys]]


def gatherer_for(split: Any) -> Gatherer | None:
    """None unless `split` is one of DomainBed's splits, and gives just the ready-made items of one of our domains."""
    view, keys = unsplit(split)
    inputs = getattr(view, "daerm_inputs", None)
    if inputs is None:
        return None
    # A fork's split, or a user's wrapper, may change the items on their way.
    for row, key in enumerate(keys.tolist()):
        item = split[row]
        if len(item) != 2 or item[0] is not view.rows[key] or item[1] != view.labels[key]:
            return None
    return Gatherer(inputs, torch.tensor(view.labels), torch.from_numpy(keys))
