"""An algorithm's baseline, and a digest of its code by which runs from before and after an edit are told apart."""

import ast
import hashlib
import inspect
import textwrap
from contextlib import suppress
from typing import Any

_NOT_EDITED = ("domainbed_daerm", "torch", "builtins", "abc")  # their versions are recorded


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
