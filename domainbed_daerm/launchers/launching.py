"""The way into both launchers."""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from ..core.errors import DaermError
from . import slurm
from .commands import Command, JobsFailed

# The way into both launchers.


def launch(
    name: str, jobs: list[Command], preload: Callable[[], None] | None = None, whole: list[Command] | None = None
) -> None:
    """Run or submit the jobs, and exit with a message if that fails.

    Parameters
    ----------
    name
        "parallel" or "slurm".
    jobs
        The commands, with what each needs.
    preload
        A module-level function that imports what all jobs use. `parallel` calls it once, before it forks them.
    whole
        All jobs of the sweep, if `jobs` are one of its rounds. `slurm` then waits for them, and `parallel` gives each
        the threads and loader workers that it has in the whole sweep, since those change its records.
    """
    if not jobs:
        return
    try:
        if name == "slurm":
            slurm.launch(jobs, must_wait=whole is not None)
        else:
            launch_here(jobs, preload, whole)
    except DaermError as error:
        for job in jobs:
            job.release()
        raise SystemExit(f"{name} launcher: {error}") from None


# What the `parallel` launcher sends to its scheduler process, as JSON.

SOME_JOBS_FAILED = 3  # the scheduler's exit code for that


@dataclass(frozen=True)
class Request:
    """The jobs, and what the scheduler takes over from the process that launches them.

    Attributes
    ----------
    import_path
        That process's `sys.path`.
    parent
        Its id. The scheduler stops when it is gone.
    preload
        The caller's function that imports what all jobs use, as "module:name".
    whole
        The jobs for which the machine is divided, if those are more than `jobs`.
    """

    jobs: list[Command]
    import_path: list[str]
    parent: int
    preload: str | None = None
    whole: list[Command] | None = None


# The `parallel` launcher: hands the jobs to a scheduler process and waits for it.
#
# Jobs are forked from the scheduler, so imports are paid once. It is a new process because a fork of the
# caller could inherit its threads or CUDA state, and hang.

_INTERRUPTED = 130  # the shell's exit code for Ctrl-C


def launch_here(
    jobs: list[Command], preload: Callable[[], None] | None = None, whole: list[Command] | None = None
) -> None:
    """Run the jobs on this machine, and exit non-zero if any fails. See `launch` for the parameters."""
    if not hasattr(os, "fork"):
        raise DaermError("It needs Linux or macOS. Use --command_launcher local.")
    preload_name = f"{preload.__module__}:{preload.__name__}" if preload else None
    request = Request(jobs, [str(folder) for folder in sys.path], os.getpid(), preload_name, whole)
    command = [sys.executable, "-m", f"{__package__}.scheduler"]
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
