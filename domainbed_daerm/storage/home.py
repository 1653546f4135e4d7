"""Where the cache and added datasets live."""

import os
from pathlib import Path


def home() -> Path:
    """The folder that DAERM_HOME names, or ~/.daerm."""
    return Path(os.environ.get("DAERM_HOME") or "~/.daerm").expanduser().absolute()


def cache_folder() -> Path:
    """The folder of cached pretrainings, image stores and remembered digests."""
    return home() / "cache"


def cache_is_on() -> bool:
    """Whether pretrainings and digests are cached. DAERM_CACHE=0 turns that off."""
    value = os.environ.get("DAERM_CACHE", "1")
    return value.strip().lower() not in ("0", "off", "false", "no")
