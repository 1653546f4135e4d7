"""The process behind the `parallel` launcher. It imports DomainBed once, then forks each job."""

import collections
import functools
import gc
import json
import os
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
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch
from tqdm import tqdm

from ..core.errors import DaermError
from ..core.processes import end_with_parent, reuse_freed_memory, usable_cores, usable_memory
from ..core.progress import progress
from ..method.algorithms.registry import registered
from ..plugin.registration import register
from ..plugin.sizing import rows_per_step
from .attempt import Attempt
from .cards import Cards
from .commands import LOG_NAME, Command, how_to_go_on, in_two_waves, last_error, log_tail, report_failures
from .machine import Slot, gpus_here, slots_for

_OUT_OF_MEMORY = re.compile("out of memory|not enough memory|_ALLOC_FAILED")


@dataclass
class _Running:
    attempt: Attempt
    slot: Slot
    log: Path
    has_shared: bool = False  # its GPU, at any time


class Scheduler:
    def __init__(self, jobs: list[Command], slots: list[Slot], cards: Cards, scratch: Path, parent: int) -> None:
        first, second = in_two_waves([job for job in jobs if not job.is_done()])
        self.waiting = collections.deque(first + second)
        self.free, self.cards, self.scratch, self.parent = slots, cards, scratch, parent
        self.running: dict[int, _Running] = {}
        self.failures: list[tuple[Command, str]] = []
        self.retried: set[Command] = set()
        self.stopping = False

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "stopping", True))
        tqdm.monitor_interval = 0  # its thread could hold a lock at the moment of a fork
        try:
            with progress(None, f"Jobs ({len(self.free)} at a time)", total=len(self.waiting), smoothing=0.1) as bar:
                while (self.waiting or self.running) and not self.stopping and os.getppid() == self.parent:
                    while self.waiting and (slot := self._slot_for(self.waiting[0])):
                        bar.update(not self._start(self.waiting.popleft(), slot))
                    pid, status = os.waitpid(-1, os.WNOHANG) if self.running else (0, 0)
                    if pid in self.running:
                        bar.update(self._finish(pid, os.waitstatus_to_exitcode(status)))
                        bar.set_postfix(failed=len(self.failures), refresh=False)
                    else:
                        time.sleep(0.02)
        finally:
            self._abandon()

    def _on(self, gpu: str | None) -> list[_Running]:
        return [running for running in self.running.values() if gpu is not None and running.slot.gpu == gpu]

    def _slot_for(self, job: Command) -> Slot | None:
        """On the emptiest card that takes it. Later jobs wait behind it, or it might never get a whole card."""
        slots = sorted(self.free, key=lambda slot: len(self._on(slot.gpu)))
        return next((s for s in slots if self.cards.admits(s.gpu, job, [r.attempt.job for r in self._on(s.gpu)])), None)

    def _start(self, job: Command, slot: Slot) -> bool:
        if not (attempt := Attempt(job)).begin():
            return False
        log = job.folder / LOG_NAME if job.folder else self.scratch / f"{time.monotonic_ns()}.log"
        self.free.remove(slot)
        scheduler = os.getpid()
        pid = os.fork()
        if pid == 0:
            _be_the_job(job, slot, log, scheduler, self.scratch)
        with suppress(OSError):
            os.setpgid(pid, pid)  # the child does this too; whichever is first closes the race with a kill
        self.running[pid] = _Running(attempt, slot, log)
        for running in (sharing := self._on(slot.gpu)):
            running.has_shared |= len(sharing) > 1
        return True

    def _finish(self, pid: int, code: int) -> int:
        """Returns 1 if the job is over, or 0 if it will run again."""
        ended = self.running.pop(pid)
        job = ended.attempt.job
        _kill_group(pid)  # its loader workers
        ended.attempt.end()
        self.free.append(ended.slot)
        if code == 0 or job.is_done():
            with suppress(OSError, ValueError):
                self.cards.measured(job, int((self.scratch / f"{pid}.peak").read_text()))
            return 1
        if ended.has_shared and _OUT_OF_MEMORY.search(log_tail(ended.log)):
            self.cards.alone.add(job)
            self.waiting.append(job)
            return 0
        # A signal, such as that for lack of memory, may not come again. An exception would.
        if code < 0 and job not in self.retried:
            self.retried.add(job)
            self.waiting.append(job)
            return 0
        cause = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
        with suppress(OSError):
            if shutil.disk_usage(ended.log.parent).free == 0:  # then the log could not take the error
                cause += ", on a full disk"
        self.failures.append((job, f"{cause}: {last_error(ended.log)}".rstrip(": ")))
        return 1

    def _abandon(self) -> None:
        for pid, running in self.running.items():
            _kill_group(pid)
            os.waitpid(pid, 0)
            running.attempt.end()
        for job in self.waiting:
            job.release()


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _be_the_job(job: Command, slot: Slot, log: Path, scheduler: int, scratch: Path) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        end_with_parent(scheduler, whole_group=True)
        log.parent.mkdir(parents=True, exist_ok=True)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.environ.update(slot.environment())
        code = _run(job, slot)
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            if torch.cuda.is_initialized() and (peak := torch.cuda.max_memory_reserved()):
                (scratch / f"{os.getpid()}.peak").write_text(str(peak))
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(code)


def _run(job: Command, slot: Slot) -> int:
    # macOS's system libraries do not survive a fork, nor does CUDA if an import has touched it.
    can_stay = sys.platform == "linux" and (slot.gpu is None or _sees_one_gpu())
    if job.call is None or not can_stay:
        code = subprocess.call(job.shell_command, shell=True)
        if code < 0 or code == 128 + signal.SIGKILL:  # the second is how a shell reports a killed child
            os.kill(os.getpid(), abs(code) % 128)
        return code
    torch.set_num_threads(slot.threads)
    reuse_freed_memory()
    sys.argv = list(job.call)
    runpy.run_module(job.call[0], run_name="__main__", alter_sys=True)
    return 0


def _sees_one_gpu() -> bool:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError):
        return False
    return torch.cuda.device_count() == 1


def main() -> None:
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    jobs = [Command(command) for command in request["commands"]]
    try:
        # Until the scheduler takes over, a stop must still hand the empty folders back.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped before any job began."))
        gpus = gpus_here()
        slots = slots_for(jobs, list(gpus), usable_cores(), usable_memory())
        registered()  # a module of the user's that does not import stops the launch here, and not each job
        if any(job.arguments for job in jobs):
            register()
    except BaseException as error:
        for job in jobs:
            job.release()
        if isinstance(error, DaermError):
            sys.exit(f"parallel launcher: {error}")
        raise
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join(2)  # wilds looks for updates in one, and a fork would inherit the locks that it holds
    gc.freeze()  # or each job's collector would touch, and so copy, every page of the imports
    with tempfile.TemporaryDirectory() as scratch:
        cards = Cards(
            {} if os.environ.get("DAERM_JOBS") else gpus,
            functools.cache(lambda job: rows_per_step(job.flags) if job.arguments else 1),
        )
        scheduler = Scheduler(jobs, slots, cards, Path(scratch), request["parent"])
        scheduler.run()
    if scheduler.waiting or scheduler.running:
        sys.exit(f"Stopped. Finished jobs are kept: {how_to_go_on(jobs[0])}.")
    report_failures(scheduler.failures, len(jobs))


if __name__ == "__main__":
    main()
