"""Tables of features in files: one CSV, TSV or parquet file, or several that a pattern names."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...core.errors import DaermError, few
from ...settings.declared import Settings
from ...settings.reading import Reading
from ..columns import Columns
from ..domains import Dataset
from ..inputs import TensorInputs
from ..names import BLANKS, split_in, tidy
from .cells import Cells, Origin, as_name
from .frames import dataset_of_frame, numbered, places_of, rows_by_position, rows_of_frame
from .header import column_key
from .lists import domains_by_file
from .numbers import number_in
from .patterns import splits_by_name
from .roles import role_places
from .split_column import mostly_names_splits, splits_from
from .table_files import open_table_file
from .unused import warn_of_unused_sites

_MOST_ROWS_FOR_SITES = 10_000  # in which unused columns are searched for the names of sites


@dataclass(frozen=True)
class Table:
    """The cells of a table, sorted by what they are for.

    Parameters
    ----------
    features
        The columns that play no role and are not dropped.
    roles
        The columns of the `label` and the `domain`, if there are such.
    splits
        TRAIN, VAL or TEST for each row, if the table says.
    origin
        Where its rows come from.
    """

    features: pd.DataFrame
    roles: dict[str, pd.Series]
    splits: np.ndarray | None
    origin: Origin


def read_feature_tables(
    files: list[Path],
    settings: Settings,
    reading: Reading,
    needs_domain: bool = True,
    known: Columns | None = None,
    skips_unlabelled: bool = False,
) -> Dataset:
    """The dataset in one or more tables. Where there are several, their names may give the domains and the splits.

    Parameters
    ----------
    files, settings, reading
        What to read, and how.
    needs_domain
        If not, a table that names no domain is one site, which is named after the file.
    known
        The columns of the model that is to be scored on the data.
    skips_unlabelled
        Whether to pass over the rows that have no label.
    """
    split_of = splits_by_name(files)
    domain_of = domains_by_file(set(split_of))
    needed = ["label", "domain"] if needs_domain and not domain_of else ["label"]
    tables = {}
    for file, split in split_of.items():
        table = _read_table(file, reading, needed, known)
        rows = len(table.features)
        if "domain" not in table.roles:
            if not domain_of:
                _look_for_sites(table, reading, known)
            site = domain_of.get(file) or tidy(split_in(file.stem).rest or file.absolute().parent.name)
            table.roles["domain"] = pd.Series([site] * rows, dtype=object)
        if table.splits is None and split is not None and len(split_of) > 1:
            table = dataclasses.replace(table, splits=np.full(rows, split, dtype=np.int8))
        tables[file] = table

    table = _joined(list(tables.values()))
    if skips_unlabelled:
        table = _with_a_label(table)
    return dataset_of_frame(
        table.features,
        table.roles["label"],
        table.roles["domain"],
        settings,
        dataclasses.replace(reading, drop=None),  # Those columns were never read.
        origin=table.origin,
        splits=table.splits,
        known=known,
    )


def _with_a_label(table: Table) -> Table:
    rows = np.flatnonzero([as_name(cell) not in BLANKS for cell in table.roles["label"]])
    if len(rows) == 0:
        raise DaermError(f"No row of {table.origin.name} has a label. Fill some in.")
    roles = {role: column.iloc[rows] for role, column in table.roles.items()}
    origin = Origin(table.origin.name, lambda row: table.origin.where(rows[row]))
    return Table(table.features.iloc[rows], roles, None, origin)


def read_unlabelled_table(
    file: Path, reading: Reading, known: Columns | None
) -> tuple[TensorInputs, list[str], np.ndarray | None]:
    """A table's raw rows, where each one stands in the file, and each one's site if the table names those.

    The features are found by the names of the `known` columns. A model of arrays has none, and takes them in order.
    """
    table = _read_table(file, reading, [], known, reads_splits=False)
    if known is None:
        x = rows_by_position(table.features, table.origin)
    else:
        x = rows_of_frame(table.features, known, table.origin)
    places = [table.origin.where(row) for row in range(len(x))]
    if "domain" not in table.roles:
        _look_for_sites(table, reading, known)
        return TensorInputs(x), places, None
    sites, numbers = numbered(table.roles["domain"], "domain", len(x), table.origin, reading)
    return TensorInputs(x), places, np.array(sites)[numbers]


def table_of_frame(frame: pd.DataFrame, given: dict[str, Any], reading: Reading, known: Columns | None = None) -> Table:
    """A DataFrame, whose columns get their roles as those of a file do.

    Parameters
    ----------
    frame
        It is left as it is.
    given
        For `label` and `domain`: the name of a column, a Series with an entry for each row, or None to look for one.
    reading
        It may name and drop columns.
    known
        The columns of the model that is to predict for the table. Its splits are then not read.
    """
    origin = Origin.in_memory()
    names = [as_name(name) for name in frame.columns]
    dropped = reading.dropped_among(names, origin.name)
    named = reading.named_columns()
    roles = {}
    for role, column in given.items():
        if isinstance(column, str):
            named[role] = column
        elif column is not None:
            roles[role] = column
            named[role] = ""
            dropped |= _copies_of(column, frame, names)
    places = role_places(names, dropped, origin.name, named, known)

    columns = {role: frame.iloc[:, place] for role, place in places.items()}
    if "split" in columns and not _gives_splits(columns["split"], reading):
        del columns["split"]
        del places["split"]
    roles |= {role: columns[role] for role in ("label", "domain") if role in columns}
    kept = [place for place, name in enumerate(names) if name not in dropped and place not in places.values()]
    splits = None if known else _splits_of(columns, origin, reading)
    table = Table(frame.iloc[:, kept].set_axis([names[place] for place in kept], axis=1), roles, splits, origin)
    if "domain" not in roles:
        _look_for_sites(table, reading, known)
    return table


def _copies_of(column: pd.Series, frame: pd.DataFrame, names: list[str]) -> set[str]:
    """The name of the frame's own column that `column` is, as in `fit(frame, frame["ill"], frame["site"])`."""
    name = as_name(column.name)
    is_own = names.count(name) == 1 and frame.iloc[:, names.index(name)].equals(column)
    return {name} if is_own else set()


