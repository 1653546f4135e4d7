"""The one reader of tables: it sorts the columns by what they are for. A manifest is a table with a column of paths."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...core.errors import DaermError, few, option, warn
from ...core.progress import note
from ...settings.reading import Reading, warn_of_kept_reading
from ..column_checks import names_subjects
from ..columns import Columns
from ..names import BLANKS, TEST, TRAIN, WHOLE, spelt_as_in, split_in, tidy
from ..text import from_cell
from .cells import Origin, as_name, number_in, texts_of
from .formats import FrameSource, ImageList, TableSource, open_table_file
from .listing import Locator
from .roles import (
    column_key,
    feature_places,
    mostly_names_splits,
    place_of,
    refuse_repeated,
    role_places,
    splits_from,
    warn_of_unused_sites,
)

_MOST_ROWS_FOR_SITES = 10_000  # in which unused columns are searched for the names of sites


@dataclass(frozen=True)
class Table:
    """The cells of a table, sorted by what they are for.

    Parameters
    ----------
    features
        The columns that play no role and are not dropped.
    roles
        The columns of the `path`, `label`, `domain` and `subject`, if there are such.
    splits
        TRAIN, VAL or TEST for each row, if the table says.
    origin
        Where its rows come from.
    kept
        The text of the columns that are to be carried into the output.
    is_list
        Whether it is a list of `path label` lines.
    """

    features: pd.DataFrame
    roles: dict[str, pd.Series]
    splits: np.ndarray | None
    origin: Origin
    kept: dict[str, list[str]] = field(default_factory=dict)
    is_list: bool = False

    def __len__(self) -> int:
        return len(self.features)

    @property
    def is_manifest(self) -> bool:
        """Whether its rows name images."""
        return "path" in self.roles

    def with_a_label(self) -> "Table":
        """Only the rows that have one."""
        rows = np.flatnonzero([text not in BLANKS for text in texts_of(self.roles["label"])])
        if len(rows) == 0:
            raise DaermError(f"No row of {self.origin.name} has a label. Fill some in.")
        roles = {role: column.iloc[rows] for role, column in self.roles.items()}
        origin = dataclasses.replace(self.origin, where=lambda row: self.origin.where(rows[row]))
        return dataclasses.replace(self, features=self.features.iloc[rows], roles=roles, splits=None, origin=origin)

    def look_for_sites(self, reading: Reading, known: Columns | None) -> None:
        """For a table that counts as one site: warn if a column that is not used may name sites."""
        if "domain" in reading.named_columns() or not (known or self.is_manifest):
            return
        names = self.features.columns.tolist()
        used = set(feature_places(known, names, self.origin.name)) if known else set()
        features = set(known.names) if known else set()
        rows = slice(None, None, len(self) // _MOST_ROWS_FOR_SITES + 1)
        unused = {
            name: texts_of(self.features.iloc[rows, place])
            for place, name in enumerate(names)
            if place not in used and name not in features and name not in self.kept
        }
        warn_of_unused_sites(self.origin.name, "column", unused)


@dataclass(frozen=True)
class Request:
    """What a table is read for.

    Parameters
    ----------
    needed
        The roles that it must have.
    known
        The columns of the model that it is for.
    reads_splits
        Whether its splits matter.
    keep
        The columns whose text is to be carried into the output.
    """

    needed: Sequence[str] = ()
    known: Columns | None = None
    reads_splits: bool = True
    keep: Sequence[str] = ()


def read_table(file: Path, reading: Reading, request: Request) -> Table:
    """The table in one file."""
    named = reading.named_columns()
    expected = list(named.values())
    if request.known:
        expected += [*request.known.names, *request.known.roles.values()]
    source = open_table_file(file, reading, expected)
    if isinstance(source, ImageList):
        request = dataclasses.replace(request, needed=[role for role in request.needed if role != "domain"])
        return dataclasses.replace(_sorted_out(source, reading, {}, request), is_list=True)
    if reading.root and not request.known and request.reads_splits:
        request = dataclasses.replace(request, needed=["path", *request.needed])
    table = _sorted_out(source, reading, named, request)
    if not table.roles and not request.known:
        _refuse_numbers_as_header(source)
    return table


def table_of_frame(
    frame: pd.DataFrame, given: Mapping[str, Any], reading: Reading, known: Columns | None = None
) -> Table:
    """A DataFrame, whose columns get their roles as those of a file do.

    Parameters
    ----------
    frame
        It is left as it is.
    given
        For some roles: the name of a column, a Series with an entry for each row, or None to look for a column.
    reading
        It may name and drop columns.
    known
        The columns of the model that is to predict for the table. Its splits are then not read.
    """
    source = FrameSource(frame, Origin.in_memory())
    columns = {role: column for role, column in given.items() if isinstance(column, pd.Series)}
    named = reading.named_columns() | dict.fromkeys(columns, "")
    named |= {role: column for role, column in given.items() if isinstance(column, str)}
    if named.get("path"):
        raise DaermError("A DataFrame is read as a table of features. Save a manifest of images as a CSV file.")
    for role, column in columns.items():
        if len(column) != len(frame):
            raise DaermError(f"The table has {len(frame)} rows, but there are {len(column)} {role}s. Give one per row.")
    copies = [as_name(column.name) for column in columns.values() if _is_own_column(column, source)]
    table = _sorted_out(source, reading, named, Request(known=known, reads_splits=known is None), copies)
    return dataclasses.replace(table, roles=table.roles | columns)


def _is_own_column(column: pd.Series, source: FrameSource) -> bool:
    """As in `fit(frame, frame["ill"], frame["site"])`."""
    name = as_name(column.name)
    return source.names.count(name) == 1 and source.frame.iloc[:, source.names.index(name)].equals(column)


def _sorted_out(
    source: TableSource, reading: Reading, named: dict[str, str], request: Request, left_out: Collection[str] = ()
) -> Table:
    known = request.known
    names = _column_names(source.names)
    # A model passes over the columns that it does not know, so those that are dropped need not be there.
    dropped = set(reading.dropped()).intersection(names) if known else reading.dropped_among(names, source.name)
    dropped.update(left_out)
    places = _role_places(source, names, dropped, named, request)
    kept_places = _kept_places(names, request.keep, source.name)

    as_text = {place for role, place in places.items() if role != "split" or _is_sure_split(names[place], reading)}
    if "path" in places:
        as_text = set(range(len(names)))
    elif known and not isinstance(source, FrameSource):
        found = feature_places(known, names, source.name)
        as_text = set(range(len(names))).difference(found[place] for place in known.number_places)
    frame, origin = source.read(as_text.union(kept_places))
    if len(frame) == 0:
        raise DaermError(f"{source.name} has no rows. Add one for each input.")

    columns = {role: frame.iloc[:, place].rename(names[place]) for role, place in places.items()}
    if "split" in columns and not _gives_splits(columns["split"], reading, source.name):
        del columns["split"]
        del places["split"]
    splits = _splits_of(columns, origin, reading) if request.reads_splits else None
    if "subject" not in places and "subject" not in named and not known:
        _warn_of_dropped_subjects({name: frame.iloc[:, names.index(name)] for name in dropped.difference(left_out)})

    # Spreadsheets save columns that were once used, and now have neither a name nor a value.
    unused = [place for place, name in enumerate(source.names) if not name and not any(texts_of(frame.iloc[:, place]))]
    taken = {*places.values(), *unused}
    free = [place for place, name in enumerate(names) if place not in taken and name not in dropped]
    features = frame.iloc[:, free] if len(free) < len(names) else frame.copy(deep=False)
    features.columns = pd.Index([names[place] for place in free], dtype=object)
    roles = {role: column for role, column in columns.items() if role not in ("split", "is_train")}
    kept = {names[place]: texts_of(frame.iloc[:, place]) for place in kept_places}
    return Table(features, roles, splits, origin, kept)


def _column_names(written: list[str]) -> list[str]:
    """A column without a name gets the one that pandas gives it, since --drop needs something to call it by."""
    if all(written):
        return written
    unnamed = {place: f"Unnamed: {place}" for place, name in enumerate(written) if not name}
    renamed = {place: f"{name}.1" if name in written else name for place, name in unnamed.items()}
    return [renamed.get(place, name) for place, name in enumerate(written)]


def _role_places(
    source: TableSource, names: list[str], dropped: set[str], named: dict[str, str], request: Request
) -> dict[str, int]:
    named = {"label" if role == "labels" else role: name for role, name in named.items()}
    if request.known or not source.may_name_images:
        named.setdefault("path", "")
    places = role_places(names, dropped, source.name, named, request.known)
    lacking = [role for role in dict.fromkeys(request.needed) if role not in places]
    if lacking:
        example = ",".join(f"{role}=NAME" for role in lacking)
        raise DaermError(
            f"{source.name} has no header with a column for {' or '.join(lacking)}. The columns found are "
            f"{few([name for name in source.names if name], 30)}. Name the right ones, "
            f"as in {option('columns', example)}"
        )
    return places


def _kept_places(names: list[str], keep: Sequence[str], table: str) -> list[int]:
    places = []
    for name in keep:
        place = place_of(name, dict(enumerate(names)), table)
        if place is None:
            raise DaermError(
                f"{option('keep')} names {name!r}, which is no column of {table}. It has {few(names, 30)}."
            )
        places.append(place)
    return places


def _is_sure_split(name: str, reading: Reading) -> bool:
    return column_key(name) == "split" or "split" in reading.named_columns() or bool(reading.splits)


def _gives_splits(column: pd.Series, reading: Reading, table: str) -> bool:
    """A column called `set` or `phase` may be about something else, and then it is a feature."""
    is_sure = _is_sure_split(str(column.name), reading)
    if reading.ignore_split_column:
        if is_sure:
            warn_of_kept_reading(f"The split column of {table} is ignored, so test rows are trained on.")
        return False
    return is_sure or (column.dtype.kind == "O" and mostly_names_splits(texts_of(column)))


def _splits_of(columns: dict[str, pd.Series], origin: Origin, reading: Reading) -> np.ndarray | None:
    texts = {role: texts_of(columns[role]) for role in columns.keys() & {"split", "is_train"}}
    splits = splits_from(texts.get("split"), texts.get("is_train"), origin.where, reading.split_codes())
    return np.array(splits, dtype=np.int8) if splits else None


def _warn_of_dropped_subjects(dropped: Mapping[str, pd.Series]) -> None:
    for name, column in sorted(dropped.items()):
        if names_subjects(name, column):
            warn(
                f"The dropped column {name!r} looks like an id that repeats. If it names a subject, such as a patient, "
                f"then one subject is both trained and validated on. Pass {option('columns', 'subject=' + name)}, "
                "and do not drop it."
            )


def _refuse_numbers_as_header(source: TableSource) -> None:
    """Where no name is looked for, the first row of a table without a header would be lost in silence."""
    names = source.names
    are_numbered = names == [str(place) for place in range(len(names))]
    if not are_numbered and sum(number_in(name) is not None for name in names) > len(names) / 2:
        raise DaermError(
            f"{source.name} begins with no header, but with {few(names)}. Add a line that names the columns."
        )


# The tables that a pattern names, as one. The files' names may give the domains and the splits.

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


def located(table: Table, file: Path, reading: Reading) -> Table:
    """The manifest of this file, with each path as it is on this machine."""
    written = [from_cell(cell.strip()) if isinstance(cell, str) else "" for cell in table.roles["path"].tolist()]
    if "" in written:
        raise DaermError(f"{table.origin.where(written.index(''))} has no path. Fill it in, or remove the row.")
    locate = Locator(reading.start_of_paths(file))
    paths = pd.Series([locate(path) for path in written], dtype=object)
    return dataclasses.replace(table, roles=table.roles | {"path": paths})
