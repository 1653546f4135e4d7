"""The one registry of algorithms. Both drivers, `load`, the launchers and the report read it."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterable
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ...core.errors import DaermError, choices_hint
from ...settings.validation import Setting, reject_near_misses, validated

if TYPE_CHECKING:
    from .erm import ERM

Kind = TypeVar("Kind", bound="type[ERM]")
IMPORT_VARIABLE, ENTRY_POINTS = "DAERM_IMPORT", "domainbed_daerm.algorithms"
_LOOKALIKES = {"weight_decay_d", "weight_decay_g", "vit_dropout"}  # DomainBed's own keys that look like typos of ours
_registered: dict[str, "type[ERM]"] = {}
listeners: list[Callable[["type[ERM]"], None]] = []  # are told of each class that is registered from now on


def register_algorithm(kind: Kind) -> Kind:
    """A class decorator. The class becomes known by its name to DomainBed, `daerm train`, `load` and the report."""
    if not isinstance(kind, type) or not hasattr(kind, "stated_defaults"):
        raise DaermError(f"{kind!r} cannot be registered. Derive it from DAERM, DAMMD, DACORAL, DAERMPlus or DAMatch.")
    known = _registered.get(kind.name, kind)
    if known.__module__ != kind.__module__:  # the same module may be reloaded
        raise DaermError(f"{known.__module__} already has an algorithm {kind.name}. Give yours another name.")
    for pretrained in (True, False):
        validated(kind.stated_defaults(pretrained), kind.declared(), f"setting among the defaults of {kind.name}:")
    _registered[kind.name] = kind
    for listener in listeners:
        listener(kind)
    return kind


def registered(extensions: bool = True) -> dict[str, "type[ERM]"]:
    if extensions:
        _import_extensions(os.environ.get(IMPORT_VARIABLE, ""))
    return dict(_registered)


def find_algorithm(name: str) -> "type[ERM]":
    kinds = registered()
    if name not in kinds:
        raise DaermError(
            f"Unknown algorithm {name!r}. {choices_hint(name, kinds)} "
            f"If it is registered by a module of yours, name that in {IMPORT_VARIABLE}."
        )
    return kinds[name]


def all_settings() -> dict[str, Setting]:
    return {name: setting for kind in registered().values() for name, setting in kind.declared().items()}


def reject_typos(keys: Iterable[str], names: Collection[str]) -> None:
    """Near misses of `names`. One --hparams serves a whole sweep, so any algorithm's settings pass."""
    reject_near_misses(set(keys) - set(names) - all_settings().keys() - _LOOKALIKES, names)


_importing = False


def _import_extensions(modules: str) -> None:
    global _importing
    if not _importing:  # a module may use the registry while it is being imported
        _importing = True
        try:
            _import_once(modules)
        finally:
            _importing = False


@functools.cache
def _import_once(modules: str) -> None:
    loaders: dict[str, Callable[[], Any]] = {point.value: point.load for point in entry_points(group=ENTRY_POINTS)}
    loaders |= {name: functools.partial(_import, name) for name in map(str.strip, modules.split(",")) if name}
    for name, load in loaders.items():
        try:
            load()
        except Exception as error:  # going on without it could run another algorithm's defaults
            raise DaermError(
                f"Cannot import {name} ({type(error).__name__}: {error}). "
                f"Mend it, or take it out of {IMPORT_VARIABLE} or the entry points {ENTRY_POINTS}."
            ) from error


def _import(name: str) -> None:
    """A module's name, which may lie in the current folder, or the path of a .py file."""
    file = Path(name).expanduser() if name.endswith(".py") else None
    sys.path.append(str(file.parent.absolute() if file else Path.cwd()))
    module = importlib.import_module(file.stem if file else name)
    if file and not file.samefile(module.__file__ or ""):
        raise ImportError(f"another module is called {file.stem}, so rename the file")
