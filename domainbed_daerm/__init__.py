"""Domain-adaptive domain generalization (Dubey et al., CVPR 2021) as a plugin for DomainBed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["DACORAL", "DAERM", "DAMMD", "DAERMPlus", "DaermError", "coral_penalty", "load", "mmd_penalty", "register"]

if TYPE_CHECKING:
    from .method.algorithms import DACORAL, DAERM, DAMMD, DAERMPlus
    from .method.errors import DaermError
    from .method.penalties import coral_penalty, mmd_penalty
    from .model import load
    from .plugin.registration import register

_HOMES = {
    **dict.fromkeys(["DACORAL", "DAERM", "DAMMD", "DAERMPlus"], ".method.algorithms"),
    **dict.fromkeys(["coral_penalty", "mmd_penalty"], ".method.penalties"),
    "DaermError": ".method.errors",
    "load": ".model",
    "register": ".plugin.registration",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `daerm --help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
