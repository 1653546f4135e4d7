"""From a job to its data, splits and settings. Bad input is caught here, before anything is written."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.devices import choose_device
from ..core.errors import LESS_MEMORY, DaermError, warn
from ..core.processes import usable_cores, usable_memory
from ..core.ranks import Ranks
from ..core.seeding import seed_of
from ..data.checks.summary import summary
from ..data.checks.task import act_on, held_out_findings
from ..data.domains import Dataset
from ..data.feeding.stored import stored
from ..data.files import ImageFiles
from ..data.sources import Checking, is_named, open_checked
from ..data.splits import Splits, find_domains
from ..method.algorithms.erm import ERM
from ..method.algorithms.registry import all_settings, find_algorithm
from ..networks.choice import DEFAULT_BACKBONE
from ..settings.declared import Settings, data_settings
from ..settings.earlier import BEFORE_DECLARED, completed, first_defaults
from ..settings.job import Job
from ..settings.reading import Reading
from ..settings.validation import validated
from ..storage.fingerprints import bytes_digest


@dataclass(frozen=True)
class Prepared:
    job: Job
    dataset: Dataset
    splits: Splits
    kind: type[ERM]
    hparams: dict[str, Any]
    steps: int
    checkpoint_freq: int
    steps_per_epoch: float
    workers: int

    @property
    def is_unchecked(self) -> bool:
        """Whether the images are too many to have been read, so that their content is unknown."""
        return getattr(self.dataset.domains[0].inputs, "by_name", False)

    def args(self) -> dict[str, Any]:
        """A record's `args`. As in DomainBed, `test_envs` lists every domain that is not trained on."""
        job, splits = self.job, self.splits
        same = ["algorithm", "steps", "epochs", "checkpoint_freq", "holdout_fraction", "output_dir"]
        same += ["seed", "trial_seed", "hparams_seed"]
        path = Path(job.data).resolve()
        stem = re.sub(r"\.(npz|csv|tsv|txt)$", "", (path.parent if "*" in path.name else path).name, flags=re.I)
        return {
            **{name: getattr(job, name) for name in same},
            "dataset": job.data if is_named(job.data) else stem,
            "data_dir": job.data,
            "task": "domain_generalization",
            "hparams": json.dumps(job.hparams, sort_keys=True) if job.hparams else None,
            "test_envs": sorted(splits.validation + splits.test),
            "val_envs": splits.validation,
            "env_names": self.dataset.names,
            **job.options(),
        }

    def identity(self) -> dict[str, Any]:
        """All in which a resumed run must equal the unfinished one."""
        inputs = [domain.inputs for domain in self.dataset.domains]
        paths = [path for files in inputs if isinstance(files, ImageFiles) for path in files.rows]
        return {**self.job.identity(), "the data": self._fingerprint(), "the images": bytes_digest(paths)}

    def _fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.dataset.names, self.dataset.classes]).encode())
        for split in self.splits.ins + self.splits.outs:
            content = split.inputs.digest(True) if isinstance(split.inputs, ImageFiles) else split.inputs.digest()
            digest.update(content.encode() + split.labels.tobytes())
        return digest.hexdigest()


def prepare(job: Job, ranks: Ranks, began_with: Mapping[str, Any] | None, quiet: bool = False) -> Prepared:
    kind = find_algorithm(job.algorithm)
    kind.refuse_own("update", "predict")
    if stray := job.hparams.keys() & {"resnet18", "resnet50_augmix", "vit", "dinov2"}:
        raise DaermError(f"The setting {min(stray)!r} is DomainBed's. Here, name a timm model in `backbone`.")
    given = {**completed(validated(job.hparams, all_settings() | kind.declared(), "setting")), **(began_with or {})}
    if began_with and "backbone_config" not in began_with:  # an earlier release began it, with timm's statistics
        given["backbone_config"] = {}
    is_first = began_with == {}  # a checkpoint of the first release, from before its first record
    given |= BEFORE_DECLARED if is_first else {}
    wanted, reading = data_settings(kind.stated_defaults(True) | given), Reading.among(vars(job))
    whole = job.check_all_images or job.skip_unreadable
    checking = Checking(job.skip_unreadable, whole, ranks, None if quiet else summary, wanted.fast and not whole)
    dataset = open_checked(job.data, wanted, reading, checking, job.holdout_fraction)
    if wanted.image_size and dataset.input_shape[-1] != wanted.image_size:
        warn("image_size resizes image files alone, so these arrays keep their size.")
    validation, test = _held_out(job, dataset.names)
    splits = Splits.of(dataset, validation, test, job.holdout_fraction, job.trial_seed)
    act_on(list(held_out_findings(dataset, splits)), dataset.reading)
    pretrained = kind.is_pretrained_on(dataset.input_shape, given)
    drawn = kind.drawn_hparams(pretrained, seed_of(job.hparams_seed, job.trial_seed)) if job.hparams_seed else {}
    earlier = first_defaults(pretrained) if is_first and kind.name != "DAERMPlus" else {}  # whose own have not moved
    hparams = kind.default_hparams(pretrained) | earlier | drawn | given
    hparams["backbone"] = hparams["backbone"] or (DEFAULT_BACKBONE if pretrained else None)
    settings = Settings.read(hparams)
    rows_per_step = settings.batch_size * min(settings.domains_per_step or len(splits.train), len(splits.train))
    if rows_per_step < ranks.size:
        raise DaermError(f"A step has {rows_per_step} inputs for {ranks.size} processes. Raise batch_size.")
    if (size := 4 * rows_per_step * math.prod(dataset.input_shape) / ranks.size) > usable_memory() / 2:
        raise DaermError(f"A step's {rows_per_step} inputs alone take {size / 1e9:.0f} GB of memory. {LESS_MEMORY}")
    if job.epochs is None:  # DomainBed counts epochs of the smallest domain
        steps, per_epoch = job.steps or dataset.steps, min(map(len, splits.ins)) / settings.batch_size
        frequency = dataset.checkpoint_freq
    else:
        per_epoch = sum(len(splits.ins[env]) for env in splits.train) / rows_per_step
        steps, frequency = math.ceil(job.epochs * per_epoch), math.ceil(per_epoch)
    if settings.fast:  # last, since it may take long
        dataset = stored(dataset, choose_device(job.device))
        splits = Splits.of(dataset, validation, test, job.holdout_fraction, job.trial_seed)
    workers = default_workers(dataset) if job.workers is None else job.workers
    return Prepared(job, dataset, splits, kind, hparams, steps, job.checkpoint_freq or frequency, per_epoch, workers)


def default_workers(dataset: Dataset) -> int:
    if not isinstance(dataset.domains[0].inputs, ImageFiles):
        return 0
    return min(max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1, 0), 8)


def _held_out(job: Job, names: list[str]) -> tuple[list[int], list[int]]:
    train, validation, test = (find_domains(wanted, names) for wanted in (job.train_envs, job.val_envs, job.test_envs))
    if both := set(train) & set(validation + test):
        raise DaermError(f"Domain {names[min(both)]!r} is both trained on and held out. Choose one.")
    rest = [env for env in range(len(names)) if env not in train + validation + test] if train else []
    if rest and test:
        raise DaermError(f"Domain {names[rest[0]]!r} has no role. Add it to --train_envs, --val_envs or --test_envs.")
    return validation, test or rest
