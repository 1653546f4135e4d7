"""What runs on a compute node. submitit's CommandFunction would neither stop its child nor requeue."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from .commands import Command

_SIGNAL_GRACE_SECONDS = 10


class SlurmTask:
    def __init__(self, command: str, folder: str, cpus: int) -> None:
        self.command, self.folder, self.cpus = command, folder, cpus
        self._child: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        os.chdir(self.folder)
        job = Command(self.command)
        if job.is_done():
            return
        job.set_partial_records_aside()
        sized = {"OMP_NUM_THREADS": str(self.cpus), "DAERM_WORKERS": str(max(self.cpus // 2, 1))}
        self._child = subprocess.Popen(
            job.shell_command,
            shell=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,  # as one stream, since DomainBed prints its errors to stdout
            env={**sized, **os.environ},
            start_new_session=True,
        )
        last = b""
        for line in self._child.stdout or ():
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
            last = line.strip() or last
        code = self._child.wait()
        self._stop_child()
        if code < 0 or code > 128:
            # At a preemption the child may get its signal before we get ours, which requeues the job.
            time.sleep(_SIGNAL_GRACE_SECONDS)
        if code and not job.is_done():
            raise RuntimeError(f"exit code {code}: {last.decode(errors='replace')}")

    def checkpoint(self) -> Any:
        """submitit calls this at a preemption or time limit, then requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        self._stop_child()
        return DelayedSubmission(SlurmTask(self.command, self.folder, self.cpus))

    def _stop_child(self) -> None:
        if self._child is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
        Command(self.command).set_partial_records_aside()
