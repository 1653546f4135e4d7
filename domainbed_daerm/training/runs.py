"""Training in a run's folder, alone or under torchrun, so that it can be resumed."""

import dataclasses
import importlib
import json
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ..algorithm.base import Algorithm
from ..algorithm.first_phase import FirstPhase
from ..core.devices import choose_device, repeatable_kernels
from ..core.errors import DaermError, option
from ..core.progress import progress, say
from ..core.ranks import current_ranks, joined_ranks
from ..launchers.commands import SMALL_JOB, Command, Needs
from ..launchers.launching import launch
from ..settings.job import Job
from ..storage.files import PARTIAL_SUFFIX, Lock, replacing, write_text
from ..storage.models import MODEL_NAME, StoredModel, write_model
from ..storage.provenance import write_provenance
from ..storage.tensors import prefixed, read_tensors, under, write_tensors
from ..storage.upgrades import upgraded_description, upgraded_run_settings
from ..variants.registry import about_algorithm
from .loop import Journal, Log, Loop, Record
from .preparation import Prepared, open_for_job, prepare_on

# A run's folder: its records and model, and the checkpoint from which it resumes.
#
# Everything is written atomically, and the checkpoint before whatever follows from it. So a kill at any moment leaves
# a state to continue from.

_RESULTS = ("done", "results.jsonl", MODEL_NAME, "model.pkl")
_LOCK_SECONDS = 10  # the loader workers of a killed run hold the lock for a few seconds more


class RunFolder:
    """The files of one run. Under torchrun, only the first process may call the methods that write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unfinished = path / ".unfinished"
        self._checkpoint = self.unfinished / "checkpoint.safetensors"
        self._description = self.unfinished / "job.json"
        self._lock = Lock(path / ".lock")

    def refuse_results(self) -> None:
        """Raise unless the folder is new, or holds an unfinished run of ours."""
        if (self.path / "done").exists():
            raise DaermError(
                f"{self.path} holds a finished run. Choose another {option('output_dir')}, "
                f"or pass {option('overwrite', True)}."
            )
        if not self._description.exists() and any((self.path / name).exists() for name in _RESULTS):
            raise DaermError(
                f"{self.path} holds another program's results. Change {option('output_dir')}, "
                f"or pass {option('overwrite', True)}."
            )

    def claim(self, prepared: Prepared, overwrite: bool) -> None:
        """Lock the folder for this job. Any unfinished run in it must have the same options, data and weights."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._lock.acquire(_LOCK_SECONDS):
                raise DaermError(
                    f"Another run is using {self.path}. Stop it, or choose another {option('output_dir')}."
                )
        except OSError as error:
            raise DaermError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another {option('output_dir')}."
            ) from error
        if overwrite:
            shutil.rmtree(self.unfinished, ignore_errors=True)
            for name in _RESULTS:
                (self.path / name).unlink(missing_ok=True)
        self.refuse_results()
        changed = self._differences(prepared) if self.has_checkpoint() else []
        if changed:
            raise DaermError(
                f"{self.path} holds an unfinished run that differs in {', '.join(changed)}. Repeat its command to "
                f"continue it, choose another {option('output_dir')}, or pass {option('overwrite', True)}."
            )
        write_text(self._description, json.dumps(prepared.description()))

    def has_checkpoint(self) -> bool:
        """Whether there is an unfinished run to go on from."""
        return self._checkpoint.exists()

    def recorded_settings(self) -> Mapping[str, Any] | None:
        """The settings in the run's first record, if that can be read."""
        try:
            with (self.path / "results.jsonl").open() as records:
                hparams = json.loads(records.readline())["hparams"]
        except (OSError, ValueError, KeyError):
            return None
        return upgraded_run_settings({"settings": hparams}, {})

    def release(self) -> None:
        """Unlock the folder."""
        self._lock.release()

    def load(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the metadata of the latest checkpoint. Both are empty if there is none."""
        if not self._checkpoint.exists():
            return {}, {}
        try:
            return read_tensors(self._checkpoint, "checkpoint")
        except DaermError as error:
            raise DaermError(f"{error} To start the run again, pass {option('overwrite', True)}.") from error

    def began_with(self) -> Mapping[str, Any] | None:
        """The settings of the unfinished run, if there is one. It goes on with those, whatever the defaults are now."""
        _, metadata = self.load()
        if not metadata:
            return None
        return upgraded_run_settings(metadata, self._stored_description() or {})

    def save(self, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        """Replace the checkpoint."""
        write_tensors(self._checkpoint, "checkpoint", tensors, metadata)

    def candidate(self, step: int) -> Path:
        """Where the model of `step` waits while it is the best so far."""
        return self.unfinished / f"step{step}.safetensors"

    def check_candidate(self, step: int) -> None:
        """Stop unless the model of `step` can be read back whole."""
        try:
            read_tensors(self.candidate(step), "model")
        except DaermError as error:
            raise DaermError(
                f"{error} It is this run's best model so far. To start again, pass {option('overwrite', True)}."
            ) from error

    def publish(self, records: list[dict[str, Any]], best_step: int) -> None:
        """Write results.jsonl, and remove the models that are no longer the best."""
        lines = [json.dumps(record, sort_keys=True) + "\n" for record in records]
        write_text(self.path / "results.jsonl", "".join(lines))
        for path in self.unfinished.glob("step*.safetensors"):
            if path != self.candidate(best_step):
                path.unlink()

    def finish(self, best_step: int | None) -> None:
        """Keep the model of `best_step`, if one is given, mark the run as done, and remove the checkpoint."""
        if best_step is not None:
            self.check_candidate(best_step)
            with replacing(self.path / MODEL_NAME) as scratch:
                shutil.copyfile(self.candidate(best_step), scratch)
                read_tensors(scratch, "model")
        write_text(self.path / "done", "done")
        shutil.rmtree(self.unfinished, ignore_errors=True)
        for leftover in [*self.path.glob(f".*{PARTIAL_SUFFIX}"), self._lock.path]:
            with suppress(OSError):  # Windows keeps a file that is open
                leftover.unlink()

    def _stored_description(self) -> dict[str, Any] | None:
        try:
            return json.loads(self._description.read_bytes())
        except (OSError, ValueError):
            return None

    def _differences(self, prepared: Prepared) -> list[str]:
        """All in which this job differs from the unfinished one, in words."""
        stored = self._stored_description()
        if stored is None:
            return [f"its {self._description.name}, which cannot be read"]
        now = prepared.description()
        for job in (now, stored):
            # The data may be spelt another way, or may have moved. Its name must stay, since the records have it.
            job["data"] = Path(str(job.get("data"))).resolve().name
        return differences(stored, now, prepared)


def differences(stored: Mapping[str, Any], description: Mapping[str, Any], prepared: Prepared) -> list[str]:
    """The entries of a job's `description` that had another value in the `stored` one, in words."""
    now = json.loads(json.dumps(description))
    then = upgraded_description(stored, now, prepared.earlier_fingerprints)
    words = {"data_digest": "the data", "weights_digest": weights_in_words(prepared.hparams)}
    return [words.get(name, name) for name, value in now.items() if then[name] != value]


def weights_in_words(settings: Mapping[str, Any]) -> str:
    """What a message calls the weights that these settings name."""
    return f"the weights in {settings.get('backbone_weights') or settings.get('backbone')}"


# Training in a run folder, alone or under torchrun: the loop, with checkpoints and the cache around it.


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
