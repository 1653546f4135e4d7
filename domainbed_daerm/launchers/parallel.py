"""The `parallel` launcher: hands the jobs to a scheduler process and waits for it.

Jobs are forked from the scheduler, so imports are paid once. It is a new process because a fork of the
caller could inherit its threads or CUDA state, and hang.
"""

import json
import os
import subprocess
import sys

from ..core.errors import DaermError
from .commands import Command


def launch(jobs: list[Command]) -> None:
    if not hasattr(os, "fork"):
        raise DaermError("It needs Linux or macOS. Use --command_launcher local.")
    request = json.dumps({"commands": [job.line for job in jobs], "path": sys.path, "parent": os.getpid()})
    command = [sys.executable, "-m", f"{__package__}.scheduler"]
    sys.stdout.flush()
    # In a session of its own, so that one Ctrl-C reaches it once, from here.
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as scheduler:
        try:
            scheduler.communicate(request)
        except KeyboardInterrupt:
            scheduler.terminate()
            scheduler.wait()
            raise SystemExit(130) from None
    if scheduler.returncode:
        raise SystemExit(1)
