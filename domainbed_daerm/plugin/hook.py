"""The start-up hook: registers the plugin as each of DomainBed's modules is imported.

setup.py installs a copy of this file at the top of site-packages, and every Python start runs it.
So it imports nothing but `os` and `sys`, and nothing relative.
"""

import os
import sys

TYPE_CHECKING = False  # importing it from `typing` would slow every start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

MODULES = (
    "domainbed.lib.misc",
    "domainbed.lib.fast_data_loader",
    "domainbed.networks",
    "domainbed.algorithms",
    "domainbed.datasets",
    "domainbed.hparams_registry",
    "domainbed.command_launchers",
)


class DaermFinder:
    """Finds nothing itself. It adds one step after the loader that Python would use anyway."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        """For one of `MODULES`, Python's own spec with a loader that also registers the plugin."""
        if name not in MODULES:
            return None
        from importlib.util import find_spec

        if find_spec("domainbed_daerm") is None:
            return None  # the package was installed as an editable checkout, which has since moved
        spec = self._usual_spec(name, path, target)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenRegister(spec.loader)  # type: ignore[assignment]
        return spec

    def _usual_spec(self, name: str, path: "Any", target: "Any") -> "ModuleSpec | None":
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                return spec
        return None


class _ThenRegister:
    """A loader that acts as the one it wraps, and extends the module once that has run."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        from domainbed_daerm.plugin.registration import extend

        extend(module)


def is_installed() -> bool:
    """Whether this process has the hook."""
    # Finders are compared by name, because the copy of this file in site-packages defines a class of its own.
    return any(type(finder).__name__ == DaermFinder.__name__ for finder in sys.meta_path)


def install() -> None:
    """Add the hook, unless DAERM_DISABLE is set. It is safe to call this twice, as a virtual environment does."""
    is_disabled = os.environ.get("DAERM_DISABLE", "").lower() not in ("", "0", "false")
    if not is_disabled and not is_installed():
        sys.meta_path.insert(0, DaermFinder())
