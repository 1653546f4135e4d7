"""From a job to its data, splits and settings. Bad input is caught here, before anything is written."""

import functools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..adapters.base import steps_named
from ..algorithm.base import Algorithm
from ..core.devices import choose_device
from ..core.errors import LESS_MEMORY, DaermError, option, warn
from ..core.processes import forks_workers, usable_cores, usable_memory
from ..core.ranks import current_ranks
from ..core.seeding import seed_of
from ..data.checks import act_on, held_out_findings
from ..data.columns import as_read
from ..data.dataset import Dataset
from ..data.identity import Identity, data_digest, weights_digest
from ..data.images import ImageFiles
from ..data.readers.formats import is_named_as_table
from ..data.sources import Checking, is_named, open_checked, open_dataset
from ..data.splits import Splits, find_domains
from ..data.standardizing import standardized
from ..data.stored import stored
from ..data.summary import summary
from ..networks.choice import DEFAULT_BACKBONE
from ..settings.declared import Settings, data_settings
from ..settings.job import ACCURACY, AUROC, Training
from ..settings.reading import Reading
from ..settings.validation import validated
from ..storage.upgrades import earlier_fingerprints, upgraded_hparams
from ..variants.registry import all_settings, find_algorithm

_DOMAINBEDS_BACKBONE_SETTINGS = {"resnet18", "resnet50_augmix", "vit", "dinov2"}
_OPTIONS_IN_RECORDS = (
    "algorithm",
    "steps",
    "epochs",
    "checkpoint_freq",
    "holdout_fraction",
    "output_dir",
    "seed",
    "trial_seed",
    "hparams_seed",
)
_SHAPING_SETTINGS = ("backbone", "image_size", "digits_as_images")
_MOST_WORKERS = 8
_FEW_ROWS = 20_000
_STEPS_ON_FEW_ROWS = 401
_MANY_DOMAINS = 64
_ADVISED_DOMAINS_PER_STEP = 16


@dataclass(frozen=True)
class Prepared:
    """A job with everything that it leaves open decided."""

    job: Training
    dataset: Dataset
    splits: Splits
    kind: type[Algorithm]
    hparams: dict[str, Any]
    steps: int
    checkpoint_freq: int
    steps_per_epoch: float
    workers: int

    @property
    def is_unchecked(self) -> bool:
        """Whether the images are too many to have been read, so that their content is unknown."""
        inputs = self.dataset.domains[0].inputs
        return isinstance(inputs, ImageFiles) and inputs.by_name

    def args(self) -> dict[str, Any]:
        """A record's `args`. As in DomainBed, `test_envs` lists every domain that is not trained on."""
        job = self.job
        return {
            **{name: value for name, value in vars(job).items() if name in _OPTIONS_IN_RECORDS},
            "dataset": _dataset_name(job.data),
            "data_dir": job.data,
            "task": "domain_generalization",
            "hparams": json.dumps(job.hparams, sort_keys=True) if job.hparams else None,
            "test_envs": sorted(self.splits.validation + self.splits.test),
            "val_envs": self.splits.validation,
            "env_names": self.dataset.names,
            **({} if job.metric == ACCURACY.name else {"metric": job.metric}),
            **job.options(),
            **({"standardized": True} if self.dataset.is_standardized else {}),
        }

    @functools.cached_property
    def identity(self) -> Identity:
        """The digests of the data and of the backbone's weights."""
        return Identity(data_digest(self.dataset, self.job.data), weights_digest(data_settings(self.hparams)))

    def description(self) -> dict[str, Any]:
        """All in which a resumed run must equal the unfinished one."""
        return {**self.job.identity(), "data_digest": self.identity.data, "weights_digest": self.identity.weights}

    def earlier_fingerprints(self) -> dict[str, str]:
        """What an earlier release would have stored of this data."""
        splits = []
        for split in self.splits.ins + self.splits.outs:
            inputs = as_read(split.inputs)
            digest = inputs.digest(by_name=True) if isinstance(inputs, ImageFiles) else inputs.digest()
            splits.append((digest, split.labels))
        paths = [path for domain in self.dataset.domains if self.dataset.has_files for path in domain.inputs.rows]
        return earlier_fingerprints(self.dataset.names, self.dataset.classes, splits, paths)

    def hparams_of(self, algorithm: str) -> dict[str, Any]:
        """The settings that this job would have with another algorithm."""
        job = replace(self.job, algorithm=algorithm)
        kind = find_algorithm(algorithm)
        given = _given_hparams(job, None)
        shape = self.dataset.input_shape
        # A class's own defaults may give the images another size.
        own = data_settings(kind.stated_defaults(True) | given)
        opened_with = data_settings(self.kind.stated_defaults(True) | _given_hparams(self.job, None))
        if any(getattr(own, name) != getattr(opened_with, name) for name in _SHAPING_SETTINGS):
            checking = Checking(skip_unreadable=True) if job.skip_unreadable else None
            shape = open_dataset(job.data, own, Reading.among(vars(job)), checking, job.holdout_fraction).input_shape
        return _all_hparams(kind, job, given, shape)


