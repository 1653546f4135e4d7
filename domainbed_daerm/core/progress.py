"""Notes, and progress bars that stay readable in a log file."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

_is_hidden = ContextVar("is_hidden", default=False)


@contextmanager
def progress_hidden(hidden: bool) -> Iterator[None]:
    """If `hidden`, hide the bars that are made in this block."""
    token = _is_hidden.set(hidden or _is_hidden.get())
    try:
        yield
    finally:
        _is_hidden.reset(token)


def progress(items: Iterable[Any] | None, label: str, *, show: bool = True, **options: Any) -> tqdm:
    """A bar on stderr. It appears once the work has taken a moment, and seldom redraws in a log.

    Parameters
    ----------
    items
        What to iterate over, or None for a bar that is moved with `update`.
    label
        The words before the bar.
    show
        False hides the bar.
    **options
        tqdm's own, such as `total`.
    """
    seconds_between_redraws = 0.2 if _is_terminal() or _is_notebook() else 15
    if _is_notebook():
        options["position"] = 0  # a notebook cannot move the cursor up, so a bar within a bar takes the same line
    return tqdm(
        items,
        desc=label,
        miniters=1,  # or after a quick stretch, as when work resumes, tqdm would wait for as many items again
        disable=_is_hidden.get() or not show,
        mininterval=seconds_between_redraws,
        maxinterval=60,
        delay=min(seconds_between_redraws, 2),
        **options,
    )


def _is_terminal() -> bool:
    # DomainBed replaces the stream with one that has no `isatty`.
    return hasattr(sys.stderr, "isatty") and sys.stderr.isatty()


def _is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def say(message: str) -> None:
    """Print a line on stdout. In a terminal it goes above any bar; in a log, redrawing the bar would be clutter."""
    if _is_terminal():
        tqdm.write(message)
    else:
        print(message)
    sys.stdout.flush()


def note(message: str) -> None:
    """Print a line on stderr."""
    print(message, file=sys.stderr, flush=True)
