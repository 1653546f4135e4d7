"""One of DomainBed's datasets without its augmentation, which it applies to every input of a training domain."""

import copy
from typing import Any

from torch.utils.data import Dataset
from torchvision import transforms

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
