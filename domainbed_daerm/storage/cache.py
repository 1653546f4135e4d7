"""The pretraining cache. It only ever saves time: when anything about it fails, the job computes for itself."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from ..method.errors import DaermError
from .home import cache_folder, cache_is_on
from .tensors import read_tensors, write_tensors

HEARTBEAT_SECONDS = 5.0
PATIENCE_SECONDS = 120.0  # longer than NFS keeps a file's attributes cached


@dataclass(frozen=True)
class PretrainingCache:
    """Pass one to `DAERM.pretrain`. `label` says in `daerm cache list` what an entry is for."""

    label: str

    def __call__(self, key: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        if not cache_is_on():
            return compute()
        path = cache_folder() / f"{key[:32]}.safetensors"
        found = _read(path, key)
        if found is not None:
            return found
        with _turn_to_write(path):
            found = _read(path, key)
            if found is not None:
                return found
            tensors = compute()
            try:
                write_tensors(path, "pretraining", tensors, {"key": key, "label": self.label})
            except DaermError as error:
                _say(f"Going on without caching the pretraining. {error}")
            return tensors


def _read(path: Path, key: str) -> dict[str, Tensor] | None:
    with suppress(DaermError):
        tensors, about = read_tensors(path, "pretraining")
        if about["key"] == key:
            _say(f"Using the cached pretraining {path.stem}.")
            return tensors
    return None


@contextmanager
def _turn_to_write(path: Path) -> Iterator[None]:
    """Wait while another job is at work on this entry, but not for one that is frozen."""
    beat = path.with_suffix(".beat")
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # a read-only disk, or one without locks
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path.with_suffix(".lock"))
            if _acquire(lock, beat):
                stack.callback(lock.release)
                stack.enter_context(_heartbeat(beat))
        yield


def _acquire(lock: FileLock, beat: Path) -> bool:
    # Watches for the time stamp to change, since the clocks of two nodes need not agree.
    seen, deadline, announced = None, time.monotonic() + PATIENCE_SECONDS, False
    while time.monotonic() < deadline:
        with suppress(Timeout):
            lock.acquire(timeout=min(1.0, PATIENCE_SECONDS))
            return True
        if not announced:
            announced = True
            _say("Waiting for another job that is running the same pretraining.")
        with suppress(FileNotFoundError):
            if (stamp := beat.stat().st_mtime_ns) != seen:
                seen, deadline = stamp, time.monotonic() + PATIENCE_SECONDS
    _say("The other job shows no sign of life. Pretraining here.")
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


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
