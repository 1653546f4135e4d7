"""Manifests: a CSV or TSV with the columns path, label and domain."""

import csv
import functools
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..core.errors import DaermError
from ..storage.atomic import replacing
from .listing import Listing, tidy
from .text import as_cell, from_cell, read_text

LABEL_SEPARATOR = "|"
_HEADER_WITHIN = 50
# `labels` holds a set of labels per row, joined by LABEL_SEPARATOR.
_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "labels", "class"),
    "domain": ("domain",),
}
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_manifest(path: Path) -> Listing:
    text = read_text(path)
    try:
        return _parse(text, path)
    except csv.Error as error:
        raise DaermError(f"{path} is not valid CSV ({error}). Check its quotation marks.") from error


def write_manifest(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerows([as_cell(str(cell)) for cell in row] for row in itertools.chain([header], rows))


def _parse(text: str, path: Path) -> Listing:
    lines = io.StringIO(text, newline="")
    delimiter, header, skipped = _find_header(lines, path)
    at = {role: next(header.index(n) for n in names if n in header) for role, names in _COLUMNS.items()}
    if "istrain" in header:
        at["is_train"] = header.index("istrain")
    if repeated := [header[i] for i in at.values() if header.count(header[i]) > 1]:
        raise DaermError(f"{path} has two columns named {repeated[0]!r}. Remove or rename one.")
    separator = LABEL_SEPARATOR if header[at["label"]] == "labels" else None
    # Cached, so that a million rows share a few objects.
    name_of = functools.cache(tidy)
    labels_of = functools.cache(
        lambda cell: tuple(sorted({tidy(name) for name in (cell.split(separator) if separator else [cell])} - {""}))
    )
    locate, listing, first_line = _Locator(path.parent), Listing(), dict[str, int]()
    for line, row in _rows(lines, delimiter, skipped):
        where = f"{path}, line {line}"
        if any(cell.strip() for cell in row[len(header) :]):
            raise DaermError(f"{where} has more cells than the header. Put values with {delimiter!r} in quotes.")
        cells = {role: from_cell(row[i].strip()) if i < len(row) else "" for role, i in at.items()}
        if cells["domain"].lower() == "domain" and _keys(row)[: len(header)] == header:
            continue  # files that were joined repeat their header
        if not all(cells.values()) or not labels_of(cells["label"]):
            role = next((role for role, cell in cells.items() if not cell), "label")
            raise DaermError(f"{where} has no {role}. Fill it in, or delete the row.")
        file = locate(cells["path"])
        if first_line.setdefault(file, line) != line:
            raise DaermError(
                f"{where} repeats the image of line {first_line[file]}, so it could be both trained on and scored. "
                f"Keep one row. For several labels, name the column `labels` and join them with {LABEL_SEPARATOR!r}."
            )
        listing.paths.append(file)
        listing.labels.append(labels_of(cells["label"]))
        listing.domains.append(name_of(cells["domain"]))
        if "is_train" in cells:
            if cells["is_train"].lower() not in _TRUTH:
                raise DaermError(f"{where}: is_train is {cells['is_train']!r}. Write true or false.")
            listing.is_train.append(_TRUTH[cells["is_train"].lower()])
    if not listing.paths:
        raise DaermError(f"{path} has a header but no rows. Add one row per image.")
    return listing


def _keys(row: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.lower()) for cell in row]


def _find_header(lines: io.StringIO, path: Path) -> tuple[str, list[str], int]:
    """Reads up to and including the header. Titles and blank rows may come before it."""
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN), start=1):
        for delimiter in ",\t;|":
            header = _keys(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            if all(any(name in header for name in names) for names in _COLUMNS.values()):
                return delimiter, header, number
    raise DaermError(f"{path} has no header with the columns path, label and domain. Make that its first row.")


def _rows(lines: io.StringIO, delimiter: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    # Strict, or an unclosed quotation mark would swallow the rest of the file as one cell.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in reader:
        if "".join(row).strip():
            yield skipped + reader.line_num, row


class _Locator:
    """Turns a manifest's paths into this machine's. Plain ASCII paths never touch the disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = os.path.realpath(folder)  # so that ".." means what it does on disk

    def __call__(self, written: str) -> str:
        path = os.path.normpath(os.path.join(self.folder, written))
        if (written.isascii() and "\\" not in written and written[1:2] != ":") or os.path.exists(path):
            return path
        parts = written.replace("\\", "/").split("/")
        # C:\photos\a\b.jpg was written on another machine: look for its longest tail beside the manifest.
        foreign = bool(re.match(r"[A-Za-z]:[\\/]|\\\\", written))
        tails = ["/".join(parts[i:]).lstrip("/") for i in range(1, len(parts))] if foreign else ["/".join(parts)]
        forms = (unicodedata.normalize(form, tail) for tail in tails for form in ("NFC", "NFD"))
        candidates = [os.path.normpath(os.path.join(self.folder, tail)) for tail in forms]
        return next((c for c in candidates if os.path.exists(c)), path if foreign else candidates[0])
