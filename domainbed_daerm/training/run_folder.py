"""A run's folder: its records and model, and the checkpoint from which it resumes.

Everything is written atomically, and the checkpoint before whatever follows from it, so a kill at any
moment leaves a state to continue from.
"""

import json
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..core.errors import DaermError
from ..settings.earlier import completed
from ..storage.atomic import PARTIAL_SUFFIX, replacing, write_text
from ..storage.locks import Lock
from ..storage.models import MODEL_NAME
from ..storage.tensors import read_tensors, write_tensors

_RESULTS = ("done", "results.jsonl", MODEL_NAME, "model.pkl")


class RunFolder:
    """Only the first process may call the methods that write."""

    def __init__(self, path: Path, save_every: float) -> None:
        self.path, self.save_every = path, save_every
        self.unfinished = path / ".unfinished"
        self._checkpoint, self._identity = (self.unfinished / "checkpoint.safetensors", self.unfinished / "job.json")
        self._lock = Lock(path / ".lock")
        self._saved_at = time.monotonic()

    def refuse_results(self) -> None:
        """Raise unless the folder is new, or holds an unfinished run of ours."""
        if (self.path / "done").exists():
            raise DaermError(f"{self.path} holds a finished run. Choose another --output_dir, or pass --overwrite.")
        if not self._identity.exists() and any((self.path / name).exists() for name in _RESULTS):
            raise DaermError(f"{self.path} holds another program's results. Change --output_dir, or pass --overwrite.")

    def claim(self, identity: dict[str, Any], overwrite: bool) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._lock.acquire(10):  # a killed run's loader workers hold it for a few seconds more
                raise DaermError(f"Another run is using {self.path}. Stop it, or choose another --output_dir.")
        except OSError as error:
            raise DaermError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output_dir.") from error
        if overwrite:
            shutil.rmtree(self.unfinished, ignore_errors=True)
            for name in _RESULTS:
                (self.path / name).unlink(missing_ok=True)
        self.refuse_results()
        if not self._checkpoint.exists():
            write_text(self._identity, json.dumps(identity))
        elif changed := _differences(self._identity, identity):
            raise DaermError(
                f"{self.path} holds an unfinished run that differs in {', '.join(changed)}. Repeat its command to "
                "continue it, choose another --output_dir, or pass --overwrite."
            )

    def release(self) -> None:
        self._lock.release()

    def load(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The latest checkpoint; both parts are empty if there is none."""
        try:
            return read_tensors(self._checkpoint, "checkpoint") if self._checkpoint.exists() else ({}, {})
        except DaermError as error:
            raise DaermError(f"{error} To start the run again, pass --overwrite.") from error

    def began_with(self) -> Mapping[str, Any] | None:
        """The settings of the unfinished run, if there is one. It goes on with those, whatever the defaults are now."""
        metadata = self.load()[1]
        records = metadata.get("log", {}).get("records")  # checkpoints of version 1 have settings only in these
        return completed(metadata.get("settings") or (records[0]["hparams"] if records else {})) if metadata else None

    def is_save_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.save_every

    def save(self, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        write_tensors(self._checkpoint, "checkpoint", tensors, metadata)
        self._saved_at = time.monotonic()

    def candidate(self, step: int) -> Path:
        """Where the model of `step` waits while it is the best so far."""
        return self.unfinished / f"step{step}.safetensors"

    def publish(self, records: list[dict[str, Any]], best_step: int) -> None:
        lines = [json.dumps(record, sort_keys=True) + "\n" for record in records]
        write_text(self.path / "results.jsonl", "".join(lines))
        for path in self.unfinished.glob("step*.safetensors"):
            if path != self.candidate(best_step):
                path.unlink()

    def finish(self, best_step: int | None) -> None:
        if best_step is not None:
            with replacing(self.path / MODEL_NAME) as scratch:
                shutil.copyfile(self.candidate(best_step), scratch)
        write_text(self.path / "done", "done")
        shutil.rmtree(self.unfinished, ignore_errors=True)
        for leftover in [*self.path.glob(f".*{PARTIAL_SUFFIX}"), self._lock.path]:
            leftover.unlink(missing_ok=True)


def _differences(path: Path, identity: dict[str, Any]) -> list[str]:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return [f"its {path.name}, which cannot be read"]
    # The data may be spelt another way, or have moved. A run from before the images were hashed has no hash.
    now, stored = json.loads(json.dumps(identity)), {"the images": identity["the images"], **stored}
    now["data"], stored["data"] = (Path(str(job.get("data"))).resolve().name for job in (now, stored))
    return [name for name, value in now.items() if stored.get(name) != value]
