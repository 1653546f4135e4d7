"""Adds the plugin to DomainBed's modules."""

from importlib import import_module
from types import ModuleType

from ..method.errors import DaermError
from .hook import MODULES

# DomainBed's module -> ours, and the function there that extends it. Imported only when needed.
_EXTENSIONS = {
    "misc": ("bridge", "observe_splits"),
    "fast_data_loader": ("bridge", "observe_loaders"),
    "networks": ("networks", "extend"),
    "algorithms": ("algorithms", "extend"),
    "datasets": ("datasets", "extend"),
    "hparams_registry": ("hparams", "extend"),
    "command_launchers": ("launchers", "extend"),
}


def register() -> None:
    """Add the algorithms, datasets, settings and launchers to DomainBed.

    The start-up hook does this for you. Call it where the hook cannot run, as under `python -S`.
    """
    for name in MODULES:
        try:
            module = import_module(name)
        except ModuleNotFoundError as error:
            if error.name == "domainbed":
                raise DaermError(
                    "Cannot import DomainBed. Run from its checkout, or put that on PYTHONPATH."
                ) from error
            raise DaermError(f"DomainBed needs {error.name}. Install this package's [domainbed] extra.") from error
        extend(module)


def extend(module: ModuleType) -> None:
    if vars(module).get("_daerm_spec") is module.__spec__:  # a reload brings a new spec, and wipes our changes
        return
    ours, function = _EXTENSIONS[module.__name__.rpartition(".")[2]]
    getattr(import_module(f".{ours}", __package__), function)(module)
    vars(module)["_daerm_spec"] = module.__spec__
