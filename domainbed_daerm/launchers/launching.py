"""The way into both launchers."""

from collections.abc import Callable

from ..core.errors import DaermError
from . import parallel, slurm
from .commands import Command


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
            parallel.launch(jobs, preload, whole)
    except DaermError as error:
        for job in jobs:
            job.release()
        raise SystemExit(f"{name} launcher: {error}") from None
