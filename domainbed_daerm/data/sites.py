"""Inputs for a trained model: unlabelled ones, with their sites if something names those, or labelled ones to score."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.errors import DaermError, few
from ..settings.declared import Settings
from ..settings.reading import Reading
from .domains import Dataset, Domain
from .files import ImageFiles
from .images import dim_range, unreadable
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
    """`sites` has each row's, or is None if nothing names them. It is never guessed, since folders may be classes."""

    inputs: Inputs
    names: list[str]
    sites: np.ndarray | None

    def by_site(self) -> dict[str | None, np.ndarray]:
        if self.sites is None:
            return {None: np.arange(len(self.names))}
        return {site: np.flatnonzero(self.sites == site) for site in dict.fromkeys(self.sites.tolist())}


def open_unlabelled(
    source: Path, reading: Reading, layout: str | None, settings: Settings, shape: tuple[int, ...], skip: bool
) -> Unlabelled:
    """A folder, a manifest or arrays. `shape` is that of the model's inputs."""
    is_table, is_arrays = (source.suffix.lower() in kinds for kinds in ((".csv", ".tsv"), (".npz", ".npy")))
    if (layout and not source.is_dir()) or (reading.columns and not (is_table or is_arrays)):
        raise DaermError(f"--layout is for a folder, and --columns for a manifest or arrays. Check them and {source}.")
    if is_arrays:
        arrays, sites = read_unlabelled(source, settings, shape, reading)
        return Unlabelled(arrays, [f"{source}[{row}]" for row in range(len(arrays))], sites and np.array(sites))  # type: ignore
    if is_table:
        paths, sites = read_paths(read_text(source, reading.encoding), source, reading)
    else:
        paths = find_images(source)
        sites = _sites_in(source, paths, layout) if layout else None
    skipped = set(unreadable(paths, skip))
    if not (kept := [row for row, path in enumerate(paths) if path not in skipped]):
        raise DaermError(f"No image of {source} can be read. Check the path.")
    paths = [paths[row] for row in kept]
    if problem := dim_range(paths):
        reading.suspect(problem)
    return Unlabelled(ImageFiles(paths, Preprocessing(shape)), paths, None if sites is None else np.array(sites)[kept])


def _sites_in(root: Path, paths: list[str], layout: str) -> list[str]:
    levels = layout.strip("/").removesuffix("/image").split("/")
    if levels.count("domain") != 1 or not set(levels) <= {"domain", "split", "class", "*"}:
        raise DaermError(f"Cannot use --layout {layout!r}. Name the sites' level once, as in 'domain' or '*/domain'.")
    level, folders = levels.index("domain"), [Path(path).relative_to(root).parts[:-1] for path in paths]
    if strays := [path for path, parts in zip(paths, folders) if len(parts) <= level]:
        raise DaermError(f"{few(strays)} lie in no site's folder. Move them, or change --layout.")
    return [tidy(parts[level]) for parts in folders]


def open_labelled(data: str, classes: list[str], settings: Settings, reading: Reading, skip: bool) -> Dataset:
    """Any DATA, or one site's folder of classes. The labels are numbered as in `classes`, and others past their end."""
    root = Path(data).expanduser()
    inner = [p for p in root.iterdir() if p.is_dir() and p.name[0] != "."] if root.is_dir() else []
    tree = inner[0] if len(inner) == 1 and inner[0].name.lower() == "images" else root
    known = {tidy(path.name) for path in tree.iterdir() if path.is_dir()} & set(classes) if inner else ()
    if len(known) > 1 and not reading.layout and not is_named(data) and not _has_classes_below(tree, classes):
        rows = read_class_tree(tree)
        skipped = set(unreadable([path for path, _ in rows], skip))
        paths, labels = zip(*(row for row in rows if row[0] not in skipped))
        names, numbers = np.unique(labels, return_inverse=True)
        site = Domain(tidy(root.resolve().name), ImageFiles(paths, Preprocessing((3, 8, 8))), numbers)
        dataset = Dataset([site], names.tolist(), (), None)
        print(f"Read {len(site)} inputs of {len(names)} classes from the one site {site.name!r}.")
    else:
        dataset = open_checked(data, settings, reading, Checking(skip))
    if foreign := [name for name in dataset.classes if name not in classes]:
        reading.suspect(
            f"The model has no class {few(foreign)}, so their inputs count as wrong. It has {few(classes)}."
        )
    numbers = np.array([*map((classes + foreign).index, dataset.classes), -1])  # label sets are padded with -1
    domains = [dataclasses.replace(domain, labels=numbers[domain.labels]) for domain in dataset.domains]
    return dataclasses.replace(dataset, domains=domains, classes=classes + foreign)


def _has_classes_below(root: Path, classes: list[str]) -> bool:
    """Sites and classes may both be numbered."""
    return any(tidy(path.name) in classes for path in root.glob("*/*") if path.is_dir())
