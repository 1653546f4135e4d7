"""Lists of labelled image files, and where the files that they name lie."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from ...core.errors import DaermError, option
from ...networks.choice import is_large, shape_for_files
from ...settings.declared import Settings
from ...settings.reading import Reading
from ..dataset import Dataset, domains_of
from ..images import EXTENSIONS, ImageFiles, usual_side
from ..names import ordered, split_in, tidy
from ..preprocessing import Preprocessing
from .cells import Origin

# A list of labelled image files, as folders, manifests and lists give it, and its conversion to a dataset.

LABEL_SEPARATOR = "|"
_COLUMNS = ("paths", "labels", "domains", "splits", "subjects")


@dataclass
class Listing:
    """Columns with one entry for each image.

    Parameters
    ----------
    paths, labels, domains
        Each image's file, and the names of its class and its domain.
    splits
        TRAIN, VAL or TEST. It is empty unless the data fixes the splits.
    subjects
        The number of each image's subject. It is empty unless the data names those.
    has_sets
        Whether a label may be several, joined by LABEL_SEPARATOR.
    """

    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    domains: list[str] = field(default_factory=list)
    splits: list[int] = field(default_factory=list)
    subjects: list[int] = field(default_factory=list)
    has_sets: bool = False

    def without(self, unwanted: set[str]) -> "Listing":
        """The listing without the rows of the `unwanted` paths, which must leave every domain some."""
        if not unwanted:
            return self
        is_kept = [path not in unwanted for path in self.paths]
        kept = Listing(has_sets=self.has_sets)
        for column in _COLUMNS:
            getattr(kept, column).extend(itertools.compress(getattr(self, column), is_kept))
        emptied = set(self.domains) - set(kept.domains)
        if emptied:
            raise DaermError(f"No image of domain {min(emptied)!r} can be read. Repair its files, or remove it.")
        return kept

    def dataset(self, settings: Settings, by_name: bool = False) -> Dataset:
        """The images as a dataset, with the size that `settings` gives them. `by_name` is that of `ImageFiles`."""
        shape = shape_for_files(settings, lambda: usual_side(self.paths))
        preprocessing = Preprocessing.of(shape, settings)
        augment = settings.data_augmentation and is_large(shape)
        images = ImageFiles(self.paths, preprocessing, augment, by_name)
        classes, labels = self._numbered_labels()
        names = ordered(self.domains)
        env_of = {name: env for env, name in enumerate(names)}
        envs = np.array([env_of[name] for name in self.domains])
        splits = np.array(self.splits, dtype=np.int8) if self.splits else None
        subjects = np.array(self.subjects) if self.subjects else None
        domains = domains_of(names, envs, images, labels, splits, subjects)
        return Dataset(domains, classes, shape, preprocessing)

    def _numbered_labels(self) -> tuple[list[str], np.ndarray]:
        """The classes, and the labels as a Domain holds them. Each distinct cell is parsed just once."""
        cells = list(set(self.labels))
        label_sets = [self._labels_in(cell) for cell in cells]
        classes = ordered(itertools.chain.from_iterable(label_sets))
        number_of_class = {name: number for number, name in enumerate(classes)}

        widest = max(len(names) for names in label_sets)
        numbers_by_cell = np.full((len(cells), widest), -1, dtype=np.int32)
        for place, names in enumerate(label_sets):
            numbers_by_cell[place, : len(names)] = [number_of_class[name] for name in names]

        place_of_cell = {cell: place for place, cell in enumerate(cells)}
        labels = numbers_by_cell[[place_of_cell[cell] for cell in self.labels]]
        return classes, (labels[:, 0] if widest == 1 else labels)

    def _labels_in(self, cell: str) -> list[str]:
        names = cell.split(LABEL_SEPARATOR) if self.has_sets else [cell]
        return sorted({tidy(name) for name in names} - {""})


# Turns the paths that a manifest or list has into this machine's.

_SEPARATOR = re.compile(r"[\\/]")
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:[\\/]|\\\\")  # a drive or a network share
_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")


class Locator:
    """A function from a path as it is written to the file's path here.

    Parameters
    ----------
    folder
        Where relative paths start.
    cut
        How many leading parts of each path are another machine's, and are dropped.
    """

    def __init__(self, folder: Path, cut: int = 0) -> None:
        self.folder = os.path.realpath(folder)  # With links resolved, ".." means what it does on disk.
        self.cut = cut

    @classmethod
    def fitting(cls, folder: Path, example: str) -> "Locator":
        """The locator that finds the path `example` of a list in `folder`, or else the plain one.

        Published lists lie beside the images or a level away, and often begin with their author's folders.
        """
        parts = len(_SEPARATOR.split(example))
        most_cut = max(parts - 3, 0)  # The domain, the class and the file's name always stay.
        for cut in range(most_cut + 1):
            for start in (folder, folder / "..", folder / "images"):
                locator = cls(start, cut)
                if os.path.exists(locator(example)):
                    return locator
        return cls(folder)

    def __call__(self, written: str) -> str:
        if self.cut:
            written = _SEPARATOR.split(written, maxsplit=self.cut)[-1]
        as_written = self._from_folder(written)
        # A plain path has only one spelling. Not asking the disk about it keeps a million rows quick.
        is_plain = written.isascii() and "\\" not in written and written[1:2] != ":"
        if is_plain or os.path.exists(as_written):
            return as_written

        candidates = [self._from_folder(spelling) for spelling in _other_spellings(written)]
        for candidate in candidates:
            if os.path.exists(candidate):
                return candidate
        # The file is missing, and this is the path by which the error will name it.
        return as_written if _WINDOWS_ROOT.match(written) else candidates[0]

    def _from_folder(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.folder, path))


def _other_spellings(written: str) -> list[str]:
    parts = written.replace("\\", "/").split("/")
    if _WINDOWS_ROOT.match(written):
        # C:\photos\a\b.jpg was written on another machine, so we look for its tails here, the longest first.
        tails = ["/".join(parts[start:]).lstrip("/") for start in range(1, len(parts))]
    else:
        tails = ["/".join(parts)]
    spellings = []
    for tail in tails:
        spellings.append(unicodedata.normalize("NFC", tail))
        spellings.append(unicodedata.normalize("NFD", tail))
    # `write_csv` writes the bytes of a name that are not UTF-8 as \xe9, and Python holds them as surrogates.
    spellings.append(_ESCAPED_BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), written))
    return spellings


def refuse_misplaced(paths: Sequence[str], file: Path, reading: Reading) -> None:
    """Stop if none of the `paths` that were located for `file` exists, since they then start from another folder."""
    if not paths or any(os.path.exists(path) for path in paths):
        return
    written = os.path.relpath(paths[0], os.path.realpath(reading.start_of_paths(file)))
    here = file.absolute().parent
    nearby = [here, *sorted(here.glob("*/")), here.parent]
    fitting = [folder for folder in nearby if os.path.isfile(folder / written)]
    example = str(fitting[0]) if fitting else "DIR"
    raise DaermError(
        f"None of the {len(paths)} images that {file} names is there; the first would be {paths[0]}. "
        f"Name the folder from which its paths start, with {option('root', example)}\n"
        f"If it is a table of features, pass {option('columns', 'path=')} or leave that column out with "
        f"{option('drop', 'NAME')}"
    )


# Lists of `path label` lines, as DomainNet and Office-Home have them: a file for each domain and split.

_LINE = re.compile(r'"?(?P<path>.*?\.\w{3,4})"?[ \t]+"?(?P<label>\S+?)"?')


def is_list(text: str) -> bool:
    """Whether the first line that says anything is an image's path and a label."""
    _, first_line = next(_numbered_lines(text[:10_000]), (0, ""))
    match = _LINE.fullmatch(first_line)
    return match is not None and os.path.splitext(match["path"])[1].lower() in EXTENSIONS


