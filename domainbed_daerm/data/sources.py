"""Opens DATA: a folder tree, a manifest, lists, an .npz or a name. Every command reads through here."""

import dataclasses
import glob
from collections.abc import Callable, Sequence
from pathlib import Path

from ..core.errors import DaermError
from ..core.progress import note
from ..core.ranks import ALONE, Ranks
from ..settings.declared import Settings
from ..settings.reading import FirstReading, Reading
from ..storage import catalog
from .builders import digits
from .checks.summary import summary
from .checks.task import act_on, findings
from .domains import Dataset
from .images import unreadable
from .readers.arrays import read_arrays
from .readers.folders import read_domain_tree
from .readers.patterns import read_tables
from .splits import HOLDOUT, without_small_domains

# Decoding more images than this before the first step would hold a large job up for hours.
FULL_CHECK_LIMIT = 50_000
_SAMPLE = 500
_PLAIN = Reading()


@dataclasses.dataclass(frozen=True)
class Checking:
    """How `open_dataset` decodes the images ahead. Unless `whole`, past the limit it takes a sample."""

    skip_unreadable: bool = False
    whole: bool = True
    ranks: Ranks = ALONE
    show: Callable[[Dataset], str] | None = summary
    is_stored_next: bool = False  # which decodes them all anyway


def is_named(data: str) -> bool:
    return data == digits.NAME or data in catalog.entries()


def open_checked(
    data: str, settings: Settings, reading: Reading, checking: Checking, holdout: float = HOLDOUT
) -> Dataset:
    """Open it, say what was read, and stop if it is likely another task than was meant."""
    dataset = open_dataset(data, settings, reading, checking, holdout)
    if checking.ranks.rank == 0 and checking.show:
        print(checking.show(dataset), flush=True)
    found = checking.ranks.on_first(lambda: list(findings(dataset)))
    act_on([finding for finding in found if finding[0] or checking.ranks.rank == 0], dataset.reading)
    return dataset


def open_dataset(
    data: str, settings: Settings, reading: Reading = _PLAIN, checking: Checking | None = None, holdout: float = HOLDOUT
) -> Dataset:
    """A name wins over a path of the same spelling; write ./name for the path."""
    if not is_named(data):
        return _open_path(Path(data).expanduser(), settings, reading, checking, set(), holdout)
    if reading.layout or reading.columns or reading.encoding:
        raise DaermError(f"{data} is read as it was added. To read it another way, give its path, or add it again.")
    if data == digits.NAME:
        return digits.rotated_digits(settings)
    entry = catalog.entries()[data]
    stored = FirstReading() if entry.reading is None else Reading(**entry.reading)
    dataset = _open_path(Path(entry.source), settings, stored, checking, set(entry.skipped), HOLDOUT)
    for what, then, now in (("domains", entry.domains, dataset.names), ("classes", entry.classes, dataset.classes)):
        if then and then != now:
            raise DaermError(
                f"The {what} of {data} were {then} when it was added, and are now {now}. "
                "Add it again under a new name, so that results on the two are not mixed."
            )
    dataset = without_small_domains(dataset, holdout) if reading.skip_small_domains else dataset
    return dataclasses.replace(dataset, reading=reading) if reading.allow_suspect else dataset


def _open_path(
    path: Path, settings: Settings, reading: Reading, checking: Checking | None, skipped: set[str], holdout: float
) -> Dataset:
    files = [path] if path.exists() else sorted(Path(found) for found in glob.glob(str(path)) if Path(found).is_file())
    if not files:
        names = ", ".join([digits.NAME, *catalog.entries()])
        raise DaermError(f"There is no file or folder {path}, and no dataset of that name. Known names: {names}.")
    if (reading.columns or reading.encoding) if path.is_dir() else reading.layout:
        raise DaermError(
            f"--layout is for a folder, and --columns and --encoding are for a file. Check them and {path}."
        )
    if path.suffix.lower() == ".npz" and len(files) == 1:
        dataset = read_arrays(files[0], settings, reading)
    else:
        if path.is_dir():
            listing, reading = read_domain_tree(path.absolute(), reading)
        else:
            listing = read_tables(files, reading)
        listing = listing.without(skipped)
        sampled = checking is not None and not checking.whole and len(listing.paths) > FULL_CHECK_LIMIT
        bad = _unreadable(listing.paths, checking, sampled) if checking and not checking.is_stored_next else []
        dataset = dataclasses.replace(listing.without(set(bad)).dataset(settings, by_name=sampled), skipped=bad)
    dataset = dataclasses.replace(dataset, reading=reading)
    return without_small_domains(dataset, holdout) if reading.skip_small_domains else dataset


def _unreadable(paths: Sequence[str], checking: Checking, sampled: bool) -> list[str]:
    if sampled:
        note(
            f"Checking {_SAMPLE} of {len(paths)} images; an unreadable one among the rest will stop the run "
            "when it is met. Pass --check_all_images to check them all first."
        )
    chosen = list(dict.fromkeys(paths[:: len(paths) // _SAMPLE][:_SAMPLE] if sampled else paths))
    return checking.ranks.on_first(lambda: unreadable(chosen, checking.skip_unreadable))
