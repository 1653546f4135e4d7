"""The `parallel` launcher: hands the jobs to a scheduler process and waits for it.

Jobs are forked from the scheduler, so imports are paid once. It is a new process because a fork of the
caller could inherit its threads or CUDA state, and hang.
"""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Callable

from ..core.errors import DaermError
from .commands import Command
from .failures import JobsFailed
from .request import SOME_JOBS_FAILED, Request

_INTERRUPTED = 130  # the shell's exit code for Ctrl-C


def launch(jobs: list[Command], preload: Callable[[], None] | None = None, whole: list[Command] | None = None) -> None:
    """Run the jobs on this machine, and exit non-zero if any fails. See `launching.launch` for the parameters."""
    if not hasattr(os, "fork"):
        raise DaermError("It needs Linux or macOS. Use --command_launcher local.")
    preload_name = f"{preload.__module__}:{preload.__name__}" if preload else None
    request = Request(jobs, [str(folder) for folder in sys.path], os.getpid(), preload_name, whole)
    command = [sys.executable, "-m", f"{__package__}.scheduler_process"]
    sys.stdout.flush()
    # The scheduler gets a session of its own, so that one Ctrl-C reaches it once, from here.
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as scheduler:
        try:
            scheduler.communicate(json.dumps(dataclasses.asdict(request)))
        except KeyboardInterrupt:
            scheduler.terminate()
            scheduler.wait()
            raise SystemExit(_INTERRUPTED) from None
    if scheduler.returncode == SOME_JOBS_FAILED:
        raise JobsFailed(1)  # the scheduler has listed them
    if scheduler.returncode != 0:
        raise SystemExit(1)
