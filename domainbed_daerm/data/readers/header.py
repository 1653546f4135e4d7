"""Finds the header of a CSV or TSV, its delimiter, and the column that plays each role."""

import csv
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import DaermError, few, warn

HEADER_WITHIN = 50  # lines
DELIMITERS = ",\t;|"
# For each role, the keys of the columns that may play it, in the order of preference.
USUAL_KEYS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "labels", "class"),  # `labels` holds a set of labels for each row.
    "domain": ("domain",),
    "is_train": ("istrain",),
    "split": ("split", "subset", "partition", "set", "usage", "phase"),
}


@functools.lru_cache(4096)
def column_key(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


@dataclass(frozen=True)
class Header:
    """The line of a table that names its columns.

    Parameters
    ----------
    line, delimiter
        The number of that line, from 1, and what separates its cells.
    names, keys
        The columns' names as they are written, and the `column_key` of each.
    places
        The index of the column that plays each role.
    """

    line: int
    delimiter: str
    names: list[str]
    keys: list[str]
    places: dict[str, int]

    def key_of(self, role: str) -> str | None:
        """The key of the column that plays `role`, if one does."""
        return self.keys[self.places[role]] if role in self.places else None


def find_header(lines: Iterator[str], file: Path, named: dict[str, str], needed: Sequence[str]) -> Header:
    """Read `lines` up to and including the header. Titles and blank rows may come before it.

    Parameters
    ----------
    lines, file
        The table's lines, and the file that messages name.
    named
        The column that the user named for some roles. An empty name means that the role has none.
    needed
        The roles that the header must have, besides the named ones.
    """
    keys_for: dict[str, tuple[str, ...]] = dict(USUAL_KEYS)
    for role in named.keys() & keys_for.keys():
        key = column_key(named[role])
        keys_for[role] = (key,) if key else ()
    needed_roles = set(needed) | {role for role, name in named.items() if name}

    candidates = []
    for number, line in enumerate(itertools.islice(lines, HEADER_WITHIN), start=1):
        for delimiter in DELIMITERS:
            header = _as_header(line, number, delimiter, keys_for)
            if needed_roles <= header.places.keys():
                if "split" not in header.places and "split" not in named:
                    _adopt_split_column(header)
                return header
            candidates.append(header)
    raise _no_header_error(file, candidates, needed_roles)


def _as_header(line: str, number: int, delimiter: str, keys_for: dict[str, tuple[str, ...]]) -> Header:
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    keys = [column_key(name) for name in names]
    places = {}
    for role, wanted_keys in keys_for.items():
        present = [key for key in wanted_keys if key in keys]
        if present:
            places[role] = keys.index(present[0])
    return Header(number, delimiter, names, keys, places)


def _adopt_split_column(header: Header) -> None:
    """A column like `data_split` gives the splits, if it is the only one of its kind."""
    places = [place for place, key in enumerate(header.keys) if "split" in key and place not in header.places.values()]
    if len(places) == 1:
        header.places["split"] = places[0]
    elif places:
        names = [header.names[place] for place in places]
        warn(f"The columns {few(names)} are ignored. Name one in --columns split=NAME")


def _no_header_error(file: Path, candidates: list[Header], needed_roles: set[str]) -> DaermError:
    nothing = Header(0, ",", [], [], {})
    closest = max(candidates, key=lambda header: (len(header.places), len(header.names)), default=nothing)
    missing = sorted(needed_roles - closest.places.keys())
    found = few([name for name in closest.names if name], 30) or "none"
    example = ",".join(f"{role}=NAME" for role in missing)
    return DaermError(
        f"{file} has no header with a column for {' or '.join(missing)}. The columns found are {found}. "
        f"Name the right ones, as in --columns {example}"
    )
