"""Where the cache and added datasets live."""

import os
from pathlib import Path


def home() -> Path:
    return Path(os.environ.get("DAERM_HOME") or "~/.daerm").expanduser().absolute()


def cache_folder() -> Path:
    return home() / "cache"


def cache_is_on() -> bool:
    return os.environ.get("DAERM_CACHE", "1").strip().lower() not in ("0", "off", "false", "no")
