"""List or clear the cached pretrainings, and the images that `fast` has decoded."""

import argparse
import re
import time
from contextlib import suppress

from ..core.errors import DaermError
from ..storage.home import cache_folder, cache_is_on

# Only these are removed: DAERM_HOME may be a folder that holds other things.
_CACHE_FILE = re.compile(r"\.?[0-9a-f]{32}\.(safetensors|images|digest|lock|beat)(\..*\.partial)?")
_ENTRIES = (".safetensors", ".images")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("list", "clear"))


def run(args: argparse.Namespace) -> None:
    folder = cache_folder()
    if args.action == "clear":
        ours = [path for path in folder.glob("*") if _CACHE_FILE.fullmatch(path.name)]
        for path in ours:
            path.unlink(missing_ok=True)
        print(f"Removed {sum(path.suffix in _ENTRIES for path in ours)} entries from {folder}.")
        return

    from ..storage.image_store import describe
    from ..storage.tensors import read_tensors

    paths = sorted(path for path in folder.glob("*") if path.suffix in _ENTRIES)
    for path in paths:
        label, stat = "damaged; the next job that needs it will replace it", path.stat()
        with suppress(DaermError):
            label = describe(path) if path.suffix == ".images" else read_tensors(path, "pretraining")[1]["label"]
        written = time.strftime("%Y-%m-%d %H:%M", time.localtime(stat.st_mtime))
        print(f"{path.stem[:12]}  {stat.st_size / 1e6:7.1f} MB  {written}  {label}")
    print(f"{len(paths)} entries in {folder}. The pretraining cache is {'on' if cache_is_on() else 'off'}.")
