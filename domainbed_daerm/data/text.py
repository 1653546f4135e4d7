"""Text files: reading them however they were saved, and writing CSV."""

import csv
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
from ..storage.files import replacing

# Reads text and configuration files however an editor or spreadsheet saved them.

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file in Unicode, in Windows-1252, or in the `encoding` that the user has named."""
    from bs4 import UnicodeDammit  # It is slow to import.

    return UnicodeDammit(path.read_bytes(), user_encodings=[encoding or "utf-8", "windows-1252"]).unicode_markup or ""


def read_config(path: Path) -> dict[str, Any]:
    """A TOML or JSON file that holds one table."""
    text = read_text(path)
    if not text.strip():  # That is more likely a failed copy than a wish for the defaults.
        raise DaermError(f"{path} is empty. Put the options in it, or leave it out.")
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return parse_json_object(text, str(path))
    with_plain_newlines = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        return tomllib.loads(with_plain_newlines)
    except (ValueError, RecursionError) as error:
        raise DaermError(f"{path} is not valid TOML: {error}. Write `name = value`, with text in quotes.") from error


def parse_json_object(text: str, origin: str) -> dict[str, Any]:
    """The JSON object in `text`, which may give no key twice. `origin` is the file or flag that messages name."""
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DaermError(f'{origin} is not valid JSON: {error}. It should look like {{"lr": 0.001}}.') from error
    if not isinstance(parsed, dict):
        raise DaermError(f'{origin} must be a JSON object, like {{"lr": 0.001}}.')
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key!r} is given twice")
        table[key] = value
    return table


# Writes CSV files in which a user's text stays text.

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
