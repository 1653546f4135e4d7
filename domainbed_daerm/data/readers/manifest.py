"""Manifests: a CSV or TSV with a row for each image."""

import csv
import functools
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...core.errors import DaermError
from ...settings.reading import Reading, warn_of_kept_reading
from ...storage.atomic import replacing
from ..names import tidy
from .header import Header, column_key, find_header
from .listing import LABEL_SEPARATOR, Listing
from .locator import Locator
from .split_column import splits_from
from .text import as_cell, from_cell
from .unused import warn_of_unused_sites

Columns = dict[str, list[str]]  # the cells of the column that plays each role


def read_manifest(text: str, file: Path, reading: Reading, needs_domain: bool = True) -> Listing:
    """The labelled images in the `text` of the manifest `file`. Without a column for them, the domains stay empty."""
    needed = ("path", "label", "domain") if needs_domain else ("path", "label")
    named = reading.named_columns()
    names_label_sets = "labels" in named
    if names_label_sets:
        named["label"] = named.pop("labels")

    lines = io.StringIO(text, newline="")
    with _explaining_csv_errors(file):
        header = find_header(lines, file, named, needed)
        _refuse_repeated_columns(header, file)
        line_numbers, columns = _read_columns(lines, header, file)
        _look_for_sites(text, header, file, named)
    if not line_numbers:
        raise DaermError(f"{file} has a header but no rows. Add one row per image.")

    locate = Locator(reading.start_of_paths(file))
    listing = Listing(
        paths=[locate(path) for path in columns["path"]],
        labels=columns["label"],
        domains=columns.get("domain", []),
        files=[file] * len(line_numbers),
        lines=line_numbers,
        has_sets=names_label_sets or header.key_of("label") == "labels",
    )
    for role in ("path", "label", "domain"):
        _refuse_empty_cells(columns.get(role, []), role, listing)

    split_column = columns.get("split")
    # A column called `set` or `phase` may be about something else.
    is_surely_split = "split" in named or header.key_of("split") == "split"
    if reading.ignore_split_column:
        if split_column and is_surely_split:
            warn_of_kept_reading(f"The split column of {file} is ignored, so test rows are trained on.")
        split_column = None
    codes = reading.split_codes()
    listing.splits = splits_from(split_column, columns.get("is_train"), listing.where, codes, is_surely_split)
    return listing


def read_paths(text: str, file: Path, reading: Reading) -> tuple[list[str], list[str] | None]:
    """The images of a manifest that need have no labels, and their domains if it has that column."""
    lines = io.StringIO(text, newline="")
    with _explaining_csv_errors(file):
        header = find_header(lines, file, reading.named_columns(), needed=("path",))
        rows = list(_rows(lines, header))
        _look_for_sites(text, header, file, reading.named_columns())

    def cells_of(role: str) -> list[str]:
        cells = []
        for line, row in rows:
            cell = from_cell(row[header.places[role]].strip())
            if not cell:
                raise DaermError(f"{file}, line {line} has no {role}. Fill in or delete it.")
            cells.append(cell)
        return cells

    locate = Locator(reading.start_of_paths(file))
    paths = [locate(cell) for cell in cells_of("path")]
    if "domain" not in header.places:
        return paths, None
    return paths, [tidy(cell) for cell in cells_of("domain")]


def write_manifest(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV, or a TSV if `path` is named so, in which no cell can be taken for a formula."""
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_as_text, header))
        writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> str:
    """A file's name need not be UTF-8, but the CSV must, so other bytes are escaped."""
    return as_cell(os.fsencode(str(cell)).decode("utf-8", "backslashreplace"))


@contextmanager
def _explaining_csv_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise DaermError(f"{file} is not valid CSV ({error}). Check its quotation marks.") from error


def _refuse_repeated_columns(header: Header, file: Path) -> None:
    for place in header.places.values():
        key = header.keys[place]
        if header.keys.count(key) > 1:
            raise DaermError(f"{file} has two columns named {key!r}. Remove or rename one.")


def _rows(lines: Iterator[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header that holds data, with its line number. Short rows are filled up with empty cells."""
    # Unless it is strict, an unclosed quotation mark swallows the rest of the file as one cell.
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width = len(header.keys)
    # One cell tells nearly every row from the header. A domain is quickest, since its few names are cached.
    telling_place = header.places.get("domain", header.places["path"])
    for row in reader:
        if not "".join(row).strip():
            continue
        row += [""] * (width - len(row))
        # Files that were joined repeat their header.
        may_be_header = column_key(row[telling_place]) == header.keys[telling_place]
        if may_be_header and [column_key(cell) for cell in row[:width]] == header.keys:
            continue
        yield header.line + reader.line_num, row


def _read_columns(lines: Iterator[str], header: Header, file: Path) -> tuple[list[int], Columns]:
    """The line number of each row, and the columns."""

    @functools.cache  # so that a million rows share a few strings
    def name_in(cell: str) -> str:
        return tidy(from_cell(cell.strip()))

    width = len(header.keys)
    path_place = header.places["path"]
    name_places = {role: place for role, place in header.places.items() if role != "path"}
    line_numbers = []
    columns: Columns = {role: [] for role in header.places}
    for line, row in _rows(lines, header):
        if len(row) > width and "".join(row[width:]).strip():
            raise DaermError(
                f"{file}, line {line} has more cells than the header. Quote values with {header.delimiter!r}."
            )
        line_numbers.append(line)
        columns["path"].append(from_cell(row[path_place].strip()))
        for role, place in name_places.items():
            columns[role].append(name_in(row[place]))
    return line_numbers, columns


def _look_for_sites(text: str, header: Header, file: Path, named: dict[str, str]) -> None:
    if "domain" in header.places or "domain" in named:
        return
    lines = itertools.islice(io.StringIO(text, newline=""), header.line, None)
    rows = [row for _, row in _rows(lines, header)]
    unused = {}
    for place, name in enumerate(header.names):
        if place not in header.places.values():
            unused[name] = [row[place].strip() for row in rows]
    warn_of_unused_sites(file, "column", unused)


def _refuse_empty_cells(column: list[str], role: str, listing: Listing) -> None:
    # A set of labels is empty too if it holds nothing but separators.
    filling = f"{LABEL_SEPARATOR} " if role == "label" and listing.has_sets else ""
    empty_rows = [row for row, cell in enumerate(column) if not cell.strip(filling)]
    if empty_rows:
        raise DaermError(
            f"{listing.where(empty_rows[0])} has no {role} ({len(empty_rows)} rows in all). Fill in or delete them."
        )
