"""The one exception for faults that a user can fix, and the phrases from which its messages are made."""

import difflib
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_MOST_CHOICES = 100
LESS_MEMORY = "Lower batch_size, proto_batch_size or image_size, or in `daerm train` set domains_per_step."


class DaermError(ValueError):
    """Bad input, settings or environment.

    The `daerm` command prints such an error without a traceback, and exits with code 2.

    Parameters
    ----------
    message : str
        Names the cause and the fix.

    Examples
    --------
    >>> import domainbed_daerm as daerm
    >>> try:
    ...     daerm.load("no-such-run")
    ... except daerm.DaermError as error:
    ...     print(error)
    There is no model no-such-run. ...
    """


def warn(message: str) -> None:
    """Issue a warning that points at whoever called the calling function."""
    warnings.warn(message, stacklevel=3)


def _as_keyword(name: str, value: object) -> str:
    return f"`{name}`" if value is None else f"{name}={value!r}"


# How the interface that is in use writes an option. The command line sets its own way.
option_spelling: ContextVar[Callable[[str, object], str]] = ContextVar("option_spelling", default=_as_keyword)


def option(name: str, value: object = None) -> str:
    """An option, with or without a value, as a message should name it to this user."""
    return option_spelling.get()(name, value)


def refuse_later_version(version: int, newest: int, what: object) -> None:
    """Stop if something stored, which a message calls `what`, has a format that this release does not know."""
    if version > newest:
        raise DaermError(f"{what} has a format version from a later release. Upgrade domainbed-daerm.")


def choices_hint(word: str, valid: Iterable[str]) -> str:
    """The sentence that follows "Unknown X.": it suggests the valid name closest to `word`, or lists them all."""
    names = list(valid)
    close = difflib.get_close_matches(word, names, n=1, cutoff=0.75)
    if close:
        return f"Did you mean {close[0]!r}?"
    more = f", and {len(names) - _MOST_CHOICES} more" if len(names) > _MOST_CHOICES else ""
    return f"Choose from: {', '.join(names[:_MOST_CHOICES])}{more}."


def listed(items: list[str], limit: int = 20) -> str:
    """The first `limit` items for a message, each on an indented line of its own."""
    lines = items[:limit]
    if len(items) > limit:
        lines.append(f"... and {len(items) - limit} more")
    return "".join(f"\n  {line}" for line in lines)


def few(names: Collection[str] | list[int], limit: int = 5) -> str:
    """The first `limit` names for a sentence, quoted. A set is sorted first, so that the message does not vary."""
    ordered = sorted(names) if isinstance(names, set) else list(names)
    shown = ", ".join(repr(name) for name in ordered[:limit])
    if len(ordered) > limit:
        return f"{shown} and {len(ordered) - limit} more"
    return shown


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """Turn running out of memory in this block into a DaermError that names the settings to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator and a loader's workers raise a plain RuntimeError, which only its text gives away.
        is_about_memory = isinstance(error, MemoryError) or re.search("out of memory|(can't|to) allocate", str(error))
        if not is_about_memory:
            raise
        cause = str(error)[:200].strip()
        raise DaermError(f"There is not enough memory ({cause}). {LESS_MEMORY}") from None