def _read_table(
    file: Path, reading: Reading, needed: Sequence[str], known: Columns | None, reads_splits: bool = True
) -> Table:
    expected = list(reading.named_columns().values())
    if known:
        expected += [*known.names, *known.roles.values()]
    source = open_table_file(file, reading.encoding, expected)
    # pandas calls a column without a name so, and --drop needs something to call it by.
    names = [name or f"Unnamed: {place}" for place, name in enumerate(source.names)]
    if known:  # A model passes over the columns that it does not know, so those need not be there.
        dropped = {name for name in names if name in reading.dropped()}
    else:
        dropped = reading.dropped_among(names, str(file))
    places = role_places(names, dropped, str(file), reading.named_columns(), known)
    _refuse_lacking_roles(file, names, [role for role in needed if role not in places])

    kept = [place for place, name in enumerate(names) if name not in dropped]
    as_text = {place for role, place in places.items() if role != "split" or _is_sure_split(names[place], reading)}
    if known:
        free = [place for place in kept if place not in places.values()]
        found = places_of(known.names, [names[place] for place in free], str(file))
        number_places = {free[found[place]] for place in known.number_places}
        as_text = set(kept) - number_places
    elif not places:
        _refuse_numbers_as_header(file, source.names)
    frame, origin = source.read(kept, as_text)
    if len(frame) == 0:
        raise DaermError(f"{file} has no rows. Add one for each input.")

    columns = {role: frame[place].rename(names[place]) for role, place in places.items()}
    if "split" in columns and not _gives_splits(columns["split"], reading):
        del columns["split"]
        del places["split"]
    splits = _splits_of(columns, origin, reading) if reads_splits else None

    # Spreadsheets save columns that were once used, and now have neither a name nor a value.
    unused = [place for place in kept if not source.names[place] and not any(_texts_of(frame[place]))]
    for place in [*places.values(), *unused]:
        del frame[place]
    frame.columns = [names[place] for place in frame.columns]
    roles: dict[str, pd.Series] = {role: columns[role] for role in ("label", "domain") if role in columns}
    return Table(frame, roles, splits, origin)


