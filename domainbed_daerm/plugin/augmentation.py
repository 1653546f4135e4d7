"""One of DomainBed's datasets without its augmentation, which it applies to every input of a training domain."""

import copy
from typing import Any

from torch.utils.data import Dataset
from torchvision import transforms

_AUGMENTATIONS = {"RandomHorizontalFlip", "RandomVerticalFlip", "RandomGrayscale", "ColorJitter", "RandomErasing"}
_AUGMENTATIONS |= {"RandAugment", "AutoAugment", "TrivialAugmentWide", "AugMix"}


def unaugmented(dataset: Any) -> Any:
    """A copy that shares the data. Other random transforms stay, since they may be what makes the domain."""
    if not isinstance(dataset, Dataset):
        return dataset
    changed = {name: unaugmented(vars(dataset).get(name)) for name in ("underlying_dataset", "dataset")}
    if isinstance(parts := vars(dataset).get("datasets"), list):
        changed["datasets"] = [unaugmented(part) for part in parts]
    changed["transform"] = _plain(vars(dataset).get("transform"))
    plain = copy.copy(dataset)
    vars(plain).update({name: value for name, value in changed.items() if name in vars(dataset)})
    return plain


def _plain(transform: Any) -> Any:
    kind = type(transform).__name__ if type(transform).__module__.startswith("torchvision.") else None
    if kind == "Compose":
        return transforms.Compose([_plain(step) for step in transform.transforms])
    if kind == "RandomResizedCrop":  # the whole image at that size, as DomainBed gives it to a test domain
        return transforms.Resize(transform.size, transform.interpolation)
    if kind == "RandomCrop":
        return transforms.CenterCrop(transform.size)
    return transforms.Compose([]) if kind in _AUGMENTATIONS and getattr(transform, "p", 0) < 1 else transform