def open_for_job(job: Training, began_with: Mapping[str, Any] | None = None, quiet: bool = False) -> Dataset:
    """The job's data, checked.

    Parameters
    ----------
    job : Training
    began_with : mapping or None
        The settings of the unfinished run that the job continues, if it does.
    quiet : bool
        Whether to leave out the summary of the data.
    """
    settings = settings_for_data(job, began_with)
    checks_all = job.check_all_images or job.skip_unreadable
    checking = Checking(
        skip_unreadable=job.skip_unreadable,
        whole=checks_all,
        show=None if quiet else summary,
        is_stored_next=settings.fast and not checks_all,
    )
    dataset = open_checked(job.data, settings, Reading.among(vars(job)), checking, job.holdout_fraction)
    if settings.image_size and dataset.input_shape[-1] != settings.image_size:
        warn("image_size resizes image files alone, so these arrays keep their size.")
    return dataset


def settings_for_data(job: Training, began_with: Mapping[str, Any] | None = None) -> Settings:
    """The settings by which the job's data is read. The others may depend on that data."""
    given = _given_hparams(job, began_with)
    return data_settings(find_algorithm(job.algorithm).stated_defaults(True) | given)


def prepare_on(dataset: Dataset, job: Training, began_with: Mapping[str, Any] | None = None) -> Prepared:
    """Split the open dataset, and decide what the job leaves open. `began_with` is as for `open_for_job`."""
    kind = find_algorithm(job.algorithm)
    validation, test = _held_out(job, dataset.names)
    splits = Splits.of(dataset, validation, test, job.holdout_fraction, job.trial_seed)
    act_on(list(held_out_findings(dataset, splits)), dataset.reading)
    if job.metric == AUROC.name:
        _check_for_auroc(splits)

    hparams = _all_hparams(kind, job, _given_hparams(job, began_with), dataset.input_shape)
    settings = Settings.read(hparams)
    supports = [splits.outs[env] for env in validation + test]
    dataset = standardized(dataset, [splits.ins[env] for env in splits.train], settings, supports)
    if dataset.transform:
        splits = Splits.of(dataset, validation, test, job.holdout_fraction, job.trial_seed)
    domains_per_step = min(settings.domains_per_step or len(splits.train), len(splits.train))
    rows_per_step = settings.batch_size * domains_per_step
    _check_step_size(rows_per_step, dataset.input_shape)
    if domains_per_step > _MANY_DOMAINS and "domains_per_step" not in job.hparams and current_ranks().is_first:
        _warn_of_many_domains(domains_per_step)

    if job.epochs is None:
        # DomainBed counts epochs of the smallest domain.
        steps_per_epoch = min(len(split) for split in splits.ins) / settings.batch_size
        steps = job.steps or _usual_steps(dataset, splits, settings)
        checkpoint_freq = job.checkpoint_freq or dataset.checkpoint_freq
    else:
        steps_per_epoch = sum(len(splits.ins[env]) for env in splits.train) / rows_per_step
        steps = math.ceil(job.epochs * steps_per_epoch)
        checkpoint_freq = job.checkpoint_freq or math.ceil(steps_per_epoch)

    if settings.fast:  # this comes last, since it may take long
        dataset = stored(dataset, choose_device(job.device))
        splits = Splits.of(dataset, validation, test, job.holdout_fraction, job.trial_seed)
    workers = default_workers(dataset) if job.workers is None else job.workers
    return Prepared(job, dataset, splits, kind, hparams, steps, checkpoint_freq, steps_per_epoch, workers)


def _usual_steps(dataset: Dataset, splits: Splits, settings: Settings) -> int:
    """The table network learns quickly, and more steps on few rows only fit their noise."""
    if not settings.table_network:
        return dataset.steps
    rows = sum(len(splits.ins[env]) for env in splits.train)
    return min(_STEPS_ON_FEW_ROWS, dataset.steps) if rows <= _FEW_ROWS else dataset.steps


