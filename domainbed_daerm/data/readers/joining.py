"""The tables that a pattern names, as one. The files' names may give the domains and the splits."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pandas as pd

from ...core.errors import DaermError, few
from ...core.progress import note
from ...settings.reading import Reading
from ..columns import Columns
from ..names import TEST, TRAIN, WHOLE, spelt_as_in, split_in, tidy
from .cells import Origin
from .manifest import located
from .roles import refuse_repeated
from .tables import Request, Table, read_table

# Words in a file's name that say nothing about its domain, as in `photo_train_kfold.txt`.
_FILLER = re.compile(r"[_.-](list|kfold|labels?|images?)$|^(list|image_list)[_.-]", re.IGNORECASE)


def read_tables(files: list[Path], reading: Reading, needs_domain: bool = True, known: Columns | None = None) -> Table:
    """The labelled rows of one or more files.

    Parameters
    ----------
    files, reading
        What to read, and how.
    needs_domain
        If not, a table that names no domain is one site, which is named after the file.
    known
        The columns of the model that is to be scored on the data.
    """
    named = {split_in(file.stem).split for file in files}
    names_splits = TRAIN in named or None not in named  # otherwise `val_de_grace` and `all_saints` are just names
    split_of = _splits_by_name(files) if names_splits else dict.fromkeys(files)
    domain_of = _domains_by_file(set(split_of), names_splits)
    request = Request(["label", "domain"] if needs_domain and not domain_of else ["label"], known)
    tables = {}
    for file, split in split_of.items():
        table = read_table(file, reading, request)
        if table.is_manifest:
            table = located(table, file, reading)
        if "domain" not in table.roles and (domain_of or not table.is_list):
            if not domain_of:
                table.look_for_sites(reading, known)
            site = domain_of.get(file) or tidy(split_in(file.stem).rest or file.absolute().parent.name)
            table.roles["domain"] = pd.Series([site] * len(table), dtype=object)
        if table.splits is None and split is not None and len(split_of) > 1:
            table = dataclasses.replace(table, splits=np.full(len(table), split, dtype=np.int8))
        tables[file] = table

    first, *others = tables.values()
    for table in others:
        table.features.columns = pd.Index(spelt_as_in(first.features.columns.tolist(), table.features.columns), object)
        _refuse_unlike(first, table)
    if others and first.is_manifest and first.splits is not None:
        tables = _without_whole_test_lists(tables)
    return _joined(list(tables.values())) if others else first


def _family(file: Path) -> tuple[Path, str]:
    """What the files for the splits of one domain have in common: their folder, and the rest of their name."""
    return file.parent, split_in(file.stem).rest


def _splits_by_name(files: list[Path]) -> dict[Path, int | None]:
    """The files to read, each with the split that its name gives, if any."""
    named = {file: split_in(file.stem) for file in files}
    families_with_train = {_family(file) for file in files if named[file].split == TRAIN}
    split_of: dict[Path, int | None] = {}
    ignored = []
    for file, (split, rest) in named.items():
        if split != WHOLE:
            split_of[file] = split
        elif not families_with_train:
            split_of[file] = None
        elif rest and _family(file) not in families_with_train:
            split_of[file] = TRAIN  # `west_all` is all that there is of that domain to train on.
        else:
            ignored.append(file)
    _note_ignored(ignored)
    return split_of


def _domains_by_file(files: set[Path], names_splits: bool) -> dict[Path, str]:
    """The domain of each file by its name, or else by its folder's. It is empty if neither tells them apart."""
    stems = {file: split_in(file.stem).rest if names_splits else file.stem for file in files}
    by_file_name = {file: tidy(_FILLER.sub("", stem)) for file, stem in stems.items()}
    by_folder_name = {file: tidy(split_in(file.absolute().parent.name).rest) for file in files}
    for domain_of in (by_file_name, by_folder_name):
        names = set(domain_of.values())
        if len(names) > 1 and "" not in names:
            return domain_of
    return {}


def _without_whole_test_lists(tables: dict[Path, Table]) -> dict[Path, Table]:
    """In PACS's official lists, a domain's `test` is just its `train` and `crossval` again, so it counts as `full`."""

    def rows_of(table: Table) -> set[tuple[str, str]]:
        return set(zip(table.roles["path"], table.roles["label"]))

    test_files = [file for file, table in tables.items() if np.all(table.splits == TEST)]
    other_rows: dict[tuple[Path, str], set[tuple[str, str]]] = {_family(file): set() for file in test_files}
    for file, table in tables.items():
        if file not in test_files and _family(file) in other_rows:
            other_rows[_family(file)] |= rows_of(table)

    whole = [file for file in test_files if rows_of(tables[file]) == other_rows[_family(file)]]
    _note_ignored(whole)
    return {file: table for file, table in tables.items() if file not in whole}


def _note_ignored(files: list[Path]) -> None:
    if files:
        note(f"Ignoring {', '.join(file.name for file in files)}, which would repeat the splits beside them.")


def _refuse_unlike(first: Table, other: Table) -> None:
    both = f"{first.origin.name} and {other.origin.name}"
    if first.roles.keys() != other.roles.keys() or first.is_list != other.is_list:
        raise DaermError(f"{both} are not of one kind. Narrow the pattern.")
    if (first.splits is None) != (other.splits is None):
        raise DaermError(f"Only one of {both} names a split. Rename the other, or narrow the pattern.")
    if first.is_manifest:
        return
    for table in (first, other):
        names = table.features.columns
        refuse_repeated(names[names.duplicated()].unique().tolist(), table.origin.name)
    unshared = set(first.features.columns) ^ set(other.features.columns)
    if unshared:
        raise DaermError(
            f"Only one of {both} has the columns {few(unshared, 30)}. Give all the tables the same columns; "
            "a column's cells may be empty."
        )


def _joined(tables: list[Table]) -> Table:
    """The rows of all the tables, whose columns are matched by name."""
    first = tables[0]
    starts = np.cumsum([0, *map(len, tables)])
    origins = [table.origin for table in tables]

    def where(row: int) -> str:
        number = int(np.searchsorted(starts, row, side="right")) - 1
        return origins[number].where(row - starts[number])

    marks = {origin.decimal_mark for origin in origins}
    name = f"{first.origin.name} with the files beside it"
    declares_types = all(origin.declares_types for origin in origins)
    origin = Origin(name, where, marks.pop() if len(marks) == 1 else None, declares_types)

    parts = [table.features.iloc[:, :0] if first.is_manifest else table.features for table in tables]
    # pandas forgets that a column holds categories unless every part has the same ones.
    categories = {name for part in parts for name in part.select_dtypes("category").columns}
    features = pd.concat(parts, ignore_index=True).astype(dict.fromkeys(categories, "category"))
    roles = {}
    for role, column in first.roles.items():
        roles[role] = pd.concat([table.roles[role] for table in tables], ignore_index=True).rename(column.name)
    splits = [table.splits for table in tables if table.splits is not None]
    return Table(features, roles, np.concatenate(splits) if splits else None, origin, is_list=first.is_list)
