"""A lock that ends with its holder, however that dies."""

import errno
import sys
from pathlib import Path

from filelock import FileLock, Timeout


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
