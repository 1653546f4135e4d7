"""The `parallel` and `slurm` launchers. DomainBed hands each a list of shell commands, one per job."""

from importlib import import_module

from ..core.errors import DaermError
from .commands import Command


def launch(name: str, lines: list[str]) -> None:
    jobs = [Command(line) for line in lines]
    try:
        if jobs:
            import_module(f".{name}", __name__).launch(jobs)
    except DaermError as error:
        for job in jobs:
            job.release()
        raise SystemExit(f"{name} launcher: {error}") from None
