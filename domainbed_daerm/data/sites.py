"""Inputs for a trained model: unlabelled ones, with their sites if something names those, or labelled ones to score."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.errors import DaermError, few, option
from ..core.progress import note
from ..settings.declared import Settings
from ..settings.reading import LEVELS, Reading, levels_of
from .columns import Columns
from .dataset import Dataset, rows_by_group
from .images import ImageFiles, picture_problem, unreadable
from .inputs import Inputs, TensorInputs
from .names import spelt_as_in, split_named, tidy
from .preprocessing import Preprocessing
from .readers.arrays import read_unlabelled
from .readers.cells import numbered_column
from .readers.folders import CONTAINER, are_splits, find_images, read_site_tree, subfolders
from .readers.formats import is_named_as_table, is_parquet, refuse_other_format
from .readers.frames import rows_by_position, rows_of_frame
from .readers.listing import refuse_misplaced
from .readers.tables import Request, located, read_table
from .sources import Checking, check, dataset_of_readable, is_named, open_checked, refuse_options_of_other_forms
from .summary import summary


@dataclass(frozen=True)
class Unlabelled:
    """Inputs to adapt to or to classify.

    Parameters
    ----------
    inputs, names
        The inputs, and what each is called in the output.
    sites
        Each row's site, or None if nothing names them. They are never guessed, since folders may be classes.
    made_by
        For a file of features, the backbone and the steps that it says it was made with.
    is_table
        Whether they are the rows of a table of features.
    kept
        The text of the columns that are to be carried into the output.
    """

    inputs: Inputs
    names: list[str]
    sites: np.ndarray | None
    made_by: Preprocessing | None = None
    is_table: bool = False
    kept: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def by_site(self) -> dict[str | None, np.ndarray]:
        """The row numbers of each site, in the order in which the sites appear. The one unnamed site is None."""
        if self.sites is None:
            return {None: np.arange(len(self.names))}
        names, first_rows, numbers = np.unique(self.sites, return_index=True, return_inverse=True)
        rows = rows_by_group(numbers, len(names))
        return {str(names[number]): rows[number] for number in np.argsort(first_rows)}


def open_unlabelled(
    source: Path,
    reading: Reading,
    layout: str | None,
    settings: Settings,
    shape: tuple[int, ...],
    skip: bool,
    columns: Columns | None = None,
    keep: Sequence[str] = (),
) -> Unlabelled:
    """Read a folder, a manifest, a table or arrays that need have no labels.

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
    columns
        Those of the table that the model was trained on, if it was.
    keep
        The columns of a table or manifest that are to be carried into the output.
    """
    is_table = is_named_as_table(source)
    is_arrays = source.suffix.lower() in (".npz", ".npy")
    if columns and not is_arrays and not source.is_dir():
        refuse_other_format(source)
        is_table = True
    if keep and not is_table:
        raise DaermError(
            f"{option('keep')} is for the columns of a table or manifest, and {source} is neither. Leave it out."
        )
    if (layout and (is_table or not source.is_dir())) or (reading.columns and not is_table and not is_arrays):
        raise DaermError(
            f"{option('layout')} is for a folder, and {option('columns')} for a manifest or arrays. "
            f"Check them and {source}."
        )

    if reading.root and not is_table:  # This is no error, since the same flags serve the inputs and their support.
        note(f"{option('root')} is for a manifest, so it does not apply to {source}.")

    if is_arrays:
        inputs, sites, made_by = read_unlabelled(source, settings, shape, reading)
        names = [f"{source}[{row}]" for row in range(len(inputs))]
        return Unlabelled(inputs, names, None if sites is None else np.array(sites), made_by)

    if is_table:
        found = _unlabelled_table(source, reading, shape, columns, keep)
    else:
        paths = find_images(source)
        folder_sites = np.array(_sites_in(source, paths, layout)) if layout else None
        found = Unlabelled(ImageFiles(paths, Preprocessing(shape)), paths, folder_sites)
    return found if found.is_table else _readable(found, source, reading, skip)


def _unlabelled_table(
    file: Path, reading: Reading, shape: tuple[int, ...], known: Columns | None, keep: Sequence[str]
) -> Unlabelled:
    table = read_table(file, reading, Request(["path"] if len(shape) > 1 else [], known, False, keep))
    sites = None
    if "domain" in table.roles:
        site_names, numbers = numbered_column(table.roles["domain"], "domain", table.origin, reading)
        sites = np.array(site_names)[numbers]
    else:
        table.look_for_sites(reading, known)

    if table.is_manifest:
        paths = located(table, file, reading).roles["path"].tolist()
        refuse_misplaced(paths, file, reading)
        return Unlabelled(ImageFiles(paths, Preprocessing(shape)), paths, sites, kept=table.kept)
    if known is None:
        has_extra_columns = table.features.shape[1] > shape[0]  # then those that are kept are no features
        features = table.features.drop(columns=list(table.kept) if has_extra_columns else [], errors="ignore")
        x = rows_by_position(features, table.origin)
    else:
        x = rows_of_frame(table.features, known, table.origin, reading)
    names = [table.origin.where(row) for row in range(len(x))]
    return Unlabelled(TensorInputs(x), names, sites, is_table=True, kept=table.kept)


def _readable(images: Unlabelled, source: Path, reading: Reading, skip: bool) -> Unlabelled:
    skipped = set(unreadable(images.names, skip))
    rows = [row for row, path in enumerate(images.names) if path not in skipped]
    if not rows:
        raise DaermError(f"No image of {source} can be read. Check the path.")
    paths = [images.names[row] for row in rows]
    problem = picture_problem(paths)
    if problem:
        reading.suspect(problem)
    sites = None if images.sites is None else images.sites[rows]
    kept = {name: [cells[row] for row in rows] for name, cells in images.kept.items()}
    return Unlabelled(images.inputs.take(np.array(rows)), paths, sites, kept=kept)


def _sites_in(root: Path, paths: list[str], layout: str) -> list[str]:
    levels = levels_of(layout)
    if levels.count("domain") != 1 or not set(levels) <= set(LEVELS):
        raise DaermError(
            f"Cannot use {option('layout', layout)}. Name the sites' level once, as in 'domain' or '*/domain'."
        )
    depth = levels.index("domain")
    folders = [Path(path).parent.relative_to(root).parts for path in paths]
    strays = [path for path, folder in zip(paths, folders) if len(folder) <= depth]
    if strays:
        raise DaermError(f"{few(strays)} lie in no site's folder. Move them, or change {option('layout')}.")
    return [tidy(folder[depth]) for folder in folders]


def open_labelled(
    data: str, classes: list[str], settings: Settings, reading: Reading, skip: bool, columns: Columns | None = None
) -> Dataset:
    """Read any DATA, or a single site that names no domain, for a model to be scored on.

    The labels are numbered as in the model's `classes`, and any others past their end. With `skip`, the images that
    cannot be decoded are left out. A table must have the model's `columns`.
    """
    checking = checking_for_scoring(skip, columns)
    return _numbered_as(classes, open_for_scoring(data, classes, settings, reading, checking), reading)


def checking_for_scoring(skip: bool, columns: Columns | None) -> Checking:
    """How to check labelled data for a trained model. The parameters are those of `open_labelled`."""
    show = functools.partial(summary, with_shape=False)  # the model resizes images to its own shape
    return Checking(skip, show=show, is_for_scoring=True, columns=columns)


def open_for_scoring(
    data: str, classes: Sequence[str], settings: Settings, reading: Reading, checking: Checking
) -> Dataset:
    """`open_labelled`, with the data's own classes. The model's `classes` only help to tell a folder's layout."""
    root = Path(data).expanduser()
    may_be_site_folder = root.is_dir() and not is_parquet(root) and not reading.layout and not is_named(data)
    levels = _levels_of_one_site(root, set(classes), reading) if may_be_site_folder else None
    if levels is None:
        dataset = open_checked(data, settings, reading, checking)
    else:
        refuse_options_of_other_forms(root, reading)
        dataset = dataset_of_readable(read_site_tree(root, levels, reading), settings, checking)
        dataset = dataclasses.replace(dataset, reading=reading)
        check(dataset, settings, checking)
    if dataset.columns and checking.columns is None:
        _refuse_unlike_arrays(dataset, dataset.columns)
    return dataset