def default_workers(dataset: Dataset) -> int:
    """How many processes should decode images for each training process. Arrays need none."""
    if not isinstance(dataset.domains[0].inputs, ImageFiles) or not forks_workers():
        return 0
    cores_per_rank = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(cores_per_rank - 1, 0), _MOST_WORKERS)


def _given_hparams(job: Training, began_with: Mapping[str, Any] | None) -> dict[str, Any]:
    kind = find_algorithm(job.algorithm)
    kind.refuse_own("update", "predict")
    strays = job.hparams.keys() & _DOMAINBEDS_BACKBONE_SETTINGS
    if strays:
        raise DaermError(f"The setting {min(strays)!r} is DomainBed's. Here, name a timm model in `backbone`.")
    checked = validated(job.hparams, all_settings() | kind.declared(), "setting")
    steps_named(checked.get("calibrate", "none"))  # which refuses an unknown name
    return {**upgraded_hparams(checked), **(began_with or {})}


def _all_hparams(kind: type[Algorithm], job: Training, given: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """The defaults, then any random draw, then what was given."""
    pretrained = kind.is_pretrained_on(shape, given)
    # Without the table network, the defaults are those of DomainBed's sweep.
    has_table_network = len(shape) == 1 and (kind.stated_defaults(False, True) | given)["table_network"]
    hparams = kind.default_hparams(pretrained, with_vector_defaults=has_table_network)
    if kind.overrides("extra_losses"):  # such a loss may take a step's groups for the training domains, in order
        hparams["domains_per_step"] = kind.default_hparams(pretrained)["domains_per_step"]
    if job.hparams_seed:
        hparams.update(kind.drawn_hparams(pretrained, seed_of(job.hparams_seed, job.trial_seed)))
    hparams.update(given)
    if pretrained and not hparams["backbone"]:
        hparams["backbone"] = DEFAULT_BACKBONE
    return hparams


def _check_step_size(rows: int, shape: tuple[int, ...]) -> None:
    ranks = current_ranks()
    if rows < ranks.size:
        raise DaermError(f"A step has {rows} inputs for {ranks.size} processes. Raise batch_size.")
    bytes_per_process = 4 * rows * math.prod(shape) / ranks.size
    if bytes_per_process > usable_memory() / 2:
        raise DaermError(f"A step's {rows} inputs alone take {bytes_per_process / 1e9:.0f} GB of memory. {LESS_MEMORY}")


def _warn_of_many_domains(count: int) -> None:
    advised = _ADVISED_DOMAINS_PER_STEP
    warn(
        f"Each step takes a batch from all {count} training domains, which is {count / advised:.0f} times the rows of "
        f'a step with {advised}. To draw {advised} domains for each step, put {{"domains_per_step": {advised}}} in '
        "hparams. To keep all without this warning, set it to null (None in Python)."
    )


def _check_for_auroc(splits: Splits) -> None:
    validating = [splits.ins[env] for env in splits.validation] or [splits.outs[env] for env in splits.train]
    if all(len(np.unique(split.labels, axis=0)) < 2 for split in validating):
        raise DaermError(
            "No domain has two classes among its validation rows, so there is no AUROC to select a model by. "
            f"Raise {option('holdout_fraction')}, or use {option('metric', 'balanced')}."
        )


def _held_out(job: Training, names: list[str]) -> tuple[list[int], list[int]]:
    """The validation domains and the test domains. With --train_envs alone, the others are test domains."""
    train = find_domains(job.train_envs, names)
    validation = find_domains(job.val_envs, names)
    test = find_domains(job.test_envs, names)
    in_both = set(train) & set(validation + test)
    if in_both:
        raise DaermError(f"Domain {names[min(in_both)]!r} is both trained on and held out. Choose one.")
    rest = [env for env in range(len(names)) if env not in train + validation + test] if train else []
    if rest and test:
        raise DaermError(
            f"Domain {names[rest[0]]!r} has no role. Add it to {option('train_envs')}, "
            f"{option('val_envs')} or {option('test_envs')}."
        )
    return validation, test or rest


def _dataset_name(data: str) -> str:
    if not data or is_named(data):
        return data
    path = Path(data).resolve()
    if "*" in path.name:
        return path.parent.name
    return path.stem if path.is_file() or is_named_as_table(path) else path.name
