"""One try at a job, and its hold on the job's folder.

`sweep delete_incomplete` removes the folders of queued and running jobs too, and the next `launch` starts them again.
So two commands can meet in one folder, and neither may touch the other's records.
"""

import itertools
import uuid
from contextlib import suppress

from ..storage.locks import Lock
from .commands import Command


class Attempt:
    def __init__(self, job: Command) -> None:
        self.job, self._token = job, uuid.uuid4().hex
        self._lock = job.folder and Lock(job.folder / ".attempt.lock")

    def begin(self) -> bool:
        """False if the job is done, or another attempt is at work on it."""
        if self.job.folder and self._lock:
            with suppress(OSError):  # the job will meet the same fault, and report it
                self.job.folder.mkdir(parents=True, exist_ok=True)
                if self.job.is_done() or not self._lock.acquire(0):
                    return False
                (self.job.folder / ".attempt").write_text(self._token)
                self._set_partial_records_aside()
        return not self.job.is_done()

    def end(self) -> None:
        if self.job.folder and self._lock:
            with suppress(OSError):
                # On a full disk the token could not be written.
                if (self.job.folder / ".attempt").read_text() in (self._token, ""):
                    self._set_partial_records_aside()
                    (self.job.folder / ".attempt").unlink()
            self._lock.release()

    def _set_partial_records_aside(self) -> None:
        """DomainBed appends to results.jsonl, and collect_results counts unfinished jobs like finished ones."""
        folder = self.job.folder
        if folder and not self.job.is_done() and (folder / "results.jsonl").exists():
            names = (folder / f"results.attempt{n}.jsonl" for n in itertools.count(1))
            (folder / "results.jsonl").rename(next(path for path in names if not path.exists()))
