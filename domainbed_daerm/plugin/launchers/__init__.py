"""The `parallel` and `slurm` launchers. DomainBed hands each a list of shell commands."""

import functools
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

from ...method.errors import DaermError


def _launch(name: str, commands: list[str]) -> None:
    from .jobs import Job

    jobs = [Job(command) for command in commands]
    launch: Callable[[list[Job]], None] = import_module(f".{name}", __name__).launch
    try:
        if jobs:
            launch(jobs)
    except DaermError as error:
        for job in jobs:
            job.release()
        raise SystemExit(f"{name} launcher: {error}") from None


def extend(module: ModuleType) -> None:
    for name in ("parallel", "slurm"):
        module.REGISTRY.setdefault(name, functools.partial(_launch, name))  # a fork's own launcher stays
