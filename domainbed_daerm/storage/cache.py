"""What is kept only to save time: pretrainings, and the digests of files."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..core.errors import DaermError
from ..core.progress import note, progress
from .files import Lock, cache_folder, cache_is_on, write_text
from .tensors import read_tensors, write_tensors

# The pretraining cache. It only ever saves time: when anything about it fails, the job computes for itself.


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


# Hashes of the content of many files, remembered for as long as none of the files is touched.

_VERSION = 1
_MOST_READ = 50_000  # of more files than this, `images_digest` reads only a sample
_SAMPLE_SIZE = 1000
_SETTLED_NS = 3 * 10**9  # a file that is younger than this could change again without getting a new time stamp


class FileMark(NamedTuple):
    """A file's path, and what changes when the file does."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int
    inode: int


def file_marks(paths: Sequence[str]) -> list[FileMark]:
    """The mark of each file. No file is read."""
    marks = []
    for path in paths:
        try:
            stat = os.stat(path)
        except OSError as error:
            raise DaermError(f"Cannot read {error.filename}: {error.strerror}. Restore the file.") from error
        marks.append(FileMark(os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
    return marks


def files_digest(paths: Sequence[str], content: Callable[[str], bytes], reader: str) -> str:
    """A hash of the files' content, in order. It is remembered in the cache until one of the files is touched.

    Parameters
    ----------
    paths
        The files.
    content
        Gives the bytes that stand for one file.
    reader
        Describes how the files become inputs. It is hashed too.
    """

    def compute() -> str:
        digest = hashlib.sha256(reader.encode())
        with ThreadPoolExecutor(8) as pool:
            file_digests = pool.map(lambda path: hashlib.sha256(content(path)).digest(), paths)
            for file_digest in progress(file_digests, "Hashing images", total=len(paths), leave=False):
                digest.update(file_digest)
        return digest.hexdigest()

    return remembered(paths, reader, compute)


def remembered(paths: Sequence[str], label: str, compute: Callable[[], str]) -> str:
    """The digest that `compute` takes of these files. The cache keeps it under `label` until one of them is touched."""
    marks = file_marks(paths)
    key = hashlib.sha256(json.dumps([_VERSION, label, marks]).encode()).hexdigest()
    known = _recall(key) if cache_is_on() else None
    if known is not None:
        return known

    are_settled = all(time.time_ns() - mark.changed_ns > _SETTLED_NS for mark in marks)
    digest = compute()
    if cache_is_on() and are_settled:
        _remember(key, digest)
    return digest


def _remember(key: str, digest: str) -> None:
    with suppress(DaermError):  # it only saves time
        write_text(_memo_path(key), f"{digest} {_checksum(key, digest)}")


def _recall(key: str) -> str | None:
    """The digest that was remembered under `key`, unless its file is missing or damaged."""
    try:
        digest, checksum = _memo_path(key).read_text().split()
    except (OSError, ValueError):
        return None
    return digest if checksum == _checksum(key, digest) else None


def _memo_path(key: str) -> Path:
    return cache_folder() / f"{key[:32]}.digest"


def _checksum(key: str, digest: str) -> str:
    return hashlib.sha256(f"{key}{digest}".encode()).hexdigest()


def names_digest(paths: Iterable[str], reader: str) -> str:
    """A hash of the files' base names, for files that are too many to read. It may be a seed, but never a cache key."""
    names = [os.path.basename(path) for path in paths]
    return hashlib.sha256(json.dumps([reader, names]).encode()).hexdigest()


def images_digest(paths: Sequence[str]) -> str:
    """A hash that tells whether files were replaced. Of very many, it reads a sample, and the sizes of the rest."""
    if 0 < len(paths) <= _MOST_READ:
        return remembered(paths, "bytes", lambda: _bytes_digest(paths, 1))
    return _bytes_digest(paths, len(paths) // _SAMPLE_SIZE)


def _bytes_digest(paths: Sequence[str], stride: int) -> str:
    digest = hashlib.sha256()
    for number, path in enumerate(progress(paths, "Hashing images", leave=False)):
        with suppress(OSError):  # a file that cannot be read is reported by whoever needs it
            if number % stride == 0:
                digest.update(Path(path).read_bytes())
            else:
                digest.update(f"{os.stat(path).st_size} ".encode())
    return digest.hexdigest()
