"""Notes, and progress bars that stay readable in a log file."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_silenced = False


def silence_progress() -> None:
    """Hide all of this process's bars from now on. That suits a process whose parent shows the progress."""
    global _silenced
    _silenced = True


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
    seconds_between_redraws = 0.2 if _is_terminal() else 15
    return tqdm(
        items,
        desc=label,
        disable=_silenced or not show,
        mininterval=seconds_between_redraws,
        maxinterval=60,
        delay=min(seconds_between_redraws, 2),
        **options,
    )


def _is_terminal() -> bool:
    # DomainBed replaces the stream with one that has no `isatty`.
    return hasattr(sys.stderr, "isatty") and sys.stderr.isatty()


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
