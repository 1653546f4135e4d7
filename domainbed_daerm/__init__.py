"""Domain-adaptive domain generalization (Dubey et al., CVPR 2021) as a plugin for DomainBed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = ["DACORAL", "DAERM", "DAMMD", "DAERMPlus", "DaermError", "Setting", "load", "register", "register_algorithm"]
__all__ += ["DAMatch", "coral_penalty", "mmd_penalty"]

if TYPE_CHECKING:
    from .core.errors import DaermError
    from .method.algorithms import DACORAL, DAERM, DAMMD, DAERMPlus, DAMatch, register_algorithm
    from .method.penalties import coral_penalty, mmd_penalty
    from .model import load
    from .plugin.registration import register
    from .settings.validation import Setting

_HOMES = {"DaermError": ".core.errors", "Setting": ".settings.validation", "register": ".plugin.registration"}
_HOMES |= {"load": ".model", "coral_penalty": ".method.penalties", "mmd_penalty": ".method.penalties"}


def __getattr__(name: str) -> Any:
    # Lazy, so that `daerm --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, ".method.algorithms"), __name__), name)
