"""The pretraining cache. It only ever saves time: when anything about it fails, the job computes for itself."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from ..core.errors import DaermError
from ..core.progress import note
from .home import cache_folder, cache_is_on
from .locks import Lock
from .tensors import read_tensors, write_tensors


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

    A job that dies gives its turn up. `work` completes the note "Waiting for another job that is ...".
    """
    lock = Lock(path.with_suffix(".lock"))
    with suppress(OSError):  # on a read-only disk, the block runs without a lock
        path.parent.mkdir(parents=True, exist_ok=True)
        if not lock.acquire(1):
            note(f"Waiting for another job that is {work}.")
            lock.acquire(math.inf)
    try:
        yield
    finally:
        lock.release()