def read_list(text: str, file: Path, reading: Reading) -> tuple[pd.DataFrame, Origin]:
    """The columns `path` and `label`, from the `text` of `file`."""
    if reading.splits:
        raise DaermError(
            f"{option('splits')} is for a split column or level, and the list {file} has none. Leave it out."
        )
    rows = []
    lines = []
    locate = None
    for number, line in _numbered_lines(text):
        match = _LINE.fullmatch(line)
        if match is None:
            raise DaermError(f"{file}, line {number} is not an image's path, a space and a label. Mend it.")
        if locate is None:
            locate = Locator.fitting(reading.start_of_paths(file), match["path"])
        rows.append((locate(match["path"]), match["label"]))
        lines.append(number)
    return pd.DataFrame(rows, columns=["path", "label"], dtype=object), Origin.of_lines(file, lines)


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments."""
    for number, line in enumerate(text.splitlines(), start=1):
        line = line.strip()
        if line and not line.startswith("#"):
            yield number, line


def domains_by_image_folder(listing: Listing) -> list[str]:
    """The folders just below the one that holds all images, unless they are classes or splits. Then that one."""
    top = os.path.commonpath(list({os.path.dirname(path) for path in listing.paths}))
    subfolders = []
    labels_in = defaultdict(set)
    for path, label in zip(listing.paths, listing.labels):
        below_top = path[len(top) + 1 :]
        subfolder = below_top.partition(os.sep)[0] if os.sep in below_top else ""
        subfolders.append(subfolder)
        labels_in[subfolder].add(label)

    are_classes = all(len(labels) == 1 for labels in labels_in.values())
    are_splits = split_in(min(labels_in)).split is not None
    if "" in labels_in or are_classes or are_splits:
        return [tidy(os.path.basename(top))] * len(subfolders)
    return [tidy(subfolder) for subfolder in subfolders]


def refuse_renumbered(listing: Listing) -> None:
    """Stop if lists that were made one by one give the same class folder different numbers."""
    folders = (os.path.basename(os.path.dirname(path)) for path in listing.paths)
    triples = set(zip(listing.domains, folders, listing.labels))
    domain_folders = {(domain, folder) for domain, folder, _ in triples}
    domain_labels = {(domain, label) for domain, _, label in triples}
    # The folders are classes only if, within each domain, they and the labels pair off one to one.
    if not len(domain_folders) == len(domain_labels) == len(triples):
        return

    first_seen: dict[str, tuple[str, str]] = {}
    for domain, folder, label in sorted(triples):
        first_domain, first_label = first_seen.setdefault(folder, (domain, label))
        if label != first_label:
            raise DaermError(
                f"The folder {folder!r} is class {first_label} in {first_domain!r} and class {label} in {domain!r}. "
                "Number the lists alike, or give the folder of images in their place."
            )
