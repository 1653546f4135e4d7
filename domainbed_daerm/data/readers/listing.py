"""A list of labelled image files, as folders, manifests and lists give it, and its conversion to a dataset."""

import dataclasses
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...core.errors import DaermError
from ...networks.choice import is_large, shape_for_files
from ...settings.declared import Settings
from ..domains import Dataset, Domain
from ..files import ImageFiles
from ..images import usual_side
from ..names import ordered, tidy
from ..preprocessing import Preprocessing

LABEL_SEPARATOR = "|"
_COLUMNS = ("paths", "labels", "domains", "splits", "files", "lines")


@dataclass
class Listing:
    """One entry per image in each list. `splits` is empty unless the data fixes them, and a tree has no `lines`."""

    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    domains: list[str] = field(default_factory=list)
    splits: list[int] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    has_sets: bool = False  # whether a label may be several, joined by LABEL_SEPARATOR

    @classmethod
    def joined(cls, parts: list["Listing"]) -> "Listing":
        columns = {name: list(itertools.chain(*(getattr(part, name) for part in parts))) for name in _COLUMNS}
        return cls(**columns, has_sets=parts[0].has_sets)

    def where(self, row: int) -> str:
        return f"{self.files[row]}, line {self.lines[row]}"

    def without(self, unwanted: set[str]) -> "Listing":
        if not unwanted:
            return self
        keep = [path not in unwanted for path in self.paths]
        columns: dict = {name: list(itertools.compress(getattr(self, name), keep)) for name in _COLUMNS}
        if emptied := set(self.domains) - set(columns["domains"]):
            raise DaermError(f"No image of domain {min(emptied)!r} can be read. Repair its files, or remove it.")
        return dataclasses.replace(self, **columns)

    def dataset(self, settings: Settings, by_name: bool = False) -> Dataset:
        preprocessing = Preprocessing.of(shape_for_files(settings, lambda: usual_side(self.paths)), settings)
        augment = settings.data_augmentation and is_large(preprocessing.image)
        files, (classes, labels) = ImageFiles(self.paths, preprocessing, augment, by_name), self._numbered()
        splits, members, domains = np.array(self.splits, dtype=np.int8), defaultdict(list), []
        for row, name in enumerate(self.domains):
            members[name].append(row)
        for name in ordered(members):
            rows = np.array(members[name])
            domains.append(Domain(name, files.take(rows), labels[rows], splits[rows] if self.splits else None))
        return Dataset(domains, classes, preprocessing.image, preprocessing)

    def _numbered(self) -> tuple[list[str], np.ndarray]:
        distinct = {cell: row for row, cell in enumerate(set(self.labels))}
        parts = (cell.split(LABEL_SEPARATOR) if self.has_sets else [cell] for cell in distinct)
        sets = [sorted({tidy(name) for name in names} - {""}) for names in parts]
        classes = ordered(itertools.chain(*sets))
        number = {name: i for i, name in enumerate(classes)}
        table = np.full((len(sets), max(map(len, sets))), -1, dtype=np.int32)
        for row, names in enumerate(sets):
            table[row, : len(names)] = [number[name] for name in names]
        numbered = table[[distinct[cell] for cell in self.labels]]
        return classes, numbered[:, 0] if numbered.shape[1] == 1 else numbered
