"""Our entries in DomainBed's table of launchers."""

import functools
import pkgutil
from types import ModuleType


def _launch(name: str, commands: list[str]) -> None:
    # By name, as an entry point would be: the launchers build on the plugin, and a job never needs them.
    pkgutil.resolve_name("domainbed_daerm.launchers:launch")(name, commands)


def extend(module: ModuleType) -> None:
    for name in ("parallel", "slurm"):
        module.REGISTRY.setdefault(name, functools.partial(_launch, name))  # a fork's own launcher stays
