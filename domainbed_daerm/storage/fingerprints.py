"""Hashes of the content of many files, remembered for as long as none of the files is touched."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ..core.errors import DaermError
from ..core.progress import progress
from .atomic import write_text
from .home import cache_folder, cache_is_on

_VERSION = 1
_MOST_READ = 50_000
_SETTLED_NS = 3 * 10**9  # a file this fresh could change again without a new time stamp


def file_marks(paths: Sequence[str]) -> list[tuple[str, int, int, int, int]]:
    """Each file's path, and what changes when the file does."""
    try:
        stats = [os.stat(path) for path in paths]
    except OSError as error:
        raise DaermError(f"Cannot read {error.filename}: {error.strerror}. Restore the file.") from error
    return [(os.path.abspath(p), s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for p, s in zip(paths, stats)]


def files_digest(paths: Sequence[str], content: Callable[[str], bytes], reader: str) -> str:
    """A hash of `content(path)` for each path in order. `reader` describes how the files become inputs."""
    marks = file_marks(paths)
    name = hashlib.sha256(json.dumps([_VERSION, reader, marks]).encode()).hexdigest()
    memo = cache_folder() / f"{name[:32]}.digest"
    if cache_is_on():
        with suppress(OSError, ValueError):
            known, check = memo.read_text().split()
            if check == _seal(name, known):
                return known
    settled = all(time.time_ns() - changed > _SETTLED_NS for _, _, _, changed, _ in marks)
    digest = hashlib.sha256(reader.encode())
    with ThreadPoolExecutor(8) as pool:
        parts = pool.map(lambda path: hashlib.sha256(content(path)).digest(), paths)
        for part in progress(parts, "Hashing images", total=len(paths), leave=False):
            digest.update(part)
    if cache_is_on() and settled:
        with suppress(DaermError):
            write_text(memo, f"{digest.hexdigest()} {_seal(name, digest.hexdigest())}")
    return digest.hexdigest()


def _seal(name: str, digest: str) -> str:
    return hashlib.sha256(f"{name}{digest}".encode()).hexdigest()


def names_digest(paths: Iterable[str], reader: str) -> str:
    """A stand-in for files too many to read: their base names. Good as a seed, never as a cache key."""
    return hashlib.sha256(json.dumps([reader, [os.path.basename(path) for path in paths]]).encode()).hexdigest()


def bytes_digest(paths: Sequence[str]) -> str:
    """Tells whether files were replaced. Of very many, it reads a sample and takes the sizes of the rest."""
    stride, digest = 1 if len(paths) <= _MOST_READ else len(paths) // 1000, hashlib.sha256()
    for number, path in enumerate(progress(paths, "Hashing images", leave=False)):
        with suppress(OSError):  # reported when it is met
            digest.update(b"%d " % os.stat(path).st_size if number % stride else Path(path).read_bytes())
    return digest.hexdigest()
