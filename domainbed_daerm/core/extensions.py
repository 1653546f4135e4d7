"""Imports the modules in which users register algorithms and adapters of their own."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path

from .errors import DaermError

IMPORT_VARIABLE = "DAERM_IMPORT"
ENTRY_POINTS = "domainbed_daerm.algorithms"

_is_importing = False


def import_extensions() -> None:
    """Import what the entry points and the environment variable name, unless that was done before."""
    global _is_importing
    if _is_importing:  # a module may use a registry while it is being imported
        return
    _is_importing = True
    try:
        _import_once(os.environ.get(IMPORT_VARIABLE, ""))
    finally:
        _is_importing = False


@functools.cache
def _import_once(named_modules: str) -> None:
    loaders: dict[str, Callable[[], object]] = {point.value: point.load for point in entry_points(group=ENTRY_POINTS)}
    for name in map(str.strip, named_modules.split(",")):
        if name:
            loaders[name] = functools.partial(_import, name)
    for name, load in loaders.items():
        try:
            load()
        except Exception as error:  # going on without it could run another algorithm's defaults
            raise DaermError(
                f"Cannot import {name} ({type(error).__name__}: {error}). "
                f"Mend it, or take it out of {IMPORT_VARIABLE} or the entry points {ENTRY_POINTS}."
            ) from error


def _import(name: str) -> None:
    """`name` is the path of a .py file, or the name of a module, which may lie in the current folder."""
    if not name.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        importlib.import_module(name)
        return
    file = Path(name).expanduser()
    sys.path.append(str(file.parent.absolute()))
    module = importlib.import_module(file.stem)
    if not file.samefile(module.__file__ or ""):
        raise ImportError(f"another module is called {file.stem}, so rename the file")
