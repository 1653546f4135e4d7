"""The one exception for faults that a user can fix."""

import difflib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

LESS_MEMORY = "Lower batch_size, proto_batch_size or image_size, or in `daerm train` set domains_per_step."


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


def few(names: Collection[str], limit: int = 5) -> str:
    """Some names for a sentence. Those of a set come sorted."""
    items = sorted(names) if isinstance(names, set) else list(names)
    return ", ".join(map(repr, items[:limit])) + (f" and {len(items) - limit} more" if len(items) > limit else "")


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # the CPU's allocator, and a loader's worker, raise plain ones
        if not isinstance(error, MemoryError) and not re.search("out of memory|(can't|to) allocate", str(error)):
            raise
        raise DaermError(f"There is not enough memory ({str(error)[:200].strip()}). {LESS_MEMORY}") from None
