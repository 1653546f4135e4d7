"""Where the cache and added datasets live."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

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
