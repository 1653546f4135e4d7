"""What runs on a compute node. submitit's CommandFunction would neither stop its child nor requeue."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.processes import WORKERS_VARIABLE
from .commands import LOG_NAME, Attempt, Command

if TYPE_CHECKING:
    from submitit.helpers import DelayedSubmission

_WARNING_SECONDS = 90  # submitit has Slurm send its signal this long before the time limit
_SLURM_LAG_SECONDS = 60  # Slurm may send it this much earlier
_SIGNAL_GRACE_SECONDS = 10
_SAFETY_FACTOR = 1.2  # on the time that the next job is expected to take


@dataclass(frozen=True)
class _Running:
    process: subprocess.Popen[bytes]
    attempt: Attempt
    began: float


class SlurmTask:
    """Runs jobs one after the other. When its time runs short it is requeued, and goes on with the rest.

    Parameters
    ----------
    lines
        The jobs' shell commands.
    folder
        The working folder in which they run.
    cpus
        The cores that the task has.
    minutes
        Its time limit, which need only suffice for one job.
    timeouts
        How often the first job has had all that time without finishing.
    """

    def __init__(self, lines: list[str], folder: str, cpus: int, minutes: int, timeouts: int = 0) -> None:
        self.lines = lines
        self.folder = folder
        self.cpus = cpus
        self.minutes = minutes
        self.timeouts = timeouts
        self._running: _Running | None = None

    def __call__(self) -> None:
        """Run every job, and at the end raise the errors of those that failed."""
        os.chdir(self.folder)
        deadline = time.monotonic() + 60 * self.minutes - _WARNING_SECONDS
        longest_job = 0.0
        errors = []
        while self.lines:
            began = time.monotonic()
            if longest_job > 0 and began + _SAFETY_FACTOR * longest_job > deadline:
                _ask_to_be_requeued()
            error = self._run(Command(self.lines[0]))
            if error is not None:
                errors.append(error)
            self.lines = self.lines[1:]
            self.timeouts = 0
            longest_job = max(longest_job, time.monotonic() - began)
        if errors:
            raise RuntimeError("; ".join(errors))

    def checkpoint(self) -> "DelayedSubmission | None":
        """submitit calls this at a preemption or time limit, then requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        lines = self.lines
        timeouts = self.timeouts
        if self._job_had_nearly_all_the_time():
            timeouts += 1
        # Such a job would start over and hit the limit again. It gets one more try, since a late preemption
        # looks the same.
        if timeouts > 1:
            _log_error(Command(lines[0]), f"It did not finish in {self.minutes} minutes, twice. Raise time_min.")
            lines = lines[1:]
            timeouts = 0
        self._stop_job()
        if not lines:
            return None
        return DelayedSubmission(SlurmTask(lines, self.folder, self.cpus, self.minutes, timeouts))

    def _job_had_nearly_all_the_time(self) -> bool:
        if self._running is None:
            return False
        usable_seconds = 60 * self.minutes - _WARNING_SECONDS - _SLURM_LAG_SECONDS
        return time.monotonic() - self._running.began > 0.8 * usable_seconds

    def _run(self, job: Command) -> str | None:
        """Returns the job's error, if it fails."""
        attempt = Attempt(job)
        if not attempt.begin():
            return None
        sizes = {"OMP_NUM_THREADS": str(self.cpus), WORKERS_VARIABLE: str(max(self.cpus // 2, 1))}
        process = subprocess.Popen(
            job.shell_command,
            shell=True,
            env=sizes | os.environ,
            start_new_session=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,  # as one stream, since DomainBed prints its errors to stdout
        )
        self._running = _Running(process, attempt, time.monotonic())
        last_line = _echo(process.stdout or ())
        exit_code = process.wait()
        was_signalled = exit_code < 0 or exit_code > 128
        if was_signalled:
            # At a preemption the job may get its signal before we get ours, which requeues it.
            time.sleep(_SIGNAL_GRACE_SECONDS)
        self._stop_job()
        if exit_code == 0 or job.is_done():
            return None
        error = f"exit code {exit_code}: {last_line}"
        _log_error(job, error)
        return error

    def _stop_job(self) -> None:
        running = self._running
        if running is None:
            return
        self._running = None
        with suppress(ProcessLookupError):
            os.killpg(running.process.pid, signal.SIGKILL)
        running.attempt.end()


def _ask_to_be_requeued() -> None:
    """Send ourselves the signal that Slurm sends before the time limit. submitit then calls `checkpoint`."""
    name = os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")
    os.kill(os.getpid(), signal.Signals[f"SIG{name}"])


def _echo(lines: Iterable[bytes]) -> str:
    """Copy a job's output to the task's log, and return its last line that is not blank."""
    last_line = b""
    for line in lines:
        sys.stdout.buffer.write(line)
        sys.stdout.flush()
        last_line = line.strip() or last_line
    return last_line.decode(errors="replace")


def _log_error(job: Command, error: str) -> None:
    """It goes into the job's own folder, since a task's log holds several jobs."""
    if job.folder:
        with suppress(OSError), (job.folder / LOG_NAME).open("a", encoding="utf-8") as file:
            print(error, file=file)
