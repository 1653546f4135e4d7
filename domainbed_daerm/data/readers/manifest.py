"""Manifests: a CSV or TSV with a row for each image."""

import csv
import functools
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...core.errors import DaermError, few, warn
from ...settings.reading import FirstReading, Reading
from ...storage.atomic import replacing
from ..names import tidy
from .listing import Listing
from .locator import Locator
from .split_column import splits_from
from .text import as_cell, from_cell

_HEADER_WITHIN = 50
_NEEDED = ("path", "label", "domain")
_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "labels", "class"),  # `labels` holds a set of labels per row
    "domain": ("domain",),
    "is_train": ("istrain",),
    "split": ("split", "subset", "partition", "set", "usage", "phase"),
}


def read_manifest(text: str, file: Path, reading: Reading) -> Listing:
    try:
        return _parse(io.StringIO(text, newline=""), file, reading)
    except csv.Error as error:
        raise DaermError(f"{file} is not valid CSV ({error}). Check its quotation marks.") from error


def read_paths(text: str, file: Path, reading: Reading) -> tuple[list[str], list[str] | None]:
    """The images of a manifest that need have no labels, and their domains if it has that column."""
    lines = io.StringIO(text, newline="")
    try:
        delimiter, header, at, skipped = _find_header(lines, file, reading.named_columns(), ("path",))
        rows = [(line, row + [""] * len(header)) for line, row in _rows(lines, delimiter, skipped)]
    except csv.Error as error:
        raise DaermError(f"{file} is not valid CSV ({error}). Check its quotation marks.") from error
    rows = [(line, row) for line, row in rows if list(map(_key, row[: len(header)])) != header]
    columns = {role: [from_cell(row[at[role]].strip()) for _, row in rows] for role in at.keys() & {"path", "domain"}}
    for role, cells in columns.items():
        if "" in cells:
            raise DaermError(f"{file}, line {rows[cells.index('')][0]} has no {role}. Fill in or delete it.")
    domains = [tidy(cell) for cell in columns["domain"]] if "domain" in columns else None
    return list(map(Locator(file.parent), columns["path"])), domains


def write_manifest(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def text(cell: object) -> str:  # a file's name need not be UTF-8, but the CSV must
        return as_cell(os.fsencode(str(cell)).decode("utf-8", "backslashreplace"))

    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerows(map(text, row) for row in itertools.chain([header], rows))


def _parse(lines: io.StringIO, file: Path, reading: Reading) -> Listing:
    named = reading.named_columns()
    delimiter, header, at, skipped = _find_header(lines, file, {k.removesuffix("s"): v for k, v in named.items()})
    if repeated := [header[i] for i in at.values() if header.count(header[i]) > 1]:
        raise DaermError(f"{file} has two columns named {repeated[0]!r}. Remove or rename one.")
    name_of = functools.cache(lambda cell: tidy(from_cell(cell.strip())))  # so that a million rows share few objects
    columns: dict[str, list[str]] = {role: [] for role in at}
    listing, locate, width = Listing(), Locator(file.parent), len(header)
    cells = [(columns[role].append, i) for role, i in at.items() if role != "path"]
    for line, row in _rows(lines, delimiter, skipped):
        if len(row) > width and "".join(row[width:]).strip():
            raise DaermError(f"{file}, line {line} has more cells than the header. Quote values with {delimiter!r}.")
        row += [""] * (width - len(row))
        if _key(row[at["domain"]]) == header[at["domain"]] and list(map(_key, row[:width])) == header:
            continue  # files that were joined repeat their header
        columns["path"].append(from_cell(row[at["path"]].strip()))
        listing.lines.append(line)
        for append, i in cells:
            append(name_of(row[i]))
    if not listing.lines:
        raise DaermError(f"{file} has a header but no rows. Add one row per image.")
    listing.files, listing.has_sets = [file] * len(listing.lines), "labels" in named or header[at["label"]] == "labels"
    for role in _NEEDED:
        empty = {
            cell for cell in set(columns[role]) if not cell.strip("| " if role == "label" and listing.has_sets else "")
        }
        if rows := [row for row, cell in enumerate(columns[role]) if cell in empty] if empty else []:
            raise DaermError(
                f"{listing.where(rows[0])} has no {role} ({len(rows)} rows in all). Fill in or delete them."
            )
    listing.paths, listing.labels, listing.domains = (
        list(map(locate, columns["path"])),
        columns["label"],
        columns["domain"],
    )
    is_sure = "split" in named or ("split" in at and header[at["split"]] == "split")
    split = columns.get("split")
    if split and is_sure and isinstance(reading, FirstReading):
        reading.suspect(f"The split column of {file} is ignored, so test rows are trained on.")
    split = None if isinstance(reading, FirstReading) else split
    listing.splits = splits_from(split, columns.get("is_train"), listing.where, is_sure)
    return listing


@functools.lru_cache(4096)
def _key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _find_header(
    lines: io.StringIO, file: Path, named: dict[str, str], roles: Sequence[str] = _NEEDED
) -> tuple[str, list[str], dict[str, int], int]:
    """Reads up to and including the header. Titles and blank rows may come before it."""
    wanted = {role: tuple(filter(None, [_key(named[role])])) if role in named else v for role, v in _COLUMNS.items()}
    needed, closest = {*roles, *(role for role, name in named.items() if name)}, (0, 0, [""], set[str]())
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN), start=1):
        for delimiter in ",\t;|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = list(map(_key, cells))
            found = {role: [header.index(name) for name in names if name in header] for role, names in wanted.items()}
            at = {role: places[0] for role, places in found.items() if places}
            if needed <= at.keys():
                others = [i for i, name in enumerate(header) if "split" in name and i not in at.values()]
                if "split" not in {*at, *named} and len(others) == 1:
                    at["split"] = others[0]
                elif "split" not in {*at, *named} and others:
                    warn(f"The columns {few([cells[i] for i in others])} are ignored. Name one in --columns split=NAME")
                return delimiter, header, at, number
            closest = max(closest, (len(at), len(cells), cells, set(at)), key=lambda candidate: candidate[:2])
    missing = sorted(needed - closest[3])
    raise DaermError(
        f"{file} has no header with a column for {' or '.join(missing)}. The columns found are "
        f"{few([cell for cell in closest[2] if cell], 30) or 'none'}. Name the right ones, as in "
        f"--columns {','.join(f'{role}=NAME' for role in missing)}"
    )


def _rows(lines: io.StringIO, delimiter: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    # Strict, or an unclosed quotation mark would swallow the rest of the file as one cell.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in reader:
        if "".join(row).strip():
            yield skipped + reader.line_num, row
