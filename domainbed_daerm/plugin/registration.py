"""Adds the plugin to DomainBed's modules."""

from importlib import import_module
from types import ModuleType

from ..core.errors import DaermError
from .hook import MODULES


def register() -> None:
    """Add the algorithms, datasets, settings and launchers to DomainBed.

    The start-up hook does this for you. Call it where the hook cannot run, as under `python -S`.
    """
    for name in MODULES:
        try:
            module = import_module(name)
        except ModuleNotFoundError as error:
            if error.name == "domainbed":
                raise DaermError("Cannot import DomainBed. Run from its checkout, or put it on PYTHONPATH.") from error
            raise DaermError(f"DomainBed needs {error.name}. Install this package's [domainbed] extra.") from error
        extend(module)


def extend(module: ModuleType) -> None:
    if vars(module).get("_daerm_spec") is module.__spec__:  # a reload brings a new spec, and wipes our changes
        return
    # Each is extended by our module of the same name, and those of `lib` by the bridge. Imported only when needed.
    ours = ".bridge" if ".lib." in module.__name__ else module.__name__.removeprefix("domainbed")
    import_module(ours, __package__).extend(module)
    vars(module)["_daerm_spec"] = module.__spec__
