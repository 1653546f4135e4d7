"""Domain-adaptive domain generalization (Dubey et al., CVPR 2021) as a plugin for DomainBed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"
__all__ = [
    "DACORAL",
    "DAERM",
    "DAMMD",
    "ERM",
    "Adapter",
    "DAClassifier",
    "DAControl",
    "DAERMPlus",
    "DAMatch",
    "DaermError",
    "Setting",
    "adapt",
    "compare",
    "coral_penalty",
    "fit",
    "load",
    "mmd_penalty",
    "register",
    "register_adapter",
    "register_algorithm",
]

if TYPE_CHECKING:
    from .adapters.any_module import adapt
    from .adapters.base import Adapter, register_adapter
    from .comparing import compare
    from .core.errors import DaermError
    from .estimator import DAClassifier
    from .model import load
    from .paper.penalties import coral_penalty, mmd_penalty
    from .plugin.registration import register
    from .settings.validation import Setting
    from .training.fitting import fit
    from .variants.daerm import DACORAL, DAERM, DAMMD, DAControl, DAERMPlus, DAMatch
    from .variants.erm import ERM
    from .variants.registry import register_algorithm

# The module of each name that is not an algorithm's.
_HOMES = {
    "Adapter": ".adapters.base",
    "DAClassifier": ".estimator",
    "DaermError": ".core.errors",
    "Setting": ".settings.validation",
    "adapt": ".adapters.any_module",
    "compare": ".comparing",
    "coral_penalty": ".paper.penalties",
    "fit": ".training.fitting",
    "load": ".model",
    "mmd_penalty": ".paper.penalties",
    "register": ".plugin.registration",
    "register_adapter": ".adapters.base",
}


def __getattr__(name: str) -> Any:
    # Names are imported at their first use, so that `daerm --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = import_module(_HOMES.get(name, ".variants"), __name__)
    return getattr(home, name)
