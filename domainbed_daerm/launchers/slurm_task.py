"""What runs on a compute node. submitit's CommandFunction would neither stop its child nor requeue."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from .attempt import Attempt
from .commands import LOG_NAME, Command

_SIGNAL_GRACE_SECONDS = 10


class SlurmTask:
    """Runs jobs one after the other. When its time runs short it is requeued, and goes on with the rest.

    So `minutes` need only suffice for one job. `timeouts` counts how often the first has had them all in vain.
    """

    def __init__(self, lines: list[str], folder: str, cpus: int, minutes: int, timeouts: int = 0) -> None:
        self.lines, self.folder, self.cpus, self.minutes, self.timeouts = lines, folder, cpus, minutes, timeouts
        self._running: tuple[subprocess.Popen[bytes], Attempt, float] | None = None

    def __call__(self) -> None:
        os.chdir(self.folder)
        deadline, longest, errors = time.monotonic() + 60 * self.minutes, 0.0, []
        while self.lines:
            began = time.monotonic()
            if longest and began + 1.2 * longest + 90 > deadline:  # Slurm's warning comes 90 s before the end
                os.kill(os.getpid(), getattr(signal, f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"))
            errors += self._run(Command(self.lines[0]))
            self.lines, self.timeouts, longest = self.lines[1:], 0, max(longest, time.monotonic() - began)
        if errors:
            raise RuntimeError("; ".join(errors))

    def checkpoint(self) -> Any:
        """submitit calls this at a preemption or time limit, then requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        lines, timeouts = self.lines, self.timeouts
        if self._running and time.monotonic() - self._running[2] > 0.8 * (60 * self.minutes - 150):
            timeouts += 1  # it would start over, and hit the limit again. But a late preemption looks the same.
        if timeouts > 1:
            _log(Command(lines[0]), f"It did not finish in {self.minutes} minutes, twice. Raise time_min.")
            lines, timeouts = lines[1:], 0
        self._stop()
        return DelayedSubmission(SlurmTask(lines, self.folder, self.cpus, self.minutes, timeouts)) if lines else None

    def _run(self, job: Command) -> list[str]:
        attempt = Attempt(job)
        if not attempt.begin():
            return []
        sized = {"OMP_NUM_THREADS": str(self.cpus), "DAERM_WORKERS": str(max(self.cpus // 2, 1))}
        # As one stream, since DomainBed prints its errors to stdout.
        streams: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        child = subprocess.Popen(
            job.shell_command, shell=True, env=sized | os.environ, start_new_session=True, **streams
        )
        self._running, last = (child, attempt, time.monotonic()), b""
        for line in child.stdout or ():
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
            last = line.strip() or last
        code = child.wait()
        if code < 0 or code > 128:
            # At a preemption the child may get its signal before we get ours, which requeues the job.
            time.sleep(_SIGNAL_GRACE_SECONDS)
        self._stop()
        return [_log(job, f"exit code {code}: {last.decode(errors='replace')}")] if code and not job.is_done() else []

    def _stop(self) -> None:
        if self._running is not None:
            (child, attempt, _), self._running = self._running, None
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            attempt.end()


def _log(job: Command, error: str) -> str:
    """In the job's own folder, since a task's log holds several jobs."""
    if job.folder:
        with suppress(OSError), (job.folder / LOG_NAME).open("a", encoding="utf-8") as file:
            print(error, file=file)
    return error
