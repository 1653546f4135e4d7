"""List or clear the cached pretrainings, and the images that `fast` has decoded."""

import argparse
import re
import time
from pathlib import Path

from ..core.errors import DaermError
from ..storage.files import cache_folder, cache_is_on

# Only these are removed: DAERM_HOME may be a folder that holds other things.
_CACHE_FILE = re.compile(r"\.?[0-9a-f]{32}\.(safetensors|images|digest|lock|beat)(\..*\.partial)?")
# The other files are locks and remembered digests, which are not worth listing.
_ENTRY_SUFFIXES = (".safetensors", ".images")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("action", choices=("list", "clear"))


def run(args: argparse.Namespace) -> None:
    """List or clear the cache."""
    if args.action == "clear":
        _clear(cache_folder())
    else:
        _list(cache_folder())


def _clear(folder: Path) -> None:
    ours = [path for path in folder.glob("*") if _CACHE_FILE.fullmatch(path.name)]
    for path in ours:
        path.unlink(missing_ok=True)
    entries = [path for path in ours if path.suffix in _ENTRY_SUFFIXES]
    print(f"Removed {len(entries)} entries from {folder}.")


def _list(folder: Path) -> None:
    entries = sorted(path for path in folder.glob("*") if path.suffix in _ENTRY_SUFFIXES)
    for path in entries:
        stat = path.stat()
        written = time.strftime("%Y-%m-%d %H:%M", time.localtime(stat.st_mtime))
        print(f"{path.stem[:12]}  {stat.st_size / 1e6:7.1f} MB  {written}  {_label(path)}")
    state = "on" if cache_is_on() else "off"
    print(f"{len(entries)} entries in {folder}. The pretraining cache is {state}.")


def _label(entry: Path) -> str:
    from ..storage.image_store import describe
    from ..storage.tensors import read_tensors

    if entry.suffix == ".images":
        return describe(entry)
    try:
        _, metadata = read_tensors(entry, "pretraining")
    except DaermError:
        return "damaged; the next job that needs it will replace it"
    return metadata["label"]
