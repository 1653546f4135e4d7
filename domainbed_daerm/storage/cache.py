"""The pretraining cache. It only ever saves time: when anything about it fails, the job computes for itself."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torch import Tensor

from ..core.errors import DaermError
from ..core.progress import note
from .home import cache_folder, cache_is_on
from .locks import Lock
from .tensors import read_tensors, write_tensors

HEARTBEAT_SECONDS = 5.0
PATIENCE_SECONDS = 120.0  # longer than NFS keeps a file's attributes cached


def cached(key: str, label: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    if not cache_is_on():
        return compute()
    path = cache_folder() / f"{key[:32]}.safetensors"
    if found := _read(path, key):
        return found
    with turn_to_write(path, "running the same pretraining"):
        if found := _read(path, key):
            return found
        tensors = compute()
        try:
            write_tensors(path, "pretraining", tensors, {"key": key, "label": label})
        except DaermError as error:
            note(f"Going on without caching the pretraining. {error}")
        return tensors


def _read(path: Path, key: str) -> dict[str, Tensor] | None:
    with suppress(DaermError):
        tensors, metadata = read_tensors(path, "pretraining")
        if metadata["key"] == key:
            note(f"Using the cached pretraining {path.stem}.")
            return tensors
    return None


@contextmanager
def turn_to_write(path: Path, work: str) -> Iterator[None]:
    """Wait while another job is at work on this entry, but not for one that is frozen."""
    beat = path.with_suffix(".beat")
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only disk
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = Lock(path.with_suffix(".lock"))
            if _acquire(lock, beat, work):
                stack.callback(lock.release)
                stack.enter_context(_heartbeat(beat))
        yield


def _acquire(lock: Lock, beat: Path, work: str) -> bool:
    # Watches for the time stamp to change, since the clocks of two nodes need not agree.
    seen, deadline, announced = None, time.monotonic() + PATIENCE_SECONDS, False
    while time.monotonic() < deadline:
        if lock.acquire(min(1.0, PATIENCE_SECONDS)):
            return True
        if not announced:
            announced = True
            note(f"Waiting for another job that is {work}.")
        with suppress(FileNotFoundError):
            if (stamp := beat.stat().st_mtime_ns) != seen:
                seen, deadline = stamp, time.monotonic() + PATIENCE_SECONDS
    note("The other job shows no sign of life. Going on here.")
    return False


@contextmanager
def _heartbeat(beat: Path) -> Iterator[None]:
    stop = threading.Event()

    def pulse() -> None:
        while not stop.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                beat.touch()

    thread = threading.Thread(target=pulse, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        with suppress(OSError):
            beat.unlink()
