"""Our entries in DomainBed's table of launchers."""

import functools
import os
from collections.abc import Callable
from types import ModuleType

from ..core.errors import choices_hint

PRUNE_VARIABLE = "DAERM_PRUNE"
Launcher = Callable[[list[str]], None]  # it gets a shell command for each job


def extend(module: ModuleType, preload: Callable[[], None]) -> None:
    """Add `parallel` and `slurm` to DomainBed's `command_launchers`. A fork's own launcher of either name stays.

    `preload` imports DomainBed with the plugin in it, which `parallel` does once for all jobs.
    """
    registry = _Registry(module.REGISTRY)
    for name in ("parallel", "slurm"):
        registry.setdefault(name, functools.partial(_launch, name, preload))
    vars(module)["REGISTRY"] = registry


class _Registry(dict[str, Launcher]):
    """Refuses a launcher that would run the full sweep in spite of DAERM_PRUNE, even one that is added later.

    The sweep looks its launcher up before it makes any folder, so a refusal leaves nothing behind.
    """

    def __getitem__(self, name: str) -> Launcher:
        launcher = super().__getitem__(name)
        is_ours = isinstance(launcher, functools.partial) and launcher.func is _launch
        if _pruning_selection() and not is_ours:
            raise SystemExit(
                f"{PRUNE_VARIABLE} works only with domainbed-daerm's `parallel` and `slurm` launchers, and `{name}` "
                "is neither. Choose one of those, or unset the variable to run the full sweep."
            )
        return launcher


def _pruning_selection() -> str | None:
    """The selection method that the variable names, if it is set."""
    selection = os.environ.get(PRUNE_VARIABLE)
    if not selection:
        return None
    from ..launchers.halving import SELECTIONS

    if selection not in SELECTIONS:
        hint = choices_hint(selection, SELECTIONS)
        raise SystemExit(f"{PRUNE_VARIABLE} must name a selection method or be unset, not {selection!r}. {hint}")
    return selection


def _launch(launcher: str, preload: Callable[[], None], lines: list[str]) -> None:
    # These are imported late, because a sweep that uses another launcher never needs them.
    from ..launchers.launching import launch
    from .sweeps import launch_pruned, sized_commands

    selection = _pruning_selection()
    if selection:
        launch_pruned(launcher, selection, lines, preload)
        return
    jobs = sized_commands(lines)
    needs_domainbed = any(job.is_domainbed_training for job in jobs)
    launch(launcher, jobs, preload=preload if needs_domainbed else None)
