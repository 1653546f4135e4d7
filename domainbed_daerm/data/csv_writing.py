"""Writes CSV files in which a user's text stays text."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..storage.atomic import replacing

# What a spreadsheet would run as a formula. A plain signed number is harmless.
_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]+$))")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV, or a TSV if `path` is named so, in which no cell can be taken for a formula."""
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_as_text, header))
        writer.writerows(map(_as_text, row) for row in rows)


def as_cell(text: str) -> str:
    """`text` for a CSV. A leading apostrophe keeps a spreadsheet from running it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_cell(cell: str) -> str:
    """The inverse of `as_cell`."""
    if cell.startswith("'") and _FORMULA.match(cell[1:]):
        return cell[1:]
    return cell


def _as_text(cell: object) -> str:
    """A file's name need not be UTF-8, but the CSV must, so other bytes are escaped."""
    return as_cell(os.fsencode(str(cell)).decode("utf-8", "backslashreplace"))
