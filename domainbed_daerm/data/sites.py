"""Inputs for a trained model: unlabelled ones, with their sites if something names those, or labelled ones to score."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.errors import DaermError, few
from ..settings.declared import Settings
from ..settings.reading import LEVELS, Reading, levels_of
from .checks.pictures import dim_range
from .domains import Dataset, Domain
from .files import ImageFiles
from .images import unreadable
from .inputs import Inputs
from .names import tidy
from .preprocessing import Preprocessing
from .readers.arrays import read_unlabelled
from .readers.folders import find_images, read_class_tree
from .readers.manifest import read_paths
from .readers.text import read_text
from .sources import Checking, is_named, open_checked


@dataclass(frozen=True)
class Unlabelled:
    """Inputs to adapt to or to classify.

    Parameters
    ----------
    inputs, names
        The inputs, and what each is called in the output.
    sites
        Each row's site, or None if nothing names them. They are never guessed, since folders may be classes.
    """

    inputs: Inputs
    names: list[str]
    sites: np.ndarray | None

    def by_site(self) -> dict[str | None, np.ndarray]:
        """The row numbers of each site, in the order in which the sites appear. The one unnamed site is None."""
        if self.sites is None:
            return {None: np.arange(len(self.names))}
        distinct = dict.fromkeys(self.sites.tolist())
        return {site: np.flatnonzero(self.sites == site) for site in distinct}


def open_unlabelled(
    source: Path, reading: Reading, layout: str | None, settings: Settings, shape: tuple[int, ...], skip: bool
) -> Unlabelled:
    """Read a folder, a manifest or arrays that need have no labels.

    Parameters
    ----------
    source, reading
        What to read, and how.
    layout
        Says which folder level names the sites. Unlike the layout of a Reading, it needs no class.
    settings, shape
        The model's settings, and the shape of its inputs.
    skip
        Leave out the images that cannot be decoded, and do not stop.
    """
    is_table = source.suffix.lower() in (".csv", ".tsv")
    is_arrays = source.suffix.lower() in (".npz", ".npy")
    if (layout and not source.is_dir()) or (reading.columns and not is_table and not is_arrays):
        raise DaermError(f"--layout is for a folder, and --columns for a manifest or arrays. Check them and {source}.")

    if is_arrays:
        inputs, sites = read_unlabelled(source, settings, shape, reading)
        names = [f"{source}[{row}]" for row in range(len(inputs))]
        return Unlabelled(inputs, names, None if sites is None else np.array(sites))

    if is_table:
        paths, sites = read_paths(read_text(source, reading.encoding), source, reading)
    else:
        paths = find_images(source)
        sites = _sites_in(source, paths, layout) if layout else None

    skipped = set(unreadable(paths, skip))
    kept_rows = [row for row, path in enumerate(paths) if path not in skipped]
    if not kept_rows:
        raise DaermError(f"No image of {source} can be read. Check the path.")
    paths = [paths[row] for row in kept_rows]
    problem = dim_range(paths)
    if problem:
        reading.suspect(problem)
    kept_sites = None if sites is None else np.array(sites)[kept_rows]
    return Unlabelled(ImageFiles(paths, Preprocessing(shape)), paths, kept_sites)


def _sites_in(root: Path, paths: list[str], layout: str) -> list[str]:
    levels = levels_of(layout)
    if levels.count("domain") != 1 or not set(levels) <= set(LEVELS):
        raise DaermError(f"Cannot use --layout {layout!r}. Name the sites' level once, as in 'domain' or '*/domain'.")
    depth = levels.index("domain")
    folders = [Path(path).parent.relative_to(root).parts for path in paths]
    strays = [path for path, folder in zip(paths, folders) if len(folder) <= depth]
    if strays:
        raise DaermError(f"{few(strays)} lie in no site's folder. Move them, or change --layout.")
    return [tidy(folder[depth]) for folder in folders]


def open_labelled(data: str, classes: list[str], settings: Settings, reading: Reading, skip: bool) -> Dataset:
    """Read any DATA, or one site's folder of classes, for a model to be scored on.

    The labels are numbered as in the model's `classes`, and any others past their end. With `skip`, the images that
    cannot be decoded are left out.
    """
    root = Path(data).expanduser()
    tree = None if reading.layout or is_named(data) else _folder_of_classes(root, classes)
    if tree is None:
        dataset = open_checked(data, settings, reading, Checking(skip))
    else:
        dataset = _open_site(tree, tidy(root.resolve().name), skip)
    return _numbered_as(classes, dataset, reading)


def _folder_of_classes(root: Path, classes: list[str]) -> Path | None:
    """The folder, `root` or its `images`, that holds a folder for each class, if there is one."""
    if not root.is_dir():
        return None
    inner = [path for path in root.iterdir() if path.is_dir() and not path.name.startswith(".")]
    tree = inner[0] if len(inner) == 1 and inner[0].name.lower() == "images" else root
    known = {tidy(path.name) for path in tree.iterdir() if path.is_dir()} & set(classes)
    # Sites and classes may both be numbered.
    has_classes_below = any(tidy(path.name) in classes for path in tree.glob("*/*") if path.is_dir())
    return tree if len(known) > 1 and not has_classes_below else None


def _open_site(tree: Path, name: str, skip: bool) -> Dataset:
    rows = read_class_tree(tree)
    skipped = set(unreadable([path for path, _ in rows], skip))
    paths, labels = zip(*(row for row in rows if row[0] not in skipped))
    class_names, numbers = np.unique(labels, return_inverse=True)
    site = Domain(name, ImageFiles(paths, Preprocessing((3, 8, 8))), numbers)
    print(f"Read {len(site)} inputs of {len(class_names)} classes from the one site {site.name!r}.")
    return Dataset([site], class_names.tolist(), (), None)


def _numbered_as(classes: list[str], dataset: Dataset, reading: Reading) -> Dataset:
    foreign = [name for name in dataset.classes if name not in classes]
    if foreign:
        reading.suspect(
            f"The model has no class {few(foreign)}, so their inputs count as wrong. It has {few(classes)}."
        )
    all_classes = classes + foreign
    # Label sets are padded with -1, which indexes the last entry and so stays -1.
    new_numbers = np.array([all_classes.index(name) for name in dataset.classes] + [-1])
    domains = [dataclasses.replace(domain, labels=new_numbers[domain.labels]) for domain in dataset.domains]
    return dataclasses.replace(dataset, domains=domains, classes=all_classes)
