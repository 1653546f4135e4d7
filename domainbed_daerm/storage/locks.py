"""A lock that ends with its holder, however that dies."""

import errno
import sys
from pathlib import Path

from filelock import FileLock, Timeout


class Lock:
    """Where the file system has no `flock`, it excludes nobody.

    There filelock would let a file's existence be the lock, and a killed holder's would block all others for ever.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, FileLock(path)

    def acquire(self, seconds: float) -> bool:
        try:
            if _has_flock(self.path):
                self._lock.acquire(timeout=seconds)
        except Timeout:
            return False
        return True

    def release(self) -> None:
        self._lock.release(force=True)


def _has_flock(path: Path) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in (errno.EAGAIN, errno.EACCES)  # somebody holds it
    return True
