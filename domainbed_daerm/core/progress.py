"""Notes, and progress bars that stay readable in a log file."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_silenced = False


def silence_progress() -> None:
    """For a process whose parent shows the progress."""
    global _silenced
    _silenced = True


def progress(items: Iterable[Any] | None, label: str, *, show: bool = True, **options: Any) -> tqdm:
    """A bar on stderr. It appears once the work has taken a moment, and seldom redraws in a log."""
    pause = 0.2 if _is_live() else 15
    hidden = _silenced or not show
    return tqdm(items, desc=label, disable=hidden, mininterval=pause, maxinterval=60, delay=min(pause, 2), **options)


def _is_live() -> bool:
    return getattr(sys.stderr, "isatty", lambda: False)()  # DomainBed's replacement stream has no isatty


def say(message: str) -> None:
    """A line on stdout, above any bar. In a log, redrawing the bar would only clutter it."""
    (tqdm.write if _is_live() else print)(message)
    sys.stdout.flush()


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
