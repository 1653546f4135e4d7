"""The one exception for faults that a user can fix."""

import difflib
import warnings
from collections.abc import Iterable


class DaermError(ValueError):
    """Bad input, settings or environment. The message names the cause and the fix."""


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def choices_hint(word: str, valid: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the closest valid name, or all of them."""
    names = list(valid)
    close = difflib.get_close_matches(word, names, n=1, cutoff=0.75)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."


def listed(items: list[str], limit: int = 20) -> str:
    """An indented list for a message."""
    lines = items[:limit] + ([f"... and {len(items) - limit} more"] if len(items) > limit else [])
    return "".join(f"\n  {line}" for line in lines)
