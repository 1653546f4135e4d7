"""The start-up hook: registers the plugin as each of DomainBed's modules is imported.

setup.py installs a copy of this file at the top of site-packages, and every Python start runs it.
So it imports nothing but `os` and `sys`, and nothing relative.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_NAMES = "lib.misc lib.fast_data_loader networks algorithms datasets hparams_registry command_launchers"
MODULES = tuple(f"domainbed.{name}" for name in _NAMES.split())


class DaermFinder:
    """Finds nothing itself. It adds one step after the loader that Python would use anyway."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in MODULES:
            return None
        from importlib.util import find_spec

        if find_spec("domainbed_daerm") is None:
            return None  # an editable checkout that has moved
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenRegister(spec.loader)  # type: ignore[assignment]
        return spec


class _ThenRegister:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        from domainbed_daerm.plugin.registration import extend

        extend(module)


def is_installed() -> bool:
    # By name, because the copy in site-packages defines a class of its own.
    return any(type(finder).__name__ == DaermFinder.__name__ for finder in sys.meta_path)


def install() -> None:
    """Safe to call twice, as a virtual environment does."""
    if os.environ.get("DAERM_DISABLE", "").lower() in ("", "0", "false") and not is_installed():
        sys.meta_path.insert(0, DaermFinder())
