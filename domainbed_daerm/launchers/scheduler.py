"""The process behind the `parallel` launcher. It imports what the jobs use, and forks each in its turn."""

import collections
import gc
import json
import os
import pkgutil
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import msgspec
import torch
from tqdm import tqdm

from ..core.errors import DaermError
from ..core.processes import end_with_parent, reuse_freed_memory, usable_cores, usable_memory
from ..core.progress import progress
from ..variants.registry import registered
from .commands import (
    LOG_NAME,
    Attempt,
    Command,
    Failure,
    JobsFailed,
    how_to_go_on,
    in_two_waves,
    last_error,
    log_tail,
    report_failures,
)
from .launching import SOME_JOBS_FAILED, Request
from .machine import Cards, Slot, gpus_here, slots_for

# Runs one job in a fork of the scheduler.

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SHELL_SIGNAL_OFFSET = 128  # a shell reports a child that signal n killed as exit code 128 + n


def fork_job(job: Command, slot: Slot, log: Path, peak_file: Path) -> int:
    """Start the job in a process group of its own, and return its process id.

    Parameters
    ----------
    log
        The file that gets all that the job prints.
    peak_file
        The file in which the job leaves the most bytes that it held on its GPU, if it used one.
    """
    scheduler = os.getpid()
    pid = os.fork()
    if pid == 0:
        _be_the_job(job, slot, log, peak_file, scheduler)
    with suppress(OSError):
        os.setpgid(pid, pid)  # the child does this too; whichever is first closes the race with a kill
    return pid


def kill_group(pid: int) -> None:
    """End a job and all that it started, such as its loader workers."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _be_the_job(job: Command, slot: Slot, log: Path, peak_file: Path, scheduler: int) -> NoReturn:
    """Whatever happens, this must not return into the scheduler's code."""
    exit_code = 1
    try:
        os.setpgid(0, 0)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        end_with_parent(scheduler, whole_group=True)
        _send_output_to(log)
        os.environ.update(slot.environment())
        exit_code = _run(job, slot)
    except SystemExit as stop:
        if stop.code is None:
            exit_code = 0
        elif isinstance(stop.code, int):
            exit_code = stop.code
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            _write_peak(peak_file)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(exit_code)


def _send_output_to(log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _write_peak(peak_file: Path) -> None:
    peak = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0
    if peak > 0:
        peak_file.write_text(str(peak))


def _run(job: Command, slot: Slot) -> int:
    # macOS's system libraries do not survive a fork, nor does CUDA if an import has touched it.
    fork_is_usable = sys.platform == "linux" and (slot.gpu is None or _sees_one_gpu())
    call = job.call
    if call is None or not fork_is_usable:
        return _run_in_shell(job)
    torch.set_num_threads(slot.threads)
    reuse_freed_memory()
    sys.argv = call
    runpy.run_module(call[0], run_name="__main__", alter_sys=True)
    return 0


def _run_in_shell(job: Command) -> int:
    """If a signal kills the command, this process dies of the same one, so that the scheduler retries the job."""
    exit_code = subprocess.call(job.shell_command, shell=True)
    if exit_code < 0:
        os.kill(os.getpid(), -exit_code)
    elif exit_code == _SHELL_SIGNAL_OFFSET + signal.SIGKILL:
        os.kill(os.getpid(), signal.SIGKILL)
    return exit_code


def _sees_one_gpu() -> bool:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError):
        return False
    return torch.cuda.device_count() == 1


# The `parallel` launcher's queue: which job starts next and where, and which runs again.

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


# The process behind the `parallel` launcher. It reads a request, imports what the jobs use, and schedules them.


def main() -> None:
    """Serve the request on standard input."""
    request = msgspec.convert(json.load(sys.stdin), Request)
    jobs = request.jobs
    sys.path[:] = request.import_path
    try:
        # Until the scheduler takes over, a stop must still hand the empty folders back.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped before any job began."))
        gpu_memory = gpus_here() if any(job.needs.wants_gpu for job in jobs) else {}
        slots = slots_for(request.whole or jobs, list(gpu_memory), usable_cores(), usable_memory())
        _import_for_all_jobs(request.preload)
    except BaseException as error:
        for job in jobs:
            job.release()
        if isinstance(error, DaermError):
            sys.exit(f"parallel launcher: {error}")
        raise

    # A user who gives the number of jobs is not held to our estimate of their memory.
    cards = Cards({} if os.environ.get("DAERM_JOBS") else gpu_memory)
    with tempfile.TemporaryDirectory() as scratch:
        scheduler = Scheduler(jobs, slots, cards, Path(scratch), request.parent)
        scheduler.run()
    gc.unfreeze()  # extensions that are built with nanobind list every object that is left at the exit as a leak
    if scheduler.has_jobs_left:
        sys.exit(f"Stopped. Finished jobs are kept: {how_to_go_on(jobs[0])}.")
    try:
        report_failures(scheduler.failures, len(jobs))
    except JobsFailed as failed:
        print(failed, file=sys.stderr)
        sys.exit(SOME_JOBS_FAILED)


def _import_for_all_jobs(preload: str | None) -> None:
    registered()  # a module of the user's that does not import stops the launch here, and not each job
    if preload is not None:
        pkgutil.resolve_name(preload)()
    # wilds looks for updates in a thread, and a fork would inherit the locks that it holds.
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(timeout=2)
    gc.freeze()  # or each job's collector would touch, and so copy, every page of the imports


if __name__ == "__main__":
    main()
