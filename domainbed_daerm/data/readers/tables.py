"""The one reader of tables: it sorts the columns by what they are for. A manifest is a table with a column of paths."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...core.errors import DaermError, few, option, warn
from ...settings.reading import Reading, warn_of_kept_reading
from ..checks.columns import names_subjects
from ..columns import Columns
from ..names import BLANKS
from .cells import Origin, as_name, texts_of
from .numbers import number_in
from .roles import column_key, feature_places, place_of, role_places
from .split_column import mostly_names_splits, splits_from
from .table_sources import FrameSource, ImageList, TableSource, open_table_file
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
