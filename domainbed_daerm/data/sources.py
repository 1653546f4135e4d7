"""Opens DATA: a folder tree, a manifest, an .npz or a name."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..core.errors import DaermError
from ..core.progress import note
from ..settings.declared import Settings
from ..storage import catalog
from . import digits
from .arrays import read_arrays
from .domains import Dataset
from .folders import read_domain_tree
from .listing import unreadable
from .manifest import read_manifest

# Decoding more images than this before the first step would hold a large job up for hours.
FULL_CHECK_LIMIT = 50_000
_SAMPLE = 500

# Given the paths to check, returns those to leave out.
Check = Callable[[Sequence[str]], list[str]]


def refuse_unreadable(paths: Sequence[str]) -> list[str]:
    return unreadable(paths, skip=False)


def is_named(data: str) -> bool:
    return data == digits.NAME or data in catalog.entries()


def open_dataset(data: str, settings: Settings, check: Check = refuse_unreadable, check_all: bool = True) -> Dataset:
    """A name wins over a path of the same spelling; write ./name for the path."""
    if data == digits.NAME:
        return digits.rotated_digits(settings)
    entry = catalog.entries().get(data)
    if entry is None:
        return _open_path(Path(data).expanduser(), settings, check, check_all, set())
    dataset = _open_path(Path(entry.source), settings, check, check_all, set(entry.skipped))
    if dataset.names != entry.domains:
        raise DaermError(
            f"The domains of {data} were {entry.domains} when it was added, and are now {dataset.names}. "
            "Add it again under a new name, so that results on the two are not mixed."
        )
    return dataset


def _open_path(path: Path, settings: Settings, check: Check, check_all: bool, skipped: set[str]) -> Dataset:
    if not path.exists():
        names = ", ".join([digits.NAME, *catalog.entries()])
        raise DaermError(f"There is no file or folder {path}, and no dataset of that name. Known names: {names}.")
    if path.suffix.lower() == ".npz":
        return read_arrays(path, settings)
    listing = (read_domain_tree(path.absolute()) if path.is_dir() else read_manifest(path)).without(skipped)
    sampled = not check_all and len(listing.paths) > FULL_CHECK_LIMIT
    if sampled:
        note(
            f"Checking {_SAMPLE} of {len(listing.paths)} images; an unreadable one among the rest will stop the run "
            "when it is met. Pass --check_all_images to check them all first."
        )
    paths = listing.paths[:: len(listing.paths) // _SAMPLE][:_SAMPLE] if sampled else listing.paths
    return listing.without(set(check(paths))).dataset(settings, by_name=sampled)
