"""Adds the plugin to DomainBed's modules, if the checkout fits."""

import functools
from importlib import import_module
from types import ModuleType
from typing import Any

from ..core.errors import DaermError
from .fit import NEEDS, imported_package, misfit, why_unfit
from .hook import MODULES


def register() -> None:
    """Add the algorithms, datasets, settings and launchers to DomainBed.

    The start-up hook does this for you. Call it where the hook cannot run, as under `python -S`.
    """
    try:
        import_module("domainbed")
        if reason := why_unfit(imported_package()):
            raise misfit(reason)
        for name in MODULES:
            extend(import_module(name))
    except ModuleNotFoundError as error:
        if error.name == "domainbed":
            raise DaermError("Cannot import DomainBed. Run from its checkout, or put it on PYTHONPATH.") from error
        raise DaermError(f"DomainBed needs {error.name}. Install this package's [domainbed] extra.") from error


def extend(module: ModuleType) -> None:
    if vars(module).get("_daerm_spec") is module.__spec__:  # a reload brings a new spec, and wipes our changes
        return
    name = module.__name__.removeprefix("domainbed.")
    lacking = [f"{module.__name__} has no {needed}" for needed in NEEDS[name] if not hasattr(module, needed)]
    if reason := why_unfit(imported_package()) or ", ".join(lacking):
        if name == "algorithms" and hasattr(module, "get_algorithm_class"):
            vars(module)["get_algorithm_class"] = _explaining(module.get_algorithm_class, reason)
        return
    # Each is extended by our module of the same name, and those of `lib` by the bridge. Imported only when needed.
    import_module(".bridge" if name.startswith("lib.") else f".{name}", __package__).extend(module)
    vars(module)["_daerm_spec"] = module.__spec__


def _explaining(original: Any, reason: str) -> Any:
    """The one change to a checkout that does not fit: when it lacks one of our algorithms, it says why."""

    @functools.wraps(original)
    def get_algorithm_class(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception:
            from ..method.algorithms.registry import registered

            if any(name in (*args, *kwargs.values()) and name != kind.baseline for name, kind in registered().items()):
                raise misfit(reason) from None
            raise

    return get_algorithm_class
