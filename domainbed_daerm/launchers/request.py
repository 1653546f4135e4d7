"""What the `parallel` launcher sends to its scheduler process, as JSON."""

from dataclasses import dataclass

from .commands import Command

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
