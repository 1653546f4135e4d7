"""Opens DATA: a folder tree, a manifest, lists, a table, an .npz or a name. Every command reads through here."""

import dataclasses
import glob
from collections.abc import Callable, Sequence
from pathlib import Path

from ..core.errors import DaermError, option
from ..core.progress import note
from ..core.ranks import current_ranks
from ..settings.declared import Settings
from ..settings.reading import Reading
from ..storage import catalog
from . import digits
from .checks import Finding, act_on, array_findings, findings
from .columns import Columns
from .dataset import Dataset
from .images import even_sample, unreadable
from .readers.arrays import read_arrays
from .readers.folders import read_domain_tree
from .readers.formats import is_parquet
from .readers.frames import dataset_of_table, listing_of
from .readers.listing import Listing, refuse_misplaced
from .readers.tables import read_tables
from .splits import HOLDOUT, without_small_domains
from .summary import summary

# Decoding more images than this before the first step would hold a large job up for hours.
FULL_CHECK_LIMIT = 50_000
_SAMPLE = 500
_PLAIN = Reading()
_OPTIONS_FOR_PATHS = ("layout", "columns", "drop", "na_values", "encoding", "splits", "root")


@dataclasses.dataclass(frozen=True)
class Checking:
    """How data is checked when it is opened.

    Parameters
    ----------
    skip_unreadable
        Leave out the images that cannot be decoded, and do not stop.
    whole
        Decode every image. Otherwise, past FULL_CHECK_LIMIT, only a sample is decoded.
    show
        Gives the text that is printed about the data. None prints nothing.
    is_stored_next
        The images go into a store next, which decodes them all anyway.
    is_for_scoring
        A trained model is only scored on the data, so it need name no domain, and may have a single class.
    columns
        Those of the table that that model was trained on. A table is then read as having these.
    skips_unlabelled
        Pass over a table's rows that have no label, and do not stop.
    """

    skip_unreadable: bool = False
    whole: bool = True
    show: Callable[[Dataset], str] | None = summary
    is_stored_next: bool = False
    is_for_scoring: bool = False
    columns: Columns | None = None
    skips_unlabelled: bool = False


def is_named(data: str) -> bool:
    """Whether DATA is the name of the built-in dataset or of an added one."""
    return data == digits.NAME or data in catalog.entries()


def open_checked(
    data: str, settings: Settings, reading: Reading, checking: Checking, holdout: float = HOLDOUT
) -> Dataset:
    """As `open_dataset`, and then say what was read, and stop if it is likely another task than was meant."""
    dataset = open_dataset(data, settings, reading, checking, holdout)
    check(dataset, settings, checking)
    return dataset


def check(dataset: Dataset, settings: Settings, checking: Checking) -> None:
    """Say what the dataset holds, and stop if it is likely another task than was meant."""

    def all_findings() -> list[Finding]:
        if checking.is_for_scoring:
            return list(findings(dataset, is_for_scoring=True))
        return [*findings(dataset), *array_findings(dataset, settings)]

    is_first_process = current_ranks().is_first
    if is_first_process and checking.show:
        print(checking.show(dataset), flush=True)
    found = current_ranks().on_first(all_findings)
    if not is_first_process:  # Every process must stop, but one is enough to warn.
        found = [finding for finding in found if finding.stops]
    act_on(found, dataset.reading)


def open_dataset(
    data: str, settings: Settings, reading: Reading = _PLAIN, checking: Checking | None = None, holdout: float = HOLDOUT
) -> Dataset:
    """Read DATA in any of its forms.

    Parameters
    ----------
    data
        A path, a pattern or a name. A name wins over a path of the same spelling, for which one writes ./name.
    settings
        These decide the size and the normalisation of images.
    reading
        How to read a path or pattern. A name is read as it was added.
    checking
        How to decode the images ahead. With None, they are not.
    holdout
        The share of a domain in its `out` split, which decides whether it is too small.
    """
    if not is_named(data):
        return _open_path(Path(data).expanduser(), settings, reading, checking, set(), holdout)
    if any(getattr(reading, option) for option in _OPTIONS_FOR_PATHS):
        raise DaermError(f"{data} is read as it was added. To read it another way, give its path, or add it again.")
    if data == digits.NAME:
        return digits.rotated_digits(settings)

    dataset = _open_added(catalog.entries()[data], settings, checking)
    if reading.skip_small_domains:
        dataset = without_small_domains(dataset, holdout)
    if reading.allow_suspect:
        dataset = dataclasses.replace(dataset, reading=dataclasses.replace(dataset.reading, allow_suspect=True))
    return dataset


