"""RotatedDigits and added datasets, as DomainBed datasets."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.devices import choose_device
from ..core.errors import DaermError, warn
from ..data.builders import digits
from ..data.domains import Dataset, Domain
from ..data.feeding.stored import stored
from ..data.files import ImageFiles
from ..data.preprocessing import Preprocessing
from ..data.sources import open_dataset
from ..storage import catalog
from .loaders import store_folders
from .networks import job_settings, record_normalisation, without_theirs


class DomainView(torch.utils.data.Dataset):
    """A domain as (x, y) items. As in DomainBed's own datasets, only training domains are augmented."""

    def __init__(self, domain: Domain, dataset: Dataset, is_test: bool) -> None:
        self.domain, self.classes, self.preprocessing = domain, dataset.classes, dataset.preprocessing
        self.labels = domain.labels.tolist()
        self.augment = not is_test
        # Ready-made rows: DomainBed fetches items one at a time, which is most of a small network's step.
        in_memory = not isinstance(domain.inputs, ImageFiles) and np.prod(dataset.input_shape) <= 4096
        self.rows = domain.inputs.read(np.arange(len(domain))).unbind() if in_memory else None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        if self.rows is not None:
            return self.rows[index], self.labels[index]
        seeds = torch.randint(2**31, (1,)).numpy() if self.augment else None
        return self.domain.inputs.read(np.array([index]), seeds)[0], self.labels[index]


def _open(self: Any, root: str | None, test_envs: Sequence[int], hparams: Mapping[str, Any]) -> None:
    name = type(self).__name__
    # Its images were checked when it was added.
    dataset = open_dataset(name, settings := job_settings(hparams))
    if strays := [env for env in test_envs if not 0 <= env < len(dataset.domains)]:
        raise DaermError(f"{name} has no environment {strays[0]}. --test_envs takes 0 to {len(dataset.domains) - 1}.")
    self.input_shape, self.num_classes = dataset.input_shape, len(dataset.classes)
    record_normalisation(self.input_shape, hparams, our_data=True)
    self.datasets = [DomainView(domain, dataset, env in test_envs) for env, domain in enumerate(dataset.domains)]
    if settings.fast:
        for view, domain in zip(self.datasets, stored(dataset, choose_device(None)).domains):
            view.daerm_stored = domain
            if isinstance(domain.inputs, ImageFiles):
                domain.inputs.augment &= view.augment
    if not isinstance(dataset.domains[0].inputs, ImageFiles):
        self.N_WORKERS = 0  # two dozen idle processes would take longer to start than the job takes to run


def _normalising(original: Any) -> Any:
    """DomainBed's MNIST datasets hold values from 0 to 1, which a pretrained backbone does not expect."""

    @functools.wraps(original)
    def initialise(self: Any, root: str, test_envs: Any, hparams: Any, *args: Any, **kwargs: Any) -> None:
        original(self, root, test_envs, hparams, *args, **kwargs)
        if hparams and hparams.get("backbone") and all(hasattr(domain, "tensors") for domain in self.datasets):
            finish = Preprocessing.of(self.input_shape, job_settings(without_theirs(hparams))).finish
            for domain in self.datasets:
                domain.tensors = finish(domain.tensors[0]), *domain.tensors[1:]

    return initialise


def _storing(original: Any) -> Any:
    @functools.wraps(original)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        hparams = inspect.signature(original).bind(self, *args, **kwargs).arguments.get("hparams") or {}
        if hparams.get("fast") and job_settings(without_theirs(hparams)).fast:
            store_folders(self.datasets)

    return initialise


def extend(module: ModuleType) -> None:
    if folders := vars(module).get("MultipleEnvironmentImageFolder"):
        folders.__init__ = _storing(inspect.unwrap(folders.__init__))
    for name in {"RotatedMNIST", "ColoredMNIST"} & vars(module).keys():
        vars(module)[name].__init__ = _normalising(inspect.unwrap(vars(module)[name].__init__))
    angles = [str(angle) for angle in digits.ANGLES]
    built_in = catalog.Entry(digits.NAME, digits.NAME, angles, True, digits.STEPS, digits.CHECKPOINT_FREQ, [])
    for entry in [built_in, *catalog.entries().values()]:
        if entry.name in vars(module) and getattr(vars(module)[entry.name], "__init__", None) is not _open:
            warn(f"DomainBed uses its own {entry.name}. Add yours under another name.")
            continue
        members = {"ENVIRONMENTS": entry.domains, "N_STEPS": entry.steps, "CHECKPOINT_FREQ": entry.checkpoint_freq}
        members |= {"__init__": _open, "__module__": module.__name__}
        vars(module)[entry.name] = type(entry.name, (module.MultipleDomainDataset,), members)
        module.DATASETS.append(entry.name)
