"""A list of labelled image files, as folders, manifests and lists give it, and its conversion to a dataset."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from ...core.errors import DaermError
from ...networks.choice import is_large, shape_for_files
from ...settings.declared import Settings
from ..domains import Dataset, domains_of
from ..files import ImageFiles
from ..images import usual_side
from ..names import ordered, tidy
from ..preprocessing import Preprocessing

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
