"""One try at a job, and its hold on the job's folder.

`sweep delete_incomplete` removes the folders of queued and running jobs too, and the next `launch` starts them again.
So two commands can meet in one folder, and neither may touch the other's records.
"""

import math
import uuid
from contextlib import suppress
from pathlib import Path

from ..core.progress import note
from ..storage.locks import Lock
from .commands import Command

_LOCK_NAME = ".attempt.lock"
_TOKEN_NAME = ".attempt"


class Attempt:
    """Holds the folder's lock from `begin` to `end`.

    It also writes a token there. If the token has changed by the end, the folder was deleted and made anew, and now
    belongs to another attempt.
    """

    def __init__(self, job: Command) -> None:
        self.job = job
        self._token = uuid.uuid4().hex
        self._lock = Lock(job.folder / _LOCK_NAME) if job.folder else None

    def begin(self) -> bool:
        """Claim the folder. Returns False if the job is done, or another attempt is at work on it."""
        folder = self.job.folder
        if folder is None or self._lock is None:
            return True
        with suppress(OSError):  # the job will meet the same fault, and report it
            folder.mkdir(parents=True, exist_ok=True)
            if self.job.is_done() or not self._lock.acquire(0):
                return False
            (folder / _TOKEN_NAME).write_text(self._token)
            self._set_partial_records_aside(folder)
        return not self.job.is_done()

    def end(self) -> None:
        """Give the folder back. If the job did not finish, its records are set aside."""
        folder = self.job.folder
        if folder is None or self._lock is None:
            return
        with suppress(OSError):
            token = (folder / _TOKEN_NAME).read_text()
            if token in (self._token, ""):  # on a full disk the token could not be written
                self._set_partial_records_aside(folder)
                (folder / _TOKEN_NAME).unlink()
        self._lock.release()

    def _set_partial_records_aside(self, folder: Path) -> None:
        """DomainBed appends to results.jsonl, and collect_results counts unfinished jobs like finished ones."""
        records = folder / "results.jsonl"
        if self.job.is_done() or not records.exists():
            return
        number = 1
        while (folder / f"results.attempt{number}.jsonl").exists():
            number += 1
        records.rename(folder / f"results.attempt{number}.jsonl")


def set_records_aside(job: Command) -> None:
    """Do what an attempt could not, because it was killed outright. A live attempt's records stay."""
    attempt = Attempt(job)
    if attempt.begin():
        attempt.end()


def wait_for_attempt(job: Command) -> None:
    """Return when no attempt is at work on the job."""
    if job.folder is None or job.is_done():
        return
    lock = Lock(job.folder / _LOCK_NAME)
    with suppress(OSError):  # it has no folder, and so no attempt
        if not lock.acquire(0):
            note(f"Waiting for {job}, which another launch is running.")
            lock.acquire(math.inf)
    lock.release()
