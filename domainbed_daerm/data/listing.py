"""A list of labelled image files, as folders and manifests give it, and its conversion to a dataset."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.errors import DaermError, listed
from ..core.progress import note
from ..networks.choice import is_large, shape_for_files
from ..settings.declared import Settings
from .domains import Dataset, Domain, ordered
from .files import ImageFiles
from .images import find_unreadable, usual_side
from .preprocessing import Preprocessing


@dataclass
class Listing:
    """One entry per image in each list. `is_train` is empty unless the data fixes its own split."""

    paths: list[str] = field(default_factory=list)
    labels: list[tuple[str, ...]] = field(default_factory=list)
    domains: list[str] = field(default_factory=list)
    is_train: list[bool] = field(default_factory=list)

    def without(self, unwanted: set[str]) -> "Listing":
        if not unwanted:
            return self
        columns: tuple[list[Any], ...] = (self.paths, self.labels, self.domains, self.is_train)
        kept = Listing(*([v for v, path in zip(column, self.paths) if path not in unwanted] for column in columns))
        if emptied := set(self.domains) - set(kept.domains):
            raise DaermError(f"No image of domain {min(emptied)!r} can be read. Repair its files, or remove it.")
        return kept

    def dataset(self, settings: Settings, by_name: bool = False) -> Dataset:
        classes = ordered(name for names in set(self.labels) for name in names)
        _note_lookalikes(classes)
        preprocessing = Preprocessing.of(shape_for_files(settings, lambda: usual_side(self.paths)), settings)
        augment = settings.data_augmentation and is_large(preprocessing.image)
        files = ImageFiles(self.paths, preprocessing, augment, by_name)
        labels, is_train = _numbered(self.labels, classes), np.array(self.is_train) if self.is_train else None
        members = defaultdict(list)
        for row, name in enumerate(self.domains):
            members[name].append(row)
        _note_lookalikes(list(members))
        domains = []
        for name in ordered(members):
            rows = np.array(members[name])
            domains.append(Domain(name, files.take(rows), labels[rows], None if is_train is None else is_train[rows]))
        return Dataset(domains, classes, preprocessing.image, preprocessing)


def tidy(name: str) -> str:
    """One spelling for a name: macOS stores accents decomposed, other systems do not."""
    return unicodedata.normalize("NFC", name.strip())


def unreadable(paths: Sequence[str], skip: bool) -> list[str]:
    """The paths to leave out. Unless `skip`, any such path is an error."""
    faults = find_unreadable(paths)
    if faults and not skip:
        raise DaermError(
            f"{len(faults)} of {len(paths)} images cannot be read:{listed(list(faults.values()))}\n"
            "Repair or remove them, or pass --skip_unreadable."
        )
    if faults:
        note(f"Skipping {len(faults)} unreadable images:{listed(list(faults.values()), limit=len(faults))}")
    return [paths[position] for position in faults]


def _numbered(labels: list[tuple[str, ...]], classes: list[str]) -> np.ndarray:
    number = {name: i for i, name in enumerate(classes)}
    distinct = {names: row for row, names in enumerate(set(labels))}
    table = np.full((len(distinct), max(map(len, distinct))), -1, dtype=np.int32)
    for names, row in distinct.items():
        table[row, : len(names)] = [number[name] for name in names]
    numbered = table[[distinct[names] for names in labels]]
    return numbered[:, 0] if numbered.shape[1] == 1 else numbered


def _note_lookalikes(names: list[str]) -> None:
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(name.casefold(), name)) != name:
            note(f"Warning: {other!r} and {name!r} differ only in case, and count as two. Rename one if they are one.")
