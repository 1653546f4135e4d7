"""Training in a run folder, alone or under torchrun: the loop, with checkpoints and the cache around it."""

import dataclasses
import importlib
import os
import time
from pathlib import Path
from typing import Any

from torch import Tensor

from ..algorithm.base import Algorithm
from ..algorithm.first_phase import FirstPhase
from ..algorithm.registry import about_algorithm
from ..core.devices import choose_device, repeatable_kernels
from ..core.errors import DaermError
from ..core.progress import progress, say
from ..core.ranks import current_ranks, joined_ranks
from ..launchers.commands import Command
from ..launchers.launching import launch
from ..launchers.needs import SMALL_JOB, Needs
from ..settings.job import Job
from ..storage.models import StoredModel, write_model
from ..storage.provenance import write_provenance
from ..storage.tensors import prefixed, under
from .journal import Journal, Log, Record
from .loop import Loop
from .preparation import Prepared, open_for_job, prepare_on
from .run_folder import RunFolder


def train(job: Job, quiet: bool = False) -> Record | None:
    """Run or continue `job`. The first process returns the record of the selected step."""
    folder = RunFolder(Path(job.output_dir).expanduser())
    device = choose_device(job.device)
    if not job.overwrite:
        folder.refuse_results()
    try:
        with repeatable_kernels(), joined_ranks(device):
            ranks = current_ranks()
            began_with = None if job.overwrite else ranks.on_first(folder.began_with)
            prepared = prepare_on(open_for_job(job, began_with, quiet), job, began_with)
            # The loop is built first, so that a network that cannot be built leaves the folder untouched.
            loop = Loop(prepared, FolderJournal(folder, job, prepared, quiet), quiet)
            ranks.on_first(lambda: folder.claim(prepared, job.overwrite))
            if ranks.is_first:
                write_provenance(folder.path, _command_words(job, ranks.size), device, _made_from(prepared))
            log = loop.run()
            if not ranks.is_first:
                return None
            folder.publish(log.records, log.best["step"])
            folder.finish(None if job.skip_model_save else log.best["step"])
            return log.best
    finally:
        folder.release()


def _made_from(prepared: Prepared) -> dict[str, Any]:
    hparams = prepared.hparams
    return {
        "identity": dataclasses.asdict(prepared.identity),
        "sources": {"data": prepared.job.data, "weights": hparams["backbone_weights"] or hparams["backbone"]},
        "algorithm": about_algorithm(prepared.kind),
        "settings": hparams,
    }


def _command_words(job: Job, processes: int) -> list[str]:
    if processes == 1:
        return job.words()
    return ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}", *job.words()]


class FolderJournal(Journal):
    """Keeps a run in its folder. Every process reads the checkpoint, and only the first one writes."""

    shows_records = True

    def __init__(self, folder: RunFolder, job: Job, prepared: Prepared, quiet: bool) -> None:
        super().__init__()
        self.folder = folder
        self.ranks = current_ranks()
        self.save_every = job.save_every
        self.writes = self.ranks.is_first
        self.talks = self.writes and not quiet
        self._saves_model = not job.skip_model_save
        self.wants_model = self.writes and self._saves_model
        # Several processes would have to agree on every hit of the cache, and their run is the only one anyway.
        if self.ranks.size == 1 and not prepared.is_unchecked:
            args = prepared.args()
            self.cache_label = f"{args['dataset']}, trial {args['trial_seed']}, test_envs {args['test_envs']}"
        self._saved_at = time.monotonic()
        self._settings: dict[str, Any] = {}
        self._loaded_tensors: dict[str, Tensor] = {}
        self._loaded_history: list[list[float]] | None = None  # set if the checkpoint is from the first phase

    def restore(self, algorithm: Algorithm) -> Log:
        """See `Journal.restore`."""
        self._settings = algorithm.all_hparams()
        self._loaded_tensors, metadata = self.folder.load()
        if self.ranks.on_first(lambda: bool(metadata)) != bool(metadata):
            raise DaermError(f"Not every process sees the checkpoint in {self.folder.path}. Use a shared folder.")
        self._loaded_history = metadata.get("history")
        if "log" not in metadata:
            return Log()
        log = Log(**metadata["log"])
        if log.records and self._saves_model:
            self.ranks.on_first(lambda: self.folder.check_candidate(log.best["step"]))
        algorithm.load_state_dict(under("algorithm.", self._loaded_tensors))
        self._say(f"Resuming at step {algorithm.status.steps}.")
        return log

    def restore_pretraining(self, pretraining: FirstPhase) -> None:
        """See `PretrainingCheckpoints.restore_pretraining`."""
        if self._loaded_history is None:
            return
        pretraining.history = self._loaded_history
        pretraining.stepper.module.load_state_dict(under("embedding.", self._loaded_tensors))
        pretraining.stepper.restore(under("optimizer.", self._loaded_tensors))
        self._say(f"Resuming pretraining at step {len(pretraining.history)}.")

    def restore_optimizers(self, algorithm: Algorithm) -> None:
        """See `Journal.restore_optimizers`."""
        if algorithm.status.steps:
            algorithm.stepper.restore(under("optimizer.", self._loaded_tensors))
        self._loaded_tensors = {}

    def is_save_due(self) -> bool:
        """See `Journal.is_save_due`."""
        return self.writes and time.monotonic() - self._saved_at >= self.save_every

    def after_pretraining_step(self, pretraining: FirstPhase) -> None:
        """See `PretrainingCheckpoints.after_pretraining_step`."""
        if self.is_save_due():
            pretraining.summary()  # brings its history up to date
            weights = prefixed("embedding.", pretraining.stepper.module.state_dict())
            moments = prefixed("optimizer.", pretraining.stepper.state())
            self._write(weights | moments, history=pretraining.history)

    def save(self, algorithm: Algorithm, log: Log) -> None:
        """See `Journal.save`."""
        if self.writes:
            weights = prefixed("algorithm.", algorithm.state_dict())
            moments = prefixed("optimizer.", algorithm.stepper.state()) if algorithm.status.steps else {}
            self._write(weights | moments, log=dataclasses.asdict(log))

    def keep_best(self, model: StoredModel, record: Record) -> None:
        """See `Journal.keep_best`."""
        write_model(self.folder.candidate(record["step"]), model, step=record["step"], val_acc=record["val_acc"])

    def publish(self, log: Log) -> None:
        """See `Journal.publish`."""
        if self.writes:
            self.folder.publish(log.records, log.best["step"])

    def _write(self, tensors: dict[str, Tensor], **metadata: Any) -> None:
        self.folder.save(tensors, {**metadata, "settings": self._settings})
        self._saved_at = time.monotonic()

    def _say(self, message: str) -> None:
        if self.talks:
            say(message)


def train_all(jobs: list[Job]) -> None:
    """Run small jobs, one on each core or GPU. Where processes cannot be forked, they run in turn."""
    if hasattr(os, "fork"):
        launch("parallel", [Command(job.line(), Needs(memory=SMALL_JOB)) for job in jobs], preload=prepare_for_jobs)
        return
    for job in progress(jobs, "Runs"):
        train(job, quiet=True)


def prepare_for_jobs() -> None:
    """Import what every job would, in the process from which the launcher forks them."""
    importlib.import_module("torchvision.transforms")
