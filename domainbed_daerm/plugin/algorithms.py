"""Our entries in DomainBed's module of algorithms."""

import functools
from types import ModuleType
from typing import Any

from ..algorithm.base import Algorithm
from ..core.errors import DaermError
from ..variants import registry
from .bridged import Bridged
from .provenance import note_provenance
from .stock import as_the_job_asks


def extend(module: ModuleType) -> None:
    """Add every registered algorithm to `domainbed.algorithms`, now and whenever another is registered."""
    stock_get_class = module.get_algorithm_class
    stock_members = dict(vars(module))

    @functools.cache
    def bridged(kind: Any) -> Any:
        """DomainBed's copy of one of our classes."""
        if issubclass(kind, Bridged):
            return kind
        members = {"name": kind.name, "__module__": module.__name__, "__doc__": kind.__doc__}
        return type(kind)(kind.name, (Bridged, kind, module.Algorithm), members)

    def is_taken(name: str) -> bool:
        return name in stock_members and not _is_ours(stock_members[name])

    def add(kind: Any) -> None:
        is_baseline = kind.name == kind.baseline  # DomainBed has its own ERM, MMD and CORAL
        if is_baseline or is_taken(kind.name):
            return
        vars(module)[kind.name] = bridged(kind)
        if kind.name not in module.ALGORITHMS:
            module.ALGORITHMS.append(kind.name)

    @functools.wraps(stock_get_class)
    def get_algorithm_class(name: str) -> Any:
        ours = registry.registered().get(name)
        if ours and ours.name != ours.baseline and is_taken(name):
            raise DaermError(f"Both DomainBed and {ours.__module__} define {name}. Rename one of them.")
        kind = stock_get_class(name)
        note_provenance(ours if ours and _is_ours(kind) else kind)
        # A subclass of ours may have been put into the module by hand, and is bridged only now.
        return bridged(kind) if _is_ours(kind) else as_the_job_asks(kind)

    vars(module)["get_algorithm_class"] = get_algorithm_class
    registry.listeners.append(add)
    # Ours come first, so that a user's module can import them from DomainBed.
    for kind in registry.registered(extensions=False).values():
        add(kind)
    registry.registered()


def _is_ours(member: object) -> bool:
    return isinstance(member, type) and issubclass(member, Algorithm)
