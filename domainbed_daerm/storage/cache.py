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
    """The tensors that are stored under `key`, or else the result of `compute()`, which is then stored.

    Parameters
    ----------
    key
        A hexadecimal digest of everything on which the result depends.
    label
        What `daerm cache list` shows for the entry.
    compute
        Does the work. Of several jobs that want the same entry, one calls this and the others wait.
    """
    if not cache_is_on():
        return compute()
    path = cache_folder() / f"{key[:32]}.safetensors"
    tensors = _read(path, key)
    if tensors:
        return tensors

    with turn_to_write(path, "running the same pretraining"):
        tensors = _read(path, key)  # another job may have written it while this one waited
        if tensors:
            return tensors
        tensors = compute()
        try:
            write_tensors(path, "pretraining", tensors, {"key": key, "label": label})
        except DaermError as error:
            note(f"Going on without caching the pretraining. {error}")
        return tensors


def _read(path: Path, key: str) -> dict[str, Tensor] | None:
    """The entry, or None if it is missing, damaged or for another key."""
    try:
        tensors, metadata = read_tensors(path, "pretraining")
    except DaermError:
        return None
    if metadata["key"] != key:
        return None
    note(f"Using the cached pretraining of the prototypes, {path.stem}.")
    return tensors


@contextmanager
def turn_to_write(path: Path, work: str) -> Iterator[None]:
    """Wait while another job is at work on the entry `path`, then keep the others waiting during this block.

    The holder shows that it is alive by touching a heartbeat file, so nobody waits long for a job that is frozen.
    `work` completes the note "Waiting for another job that is ...".
    """
    heartbeat_file = path.with_suffix(".beat")
    with ExitStack() as stack:
        with suppress(OSError):  # on a read-only disk, the block runs without a lock
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = Lock(path.with_suffix(".lock"))
            if _acquire(lock, heartbeat_file, work):
                stack.callback(lock.release)
                stack.enter_context(_heartbeat(heartbeat_file))
        yield


def _acquire(lock: Lock, heartbeat_file: Path, work: str) -> bool:
    """Wait for `lock` as long as its holder's heartbeat goes on. False means that the heartbeat has stopped."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    last_stamp = None
    has_announced = False
    while time.monotonic() < deadline:
        if lock.acquire(min(1.0, PATIENCE_SECONDS)):
            return True
        if not has_announced:
            note(f"Waiting for another job that is {work}.")
            has_announced = True
        with suppress(FileNotFoundError):
            # The clocks of two nodes need not agree, so only a change of the time stamp counts, and not its age.
            stamp = heartbeat_file.stat().st_mtime_ns
            if stamp != last_stamp:
                last_stamp = stamp
                deadline = time.monotonic() + PATIENCE_SECONDS
    note("The other job shows no sign of life. Going on here.")
    return False


@contextmanager
def _heartbeat(file: Path) -> Iterator[None]:
    """Touch `file` every few seconds during this block, and remove it afterwards."""
    stop = threading.Event()

    def pulse() -> None:
        while not stop.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                file.touch()

    thread = threading.Thread(target=pulse, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        with suppress(OSError):
            file.unlink()
