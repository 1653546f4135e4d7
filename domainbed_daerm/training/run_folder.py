"""A run's folder: its records and model, and the checkpoint from which it resumes.

Everything is written atomically, and the checkpoint before whatever follows from it. So a kill at any moment leaves
a state to continue from.
"""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ..core.errors import DaermError, option
from ..storage.atomic import PARTIAL_SUFFIX, replacing, write_text
from ..storage.locks import Lock
from ..storage.models import MODEL_NAME
from ..storage.tensors import read_tensors, write_tensors
from ..storage.upgrades.runs import upgraded_description
from ..storage.upgrades.settings import upgraded_run_settings
from .preparation import Prepared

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
