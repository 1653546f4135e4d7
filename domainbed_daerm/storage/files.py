"""Where files are kept, and how they are written and locked."""

import errno
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from ..core.errors import DaermError

# Where the cache and added datasets live.

_throwaway_folder: ContextVar[Path | None] = ContextVar("throwaway_folder", default=None)


def home() -> Path:
    """The folder that DAERM_HOME names, or ~/.daerm."""
    return Path(os.environ.get("DAERM_HOME") or "~/.daerm").expanduser().absolute()


def cache_folder() -> Path:
    """The folder of cached pretrainings, image stores and remembered digests."""
    return _throwaway_folder.get() or home() / "cache"


@contextmanager
def throwaway_cache() -> Iterator[None]:
    """In this block the cache is an empty temporary folder, which is removed afterwards."""
    with tempfile.TemporaryDirectory(prefix="daerm-", ignore_cleanup_errors=True) as folder:
        token = _throwaway_folder.set(Path(folder))
        try:
            yield
        finally:
            _throwaway_folder.reset(token)


def cache_is_on() -> bool:
    """Whether pretrainings and digests are cached. DAERM_CACHE=0 turns that off."""
    value = os.environ.get("DAERM_CACHE", "1")
    return value.strip().lower() not in ("0", "off", "false", "no")


# Files appear whole or not at all.

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path to write to. It replaces `path` if the block ends without an error."""
    # The name is cut to leave room for the rest, and the random part keeps two writers of one file apart.
    random_part = uuid.uuid4().hex[:8]
    scratch = path.with_name(f".{path.name[:100]}.{random_part}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise DaermError(f"Cannot write {path}: {error.strerror or error}. Free space, or write elsewhere.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_bytes(path, text.encode(errors="surrogateescape"))  # file names need not be valid UTF-8


# A lock that ends with its holder, however that dies.


class Lock:
    """A lock on the file `path`, between processes.

    Where the file system has no `flock`, it excludes nobody. There filelock would let the file's existence be the
    lock, and the file of a holder that was killed would block all others for ever.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path)

    def acquire(self, seconds: float) -> bool:
        """Wait up to `seconds` for the lock, and say whether the caller may go on."""
        try:
            if _has_flock(self.path):
                self._lock.acquire(timeout=seconds)
        except Timeout:
            return False
        return True

    def release(self) -> None:
        """Let go of the lock, if this object holds it."""
        self._lock.release(force=True)


def _has_flock(path: Path) -> bool:
    """Whether the file system under `path` has locks that end with their process. Trying is the way to tell."""
    if sys.platform == "win32":
        return True
    import fcntl

    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_held_by_another = error.errno in (errno.EAGAIN, errno.EACCES)
            return is_held_by_another
    return True
