"""Our entries in DomainBed's table of launchers."""

import functools
from collections.abc import Callable
from types import ModuleType


def extend(module: ModuleType, register: Callable[[], None]) -> None:
    """Add `parallel` and `slurm` to DomainBed's `command_launchers`. A fork's own launcher of either name stays.

    `register` imports DomainBed with the plugin in it, which `parallel` does once for all jobs.
    """
    for name in ("parallel", "slurm"):
        module.REGISTRY.setdefault(name, functools.partial(_launch, name, register))


def _launch(launcher: str, register: Callable[[], None], lines: list[str]) -> None:
    """DomainBed's sweep gives `lines`, which has a shell command for each job."""
    # These are imported late, because a sweep that uses another launcher never needs them.
    from ..launchers.launching import launch
    from .sizing import sized_commands

    jobs = sized_commands(lines)
    needs_domainbed = any(job.is_domainbed_training for job in jobs)
    launch(launcher, jobs, preload=register if needs_domainbed else None)