def _is_sure_split(name: str, reading: Reading) -> bool:
    return column_key(name) == "split" or "split" in reading.named_columns() or bool(reading.splits)


def _gives_splits(column: pd.Series, reading: Reading) -> bool:
    """A column called `set` or `phase` may be about something else, and then it is a feature."""
    if _is_sure_split(str(column.name), reading):
        return True
    return column.dtype.kind == "O" and mostly_names_splits(_texts_of(column))


def _texts_of(column: pd.Series) -> list[str]:
    names, places = Cells(column, str(column.name), Origin.in_memory()).as_names()
    return np.array(names, dtype=object)[places].tolist()


def _refuse_lacking_roles(file: Path, names: list[str], lacking: list[str]) -> None:
    if lacking:
        example = ",".join(f"{role}=NAME" for role in lacking)
        raise DaermError(
            f"{file} has no header with a column for {' or '.join(lacking)}. The columns found are {few(names, 30)}. "
            f"Name the right ones, as in --columns {example}"
        )


def _refuse_numbers_as_header(file: Path, names: list[str]) -> None:
    """Where no name is looked for, the first row of a table without a header would be lost in silence."""
    are_numbered = names == [str(place) for place in range(len(names))]
    if not are_numbered and sum(number_in(name) is not None for name in names) > len(names) / 2:
        raise DaermError(f"{file} begins with no header, but with {few(names)}. Add a line that names the columns.")


def _splits_of(columns: dict[str, pd.Series], origin: Origin, reading: Reading) -> np.ndarray | None:
    texts = {role: _texts_of(columns[role]) for role in columns.keys() & {"split", "is_train"}}
    splits = splits_from(texts.get("split"), texts.get("is_train"), origin.where, reading.split_codes())
    return np.array(splits, dtype=np.int8) if splits else None


def _look_for_sites(table: Table, reading: Reading, known: Columns | None) -> None:
    if known is None or "domain" in reading.named_columns():
        return
    names = list(table.features.columns)
    used_places = set(places_of(known.names, names, table.origin.name))
    sample = table.features.iloc[:: len(table.features) // _MOST_ROWS_FOR_SITES + 1]
    unused = {}
    for place, name in enumerate(names):
        if place not in used_places:
            unused[name] = [str(cell) for cell in sample.iloc[:, place]]
    warn_of_unused_sites(table.origin.name, "column", unused)


def _joined(tables: list[Table]) -> Table:
    """The rows of all the tables, whose columns are matched by name."""
    first = tables[0]
    if len(tables) == 1:
        return first
    for table in tables:
        _refuse_unlike(first, table)

    starts = np.cumsum([0, *(len(table.features) for table in tables)])
    origins = [table.origin for table in tables]

    def where(row: int) -> str:
        number = int(np.searchsorted(starts, row, side="right")) - 1
        return origins[number].where(row - starts[number])

    marks = {origin.decimal_mark for origin in origins}
    origin = Origin(f"{first.origin.name} with the files beside it", where, marks.pop() if len(marks) == 1 else None)
    features = pd.concat([table.features for table in tables], ignore_index=True)
    roles = {role: pd.concat([table.roles[role] for table in tables], ignore_index=True) for role in first.roles}
    splits = [table.splits for table in tables if table.splits is not None]
    return Table(features, roles, np.concatenate(splits) if splits else None, origin)


def _refuse_unlike(first: Table, other: Table) -> None:
    both = f"{first.origin.name} and {other.origin.name}"
    names = other.features.columns
    if names.has_duplicates:
        repeated = set(names[names.duplicated()])
        raise DaermError(f"{other.origin.name} has several columns named {few(repeated)}. Rename all but one.")
    unshared = set(first.features.columns) ^ set(names)
    if unshared:
        raise DaermError(
            f"Only one of {both} has the columns {few(unshared, 30)}. Give all the tables the same columns; "
            "a column's cells may be empty."
        )
    if (first.splits is None) != (other.splits is None):
        raise DaermError(f"Only one of {both} names a split. Rename the other, or narrow the pattern.")