def _refuse_unlike_arrays(table: Dataset, columns: Columns) -> None:
    has_missing = any(batch.isnan().any() for domain in table.domains for batch in domain.inputs.batches())
    if columns.categories or has_missing:
        raise DaermError("This model was not trained on a table, so it takes no text or missing cells. Give numbers.")


def _levels_of_one_site(root: Path, classes: set[str], reading: Reading) -> list[str] | None:
    """The levels below `root` if only splits and wrappers lie between it and the model's classes, and else None."""
    levels: list[str] = []
    folders = _subfolders_of([root])
    if not folders:
        return [] if tidy(root.resolve().name) in classes else None
    while folders:
        names = {tidy(folder.name) for folder in folders}
        below = _subfolders_of(folders)
        names_below = {tidy(folder.name) for folder in below}
        if _are_classes(names, names_below, classes):
            return [*levels, "class"]
        are_coded_splits = reading.splits and all(
            split_named(name, reading.split_codes()) is not None for name in names
        )
        if "split" not in levels and len(names) > 1 and (are_splits(names) or are_coded_splits):
            levels.append("split")
        elif len(names) == 1 and CONTAINER.fullmatch(min(names).lower()):
            levels.append("*")
        else:
            return None
        folders = below
    return None


def _subfolders_of(folders: list[Path]) -> list[Path]:
    return [Path(entry.path) for folder in folders for entry in subfolders(folder)]


def _are_classes(names: set[str], names_below: set[str], classes: set[str]) -> bool:
    if names_below & classes:  # Sites and classes may both be numbered.
        return False
    known = names & classes
    # One known name among several, with folders below them, is more likely a site that is named like a class.
    return len(known) > 1 or (len(known) == 1 and (len(names) == 1 or not names_below))


def _numbered_as(classes: list[str], dataset: Dataset, reading: Reading) -> Dataset:
    own_classes = spelt_as_in(classes, dataset.classes)
    foreign = [name for name in own_classes if name not in classes]
    if foreign:
        reading.suspect(
            f"The model has no class {few(foreign)}, so their inputs count as wrong. It has {few(classes)}."
        )
    all_classes = classes + foreign
    # Label sets are padded with -1, which indexes the last entry and so stays -1.
    new_numbers = np.array([all_classes.index(name) for name in own_classes] + [-1])
    domains = [dataclasses.replace(domain, labels=new_numbers[domain.labels]) for domain in dataset.domains]
    return dataclasses.replace(dataset, domains=domains, classes=all_classes)
