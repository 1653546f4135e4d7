"""From a job to its data, splits and settings. Bad input is caught here, before anything is written."""

import dataclasses
import hashlib
import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.domains import Dataset
from ..data.listing import unreadable
from ..data.preprocessing import ImageFiles
from ..data.sources import is_named, open_dataset
from ..data.splits import Splits, find_domains
from ..method.errors import DaermError
from ..method.protocol import random_draw
from ..method.settings import Settings, is_small
from ..processes import usable_cores
from .distributed import Team
from .job import Job

DEFAULT_BACKBONE = "resnet18.a1_in1k"


@dataclass(frozen=True)
class Prepared:
    job: Job
    dataset: Dataset
    splits: Splits
    settings: Settings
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
        stem = re.sub(r"\.(npz|csv|tsv|txt)$", "", Path(job.data).resolve().name, flags=re.I)
        return {
            **{name: getattr(job, name) for name in same},
            "dataset": job.data if is_named(job.data) else stem,
            "data_dir": job.data,
            "task": "domain_generalization",
            "hparams": json.dumps(job.hparams, sort_keys=True) if job.hparams else None,
            "test_envs": sorted(splits.validation + splits.test),
            "val_envs": splits.validation,
            "env_names": self.dataset.names,
        }

    def fingerprint(self) -> str:
        """Tells a resumed run whether the data is still the same."""
        digest = hashlib.sha256(json.dumps([self.dataset.names, self.dataset.classes]).encode())
        for split in self.splits.ins + self.splits.outs:
            inputs = split.inputs
            named = dataclasses.replace(inputs, by_name=True) if isinstance(inputs, ImageFiles) else inputs
            digest.update(named.digest().encode() + split.labels.tobytes())
        return digest.hexdigest()


def prepare(job: Job, team: Team) -> Prepared:
    dataset = open_dataset(
        job.data,
        Settings.read(job.hparams),
        check=lambda paths: team.on_first(lambda: unreadable(paths, job.skip_unreadable)),
        check_all=job.check_all_images or job.skip_unreadable,
    )
    if len(dataset.classes) < 2:
        raise DaermError(f"{job.data} has only the class {dataset.classes[0]!r}. Check its labels, or its layout.")
    validation, test = _held_out(job, dataset.names)
    splits = Splits.of(dataset, validation, test, job.holdout_fraction, job.trial_seed)
    backbone = job.hparams.get("backbone") or (None if is_small(dataset.input_shape) else DEFAULT_BACKBONE)
    drawn = random_draw(job.hparams_seed, job.trial_seed, small=backbone is None)
    settings = Settings.read({**drawn, **job.hparams, "backbone": backbone}, job.algorithm, small=backbone is None)

    rows_per_step = settings.batch_size * min(settings.domains_per_step or len(splits.train), len(splits.train))
    if rows_per_step < team.size:
        raise DaermError(
            f"A step has {rows_per_step} inputs for {team.size} processes. Raise batch_size, or use fewer."
        )
    if job.epochs is None:  # DomainBed counts epochs of the smallest domain
        steps, per_epoch = job.steps or dataset.steps, min(map(len, splits.ins)) / settings.batch_size
        frequency = dataset.checkpoint_freq
    else:
        per_epoch = sum(len(splits.ins[env]) for env in splits.train) / rows_per_step
        steps, frequency = math.ceil(job.epochs * per_epoch), math.ceil(per_epoch)
    workers = default_workers(dataset) if job.workers is None else job.workers
    return Prepared(job, dataset, splits, settings, steps, job.checkpoint_freq or frequency, per_epoch, workers)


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
