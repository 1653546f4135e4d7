"""Adds the plugin to DomainBed's modules, if the checkout fits."""

import functools
import os
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from ..core.errors import DaermError
from . import command_launchers
from .fit import NEEDS, imported_package, misfit, why_unfit, words


def register() -> None:
    """Add the algorithms, datasets, settings and launchers to DomainBed.

    The start-up hook does this for you. Call it where the hook cannot run, as under `python -S`. It takes no
    parameters, and calling it again changes nothing.

    Raises
    ------
    DaermError
        If DomainBed cannot be imported, or is a fork that the plugin does not fit.

    Examples
    --------
    In DomainBed's folder, or with that folder on PYTHONPATH:

    >>> import domainbed_daerm as daerm
    >>> daerm.register()
    >>> from domainbed import algorithms
    >>> "DAERM" in algorithms.ALGORITHMS
    True
    """
    try:
        import_module("domainbed")
        reason = why_unfit(imported_package())
        if reason:
            raise misfit(reason)
        for name in NEEDS:
            extend(import_module(f"domainbed.{name}"))
    except ModuleNotFoundError as error:
        if error.name == "domainbed":
            raise DaermError("Cannot import DomainBed. Run from its checkout, or put it on PYTHONPATH.") from error
        raise DaermError(f"DomainBed needs {error.name}. Install this package's [domainbed] extra.") from error


def prepare_for_jobs() -> None:
    """Do what every job would repeat, in the process from which the `parallel` launcher forks them."""
    register()
    words(imported_package(), *NEEDS)


def extend(module: ModuleType) -> None:
    """Add the plugin's part to one of DomainBed's modules, which has just been imported."""
    # The module is marked with its spec, because a reload wipes our changes and brings a new spec.
    if vars(module).get("_daerm_spec") is module.__spec__:
        return
    name = module.__name__.removeprefix("domainbed.")

    reason = why_unfit(imported_package())
    if not reason:  # the source may hide a lack, as behind a star import
        lacking = [needed for needed in NEEDS[name] if not hasattr(module, needed)]
        reason = ", ".join(f"{module.__name__} has no {needed}" for needed in lacking)
    if reason:
        if name == "command_launchers" and os.environ.get(command_launchers.PRUNE_VARIABLE):
            raise SystemExit(f"DAERM_PRUNE cannot work on this DomainBed checkout: {reason}. Unset it.")
        if name == "algorithms" and hasattr(module, "get_algorithm_class"):
            vars(module)["get_algorithm_class"] = _explaining(module.get_algorithm_class, reason)
        return

    # The bridge extends the modules of `lib`, and each other one is extended by our module of the same name.
    # Ours is imported only now, so that a process pays only for the parts of DomainBed that it uses.
    if name == "command_launchers":
        command_launchers.extend(module, prepare_for_jobs)
    else:
        our_name = "bridge" if name.startswith("lib.") else name
        import_module(f".{our_name}", __package__).extend(module)
    vars(module)["_daerm_spec"] = module.__spec__


def _explaining(original: Callable[..., type], reason: str) -> Callable[..., type]:
    """The one change to a checkout that does not fit: when it lacks one of our algorithms, it says why."""

    @functools.wraps(original)
    def get_algorithm_class(*args: Any, **kwargs: Any) -> type:
        try:
            return original(*args, **kwargs)
        except Exception:
            from ..variants.registry import registered

            arguments = [*args, *kwargs.values()]  # a fork may have renamed the parameter
            for name, algorithm in registered().items():
                if name in arguments and name != algorithm.baseline:
                    raise misfit(reason) from None
            raise

    return get_algorithm_class
