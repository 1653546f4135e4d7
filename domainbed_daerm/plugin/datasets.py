"""RotatedDigits and added datasets, as DomainBed datasets."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.devices import choose_device
from ..core.errors import DaermError, warn
from ..data import digits
from ..data.columns import as_json
from ..data.dataset import Dataset, Domain
from ..data.images import ImageFiles
from ..data.preprocessing import Preprocessing
from ..data.sources import open_dataset
from ..data.standardizing import described_transform, standardized
from ..data.stored import stored
from ..settings.declared import Settings
from ..storage import catalog
from ..storage.models import TRANSFORM_KEY
from .loaders import store_folders
from .networks import announce_network, job_settings, record_normalisation, without_theirs

_SMALL_INPUT = 4096  # inputs with at most this many values are kept as ready-made tensors
Constructor = Callable[..., None]


def extend(module: ModuleType) -> None:
    """Add our datasets to `domainbed.datasets`, and make its own follow `fast` and `backbone`."""
    # A constructor is unwrapped first, in case an earlier call has wrapped it.
    members = vars(module)
    if "MultipleEnvironmentImageFolder" in members:
        folders = members["MultipleEnvironmentImageFolder"]
        folders.__init__ = _storing(inspect.unwrap(folders.__init__))
    for name in ("RotatedMNIST", "ColoredMNIST"):
        if name in members:
            members[name].__init__ = _normalising(inspect.unwrap(members[name].__init__))

    for entry in [_rotated_digits(), *catalog.entries().values()]:
        is_taken = entry.name in members and getattr(members[entry.name], "__init__", None) is not _open
        if is_taken:
            warn(f"DomainBed uses its own {entry.name}. Add yours under another name.")
            continue
        members[entry.name] = _dataset_class(entry, module)
        module.DATASETS.append(entry.name)


def _rotated_digits() -> catalog.Entry:
    return catalog.Entry(
        name=digits.NAME,
        source=digits.NAME,
        domains=[str(angle) for angle in digits.ANGLES],
        small=True,
        steps=digits.STEPS,
        checkpoint_freq=digits.CHECKPOINT_FREQ,
        skipped=[],
    )


def _dataset_class(entry: catalog.Entry, module: ModuleType) -> type:
    """A subclass of DomainBed's MultipleDomainDataset. It reads no data until it is constructed."""
    members = {
        "ENVIRONMENTS": entry.domains,
        "N_STEPS": entry.steps,
        "CHECKPOINT_FREQ": entry.checkpoint_freq,
        "__init__": _open,
        "__module__": module.__name__,
    }
    return type(entry.name, (module.MultipleDomainDataset,), members)


def _open(self: Any, root: str | None, test_envs: Sequence[int], hparams: Mapping[str, Any]) -> None:
    """The constructor of our dataset classes. The class's name says where the data is, so `root` is not used."""
    name = type(self).__name__
    settings = job_settings(hparams)
    dataset = open_dataset(name, settings)  # its images were checked when it was added
    for env in test_envs:
        if not 0 <= env < len(dataset.domains):
            raise DaermError(f"{name} has no environment {env}. --test_envs takes 0 to {len(dataset.domains) - 1}.")

    dataset = _for_network(dataset, test_envs, settings, hparams)
    self.input_shape = dataset.input_shape
    self.num_classes = len(dataset.classes)
    self.datasets = [DomainView(domain, dataset, env in test_envs) for env, domain in enumerate(dataset.domains)]
    record_normalisation(self.input_shape, hparams, our_data=True)
    announce_network(self.input_shape, hparams)

    if settings.fast:
        stored_domains = stored(dataset, choose_device(None)).domains
        for view, domain in zip(self.datasets, stored_domains):
            view.daerm_stored = domain
            if isinstance(domain.inputs, ImageFiles) and not view.augment:
                domain.inputs.augment = False
    if not isinstance(dataset.domains[0].inputs, ImageFiles):
        self.N_WORKERS = 0  # two dozen idle processes would take longer to start than the job takes to run


def _for_network(dataset: Dataset, test_envs: Sequence[int], settings: Settings, hparams: Any) -> Dataset:
    """Standardise vectors for whichever algorithm the job has, and note how in `hparams`, and so in its model.pkl.

    DomainBed draws its splits later, so the training domains count with all their rows.
    """
    training = [domain for env, domain in enumerate(dataset.domains) if env not in test_envs]
    if not training:
        raise DaermError("No domain is left to train on. Hold out fewer.")
    dataset = standardized(dataset, training, settings)
    if dataset.transform:
        hparams[TRANSFORM_KEY] = as_json(dataset.transform)
        print(described_transform(dataset.transform))
    return dataset


class DomainView(torch.utils.data.Dataset):
    """A domain as (x, y) items. As in DomainBed's own datasets, only training domains are augmented."""

    def __init__(self, domain: Domain, dataset: Dataset, is_test: bool) -> None:
        self.domain = domain
        self.dataset = dataset
        self.classes = dataset.classes
        self.preprocessing = dataset.preprocessing
        self.labels = domain.labels.tolist()
        self.daerm_subjects = domain.subjects  # the bridge keeps each on one side of DomainBed's split
        self.augment = not is_test
        # DomainBed fetches items one at a time. Reading each anew would be most of a small network's step.
        self.rows = None
        if not isinstance(domain.inputs, ImageFiles) and np.prod(dataset.input_shape) <= _SMALL_INPUT:
            self.daerm_inputs = domain.inputs.read(np.arange(len(domain))).contiguous()
            self.rows = self.daerm_inputs.unbind()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        if self.rows is not None:
            return self.rows[index], self.labels[index]
        augmentation_seeds = torch.randint(2**31, (1,)).numpy() if self.augment else None
        batch = self.domain.inputs.read(np.array([index]), augmentation_seeds)
        return batch[0], self.labels[index]


def _normalising(original: Constructor) -> Constructor:
    """Wrap an MNIST dataset's constructor. It gives values from 0 to 1, which a pretrained backbone does not expect."""

    @functools.wraps(original)
    def initialise(self: Any, root: str, test_envs: Any, hparams: Any, *args: Any, **kwargs: Any) -> None:
        original(self, root, test_envs, hparams, *args, **kwargs)
        has_backbone = hparams and hparams.get("backbone")
        if not has_backbone or not all(hasattr(domain, "tensors") for domain in self.datasets):
            return
        preprocessing = Preprocessing.of(self.input_shape, job_settings(without_theirs(hparams)))
        for domain in self.datasets:
            images, *others = domain.tensors
            domain.tensors = (preprocessing.finish(images), *others)

    return initialise


def _storing(original: Constructor) -> Constructor:
    """Wrap the constructor of DomainBed's image folders, so that with `fast` their images are decoded once."""

    @functools.wraps(original)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        arguments = inspect.signature(original).bind(self, *args, **kwargs).arguments
        hparams = arguments.get("hparams") or {}
        if hparams.get("fast") and job_settings(without_theirs(hparams)).fast:
            store_folders(self.datasets)

    return initialise
