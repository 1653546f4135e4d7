"""The `parallel` launcher's queue: which job starts next and where, and which runs again."""

import collections
import os
import re
import shutil
import signal
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from ..core.progress import progress
from .attempt import Attempt
from .cards import Cards
from .commands import Command
from .failures import LOG_NAME, Failure, last_error, log_tail
from .forking import STOP_SIGNALS, fork_job, kill_group
from .machine import Slot
from .waves import in_two_waves

_OUT_OF_MEMORY = re.compile("out of memory|not enough memory|_ALLOC_FAILED")
_POLL_SECONDS = 0.02


@dataclass
class _Running:
    job: Command
    attempt: Attempt
    slot: Slot
    log: Path
    peak_file: Path
    has_shared_gpu: bool = False  # at any time since it began


class Scheduler:
    """Runs jobs in the slots until all are over, or it is told to stop.

    Parameters
    ----------
    cards
        Says which jobs may share a GPU.
    scratch
        A folder for files that need not outlast the launch.
    parent
        The id of the process that launched the jobs. They are stopped when it is gone.
    """

    def __init__(self, jobs: list[Command], slots: list[Slot], cards: Cards, scratch: Path, parent: int) -> None:
        first_wave, second_wave = in_two_waves([job for job in jobs if not job.is_done()])
        self.failures: list[Failure] = []
        self._waiting = collections.deque(first_wave + second_wave)
        self._running: dict[int, _Running] = {}  # by process id
        self._retried: set[Command] = set()
        self._free_slots = list(slots)
        self._cards = cards
        self._scratch = scratch
        self._parent = parent
        self._was_told_to_stop = False

    @property
    def has_jobs_left(self) -> bool:
        """Whether any job is waiting or running."""
        return bool(self._waiting or self._running)

    def run(self) -> None:
        """Run the jobs. Those that fail are added to `failures`."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._stop)
        tqdm.monitor_interval = 0  # its thread could hold a lock at the moment of a fork
        total = len(self._waiting)
        try:
            with progress(None, f"Jobs ({len(self._free_slots)} at a time)", total=total, smoothing=0.1) as bar:
                while self.has_jobs_left and not self._must_stop():
                    self._start_all_that_fit()
                    self._wait_briefly_for_an_end()
                    jobs_over = total - len(self._waiting) - len(self._running)
                    if jobs_over > bar.n:
                        bar.set_postfix(failed=len(self.failures), refresh=False)
                        bar.update(jobs_over - bar.n)
        finally:
            self._abandon_the_rest()

    def _stop(self, *_: object) -> None:
        self._was_told_to_stop = True

    def _must_stop(self) -> bool:
        return self._was_told_to_stop or os.getppid() != self._parent

    def _start_all_that_fit(self) -> None:
        """No job overtakes the first in line, or that one might never get a whole card."""
        while self._waiting:
            slot = self._slot_for(self._waiting[0])
            if slot is None:
                return
            self._start(self._waiting.popleft(), slot)

    def _slot_for(self, job: Command) -> Slot | None:
        """A free slot on the emptiest card that admits the job."""
        for slot in sorted(self._free_slots, key=lambda slot: len(self._running_on(slot.gpu))):
            others = [running.job for running in self._running_on(slot.gpu)]
            if self._cards.admits(slot.gpu, job, others):
                return slot
        return None

    def _running_on(self, gpu: str | None) -> list[_Running]:
        if gpu is None:
            return []
        return [running for running in self._running.values() if running.slot.gpu == gpu]

    def _start(self, job: Command, slot: Slot) -> None:
        attempt = Attempt(job)
        if not attempt.begin():
            return
        stem = uuid.uuid4().hex
        log = job.folder / LOG_NAME if job.folder else self._scratch / f"{stem}.log"
        peak_file = self._scratch / f"{stem}.peak"
        self._free_slots.remove(slot)
        pid = fork_job(job, slot, log, peak_file)
        self._running[pid] = _Running(job, attempt, slot, log, peak_file)
        on_this_gpu = self._running_on(slot.gpu)
        if len(on_this_gpu) > 1:
            for running in on_this_gpu:
                running.has_shared_gpu = True

    def _wait_briefly_for_an_end(self) -> None:
        if not self._running:
            return
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid not in self._running:
            time.sleep(_POLL_SECONDS)
            return
        ended = self._running.pop(pid)
        kill_group(pid)  # its loader workers
        ended.attempt.end()
        self._free_slots.append(ended.slot)
        self._judge(ended, os.waitstatus_to_exitcode(status))

    def _judge(self, ended: _Running, exit_code: int) -> None:
        """A job that has ended has succeeded, goes back into the queue, or has failed. A signal's code is negative."""
        job = ended.job
        if exit_code == 0 or job.is_done():
            with suppress(OSError, ValueError):  # a job on the CPU leaves no peak
                self._cards.measured(job, int(ended.peak_file.read_text()))
        elif ended.has_shared_gpu and _OUT_OF_MEMORY.search(log_tail(ended.log)):
            self._cards.keep_alone(job)
            self._waiting.append(job)
        elif exit_code < 0 and job not in self._retried:
            # A signal, such as that for lack of memory, may not come again. An exception would.
            self._retried.add(job)
            self._waiting.append(job)
        else:
            self.failures.append((job, _cause_of_failure(exit_code, ended.log)))

    def _abandon_the_rest(self) -> None:
        for pid, running in self._running.items():
            kill_group(pid)
            os.waitpid(pid, 0)
            running.attempt.end()
        for job in self._waiting:
            job.release()


def _cause_of_failure(exit_code: int, log: Path) -> str:
    cause = f"killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exit code {exit_code}"
    with suppress(OSError):
        if shutil.disk_usage(log.parent).free == 0:  # then the log could not take the error
            cause += ", on a full disk"
    error = last_error(log)
    return f"{cause}: {error}" if error else cause
