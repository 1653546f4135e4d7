"""A run's folder: its records and model, and the checkpoint from which it resumes.

Everything is written atomically, and the checkpoint before whatever follows from it. So a kill at any moment leaves
a state to continue from.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..core.errors import DaermError
from ..storage.atomic import PARTIAL_SUFFIX, replacing, write_text
from ..storage.locks import Lock
from ..storage.models import MODEL_NAME
from ..storage.tensors import read_tensors, write_tensors
from ..storage.upgrades.runs import upgraded_identity
from ..storage.upgrades.settings import upgraded_run_settings

_RESULTS = ("done", "results.jsonl", MODEL_NAME, "model.pkl")
_LOCK_SECONDS = 10  # the loader workers of a killed run hold the lock for a few seconds more


class RunFolder:
    """The files of one run. Under torchrun, only the first process may call the methods that write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unfinished = path / ".unfinished"
        self._checkpoint = self.unfinished / "checkpoint.safetensors"
        self._identity = self.unfinished / "job.json"
        self._lock = Lock(path / ".lock")

    def refuse_results(self) -> None:
        """Raise unless the folder is new, or holds an unfinished run of ours."""
        if (self.path / "done").exists():
            raise DaermError(f"{self.path} holds a finished run. Choose another --output_dir, or pass --overwrite.")
        if not self._identity.exists() and any((self.path / name).exists() for name in _RESULTS):
            raise DaermError(f"{self.path} holds another program's results. Change --output_dir, or pass --overwrite.")

    def claim(self, identity: dict[str, Any], overwrite: bool) -> None:
        """Lock the folder for the run with this identity, which any unfinished run in it must share."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._lock.acquire(_LOCK_SECONDS):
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
            return
        changed = self._differences(identity)
        if changed:
            raise DaermError(
                f"{self.path} holds an unfinished run that differs in {', '.join(changed)}. Repeat its command to "
                "continue it, choose another --output_dir, or pass --overwrite."
            )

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
            raise DaermError(f"{error} To start the run again, pass --overwrite.") from error

    def began_with(self) -> Mapping[str, Any] | None:
        """The settings of the unfinished run, if there is one. It goes on with those, whatever the defaults are now."""
        _, metadata = self.load()
        if not metadata:
            return None
        return upgraded_run_settings(metadata, self._stored_identity() or {})

    def save(self, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        """Replace the checkpoint."""
        write_tensors(self._checkpoint, "checkpoint", tensors, metadata)

    def candidate(self, step: int) -> Path:
        """Where the model of `step` waits while it is the best so far."""
        return self.unfinished / f"step{step}.safetensors"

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
            with replacing(self.path / MODEL_NAME) as scratch:
                shutil.copyfile(self.candidate(best_step), scratch)
        write_text(self.path / "done", "done")
        shutil.rmtree(self.unfinished, ignore_errors=True)
        for leftover in [*self.path.glob(f".*{PARTIAL_SUFFIX}"), self._lock.path]:
            leftover.unlink(missing_ok=True)

    def _stored_identity(self) -> dict[str, Any] | None:
        try:
            return json.loads(self._identity.read_bytes())
        except (OSError, ValueError):
            return None

    def _differences(self, identity: dict[str, Any]) -> list[str]:
        """The parts of the stored identity that this one does not share."""
        stored = self._stored_identity()
        if stored is None:
            return [f"its {self._identity.name}, which cannot be read"]
        now = json.loads(json.dumps(identity))
        stored = upgraded_identity(stored, now)
        for job in (now, stored):
            # The data may be spelt another way, or may have moved. Its digest shows whether it is the same.
            job["data"] = Path(str(job.get("data"))).resolve().name
        return [name for name, value in now.items() if stored[name] != value]