def _open_added(entry: catalog.Entry, settings: Settings, checking: Checking | None) -> Dataset:
    dataset = _open_path(Path(entry.source), settings, Reading(**entry.reading), checking, set(entry.skipped), HOLDOUT)
    _refuse_changed(entry.name, "domains", entry.domains, dataset.names)
    _refuse_changed(entry.name, "classes", entry.classes, dataset.classes)
    return dataset


def _refuse_changed(name: str, what: str, then: list[str], now: list[str]) -> None:
    if then and then != now:
        raise DaermError(
            f"The {what} of {name} were {then} when it was added, and are now {now}. "
            "Add it again under a new name, so that results on the two are not mixed."
        )


def _open_path(
    path: Path, settings: Settings, reading: Reading, checking: Checking | None, skipped: set[str], holdout: float
) -> Dataset:
    files = _files_at(path)
    refuse_options_of_other_forms(path, reading)
    needs_domain = checking is None or not checking.is_for_scoring
    if path.suffix.lower() == ".npz" and len(files) == 1:
        dataset = read_arrays(files[0], settings, reading, needs_domain)
    elif _is_image_folder(path):
        listing, reading = read_domain_tree(path.absolute(), reading)
        dataset = dataset_of_readable(listing.without(skipped), settings, checking)
    else:
        dataset = _dataset_of_tables(files, settings, reading, checking, skipped)

    dataset = dataclasses.replace(dataset, reading=reading)
    if reading.skip_small_domains:
        return without_small_domains(dataset, holdout)
    return dataset


def _dataset_of_tables(
    files: list[Path], settings: Settings, reading: Reading, checking: Checking | None, skipped: set[str]
) -> Dataset:
    known = checking.columns if checking else None
    table = read_tables(files, reading, checking is None or not checking.is_for_scoring, known)
    if checking is not None and checking.skips_unlabelled:
        table = table.with_a_label()
    if not table.is_manifest:
        return dataset_of_table(table, reading, known)
    _refuse_options_of_features(files[0], reading)
    if checking is not None:
        refuse_misplaced(table.roles["path"].tolist(), files[0], reading)
    listing = listing_of(table, reading)
    return dataset_of_readable(listing.without(skipped), settings, checking)


def _is_image_folder(path: Path) -> bool:
    return path.is_dir() and not is_parquet(path)


def _files_at(path: Path) -> list[Path]:
    """The path itself if it exists, and otherwise the files that it matches as a pattern."""
    if path.exists():
        return [path]
    matches = [Path(match) for match in glob.glob(str(path))]
    files = sorted(match for match in matches if match.is_file())
    if not files:
        names = ", ".join([digits.NAME, *catalog.entries()])
        raise DaermError(f"There is no file or folder {path}, and no dataset of that name. Known names: {names}.")
    return files


def refuse_options_of_other_forms(path: Path, reading: Reading) -> None:
    """Stop on an option that cannot apply to this form of DATA, and would otherwise be ignored."""
    is_folder = _is_image_folder(path)
    if is_folder or path.suffix.lower() == ".npz":
        if reading.root:
            raise DaermError(
                f"{option('root')} is for the paths in a manifest or list, and {path} is neither. Leave it out."
            )
        _refuse_options_of_features(path, reading)
    options_for_files = reading.columns or reading.encoding
    misplaced = options_for_files if is_folder else reading.layout
    if misplaced:
        raise DaermError(
            f"{option('layout')} is for a folder, and {option('columns')} and {option('encoding')} are for a file. "
            f"Check them and {path}."
        )


def _refuse_options_of_features(path: Path, reading: Reading) -> None:
    if reading.drop or reading.na_values:
        raise DaermError(
            f"{option('drop' if reading.drop else 'na_values')} is for a table of features, "
            f"and {path} is not read as one. "
            "Leave it out. If a table has a column such as `file` that names no images, drop that."
        )


def dataset_of_readable(listing: Listing, settings: Settings, checking: Checking | None) -> Dataset:
    """The listing as a dataset, once its images have been decoded as `checking` says."""
    if checking is None:
        return listing.dataset(settings)
    is_sampled = not checking.whole and len(listing.paths) > FULL_CHECK_LIMIT
    skipped = [] if checking.is_stored_next else _unreadable(listing.paths, checking, is_sampled)
    dataset = listing.without(set(skipped)).dataset(settings, by_name=is_sampled)
    return dataclasses.replace(dataset, skipped=skipped)


def _unreadable(paths: Sequence[str], checking: Checking, is_sampled: bool) -> list[str]:
    if is_sampled:
        note(
            f"Checking {_SAMPLE} of {len(paths)} images; an unreadable one among the rest will stop the run "
            f"when it is met. Pass {option('check_all_images', True)} to check them all first."
        )
        paths = even_sample(paths, _SAMPLE)[:_SAMPLE]
    distinct = list(dict.fromkeys(paths))
    return current_ranks().on_first(lambda: unreadable(distinct, checking.skip_unreadable))
