"""The one registry of algorithms. Both drivers, `load`, the launchers and the report read it."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from ..algorithm.base import Algorithm
from ..core.errors import DaermError, choices_hint
from ..core.extensions import IMPORT_VARIABLE, import_extensions
from ..settings.validation import Setting, reject_near_misses, validated

AlgorithmClass = TypeVar("AlgorithmClass", bound=type[Algorithm])

# DomainBed's own keys that look like typos of ours.
_LOOKALIKES = {"weight_decay_d", "weight_decay_g", "vit_dropout"}
_NOT_EDITED = ("domainbed_daerm", "torch", "builtins", "abc")  # their versions are recorded
_registered: dict[str, type[Algorithm]] = {}
# Each of these is told of every class that is registered from now on.
listeners: list[Callable[[type[Algorithm]], None]] = []


def register_algorithm(kind: AlgorithmClass) -> AlgorithmClass:
    """A class decorator that makes an algorithm known by its name to DomainBed, `daerm train`, `load` and the report.

    Parameters
    ----------
    kind : type
        A subclass of `ERM`, or of one of the adaptive algorithms.

    Returns
    -------
    type
        The same class.

    Examples
    --------
    >>> from domainbed_daerm import ERM, register_algorithm
    >>> @register_algorithm
    ... class SmallLogits(ERM):
    ...     def extra_losses(self, outputs):
    ...         return {"size": (0.01, outputs.logits.square().mean())}
    >>> SmallLogits.name, SmallLogits.baseline
    ('SmallLogits', 'ERM')
    """
    if not isinstance(kind, type) or not issubclass(kind, Algorithm):
        raise DaermError(f"{kind!r} cannot be registered. Derive it from ERM, DAERM or another of our algorithms.")
    namesake = _registered.get(kind.name, kind)
    if namesake.__module__ != kind.__module__:  # the same module may be reloaded
        raise DaermError(f"{namesake.__module__} already has an algorithm {kind.name}. Give yours another name.")
    for pretrained in (True, False):
        validated(kind.stated_defaults(pretrained), kind.declared(), f"setting among the defaults of {kind.name}:")
    _registered[kind.name] = kind
    for listener in listeners:
        listener(kind)
    return kind


def registered(extensions: bool = True) -> dict[str, type[Algorithm]]:
    """The algorithms by name. With `extensions`, the modules that register users' own are imported first."""
    if extensions:
        import_extensions()
    return dict(_registered)


def find_algorithm(name: str) -> type[Algorithm]:
    """The algorithm of this name, or an error that suggests one."""
    algorithms = registered()
    if name not in algorithms:
        raise DaermError(
            f"Unknown algorithm {name!r}. {choices_hint(name, algorithms)} "
            f"If it is registered by a module of yours, name that in {IMPORT_VARIABLE}."
        )
    return algorithms[name]


def all_settings() -> dict[str, Setting]:
    """Every setting that any registered algorithm takes."""
    return {name: setting for kind in registered().values() for name, setting in kind.declared().items()}


def reject_typos(keys: Iterable[str], names: Collection[str]) -> None:
    """Stop at a key that is nearly one of `names`. One --hparams serves a whole sweep, so any algorithm's pass."""
    unknown = set(keys) - set(names) - all_settings().keys() - _LOOKALIKES
    reject_near_misses(unknown, names)


def about_algorithm(kind: type) -> dict[str, str | None]:
    """What a run records of its algorithm's class, since the report may not be able to import that."""
    name = getattr(kind, "name", kind.__name__)
    baseline = getattr(kind, "baseline", name)
    return {"name": name, "baseline": None if baseline == name else baseline, "code": _code_digest(kind)}


def _code_digest(kind: type) -> str | None:
    """A hash of a user's classes and of the functions beside them. Comments and layout do not change it.

    It is None for our own algorithms, and where the source is not at hand.
    """
    parts: list[Any] = []
    for ancestor in kind.__mro__:
        package = ancestor.__module__.partition(".")[0]
        if package in _NOT_EDITED:
            continue
        parts.append(ancestor)
        if package != "domainbed":  # there, a function mostly serves some other algorithm
            functions = inspect.getmembers(inspect.getmodule(ancestor), inspect.isfunction)
            parts += [function for _, function in functions if function.__module__ == ancestor.__module__]
    trees = []
    for part in parts:
        with suppress(OSError, TypeError, SyntaxError):  # as for a class that was typed at a prompt
            trees.append(ast.dump(ast.parse(textwrap.dedent(inspect.getsource(part)))))
    return hashlib.sha256("".join(trees).encode()).hexdigest() if trees else None
