"""Reads text and configuration files however an editor or spreadsheet saved them."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any

from ..core.errors import DaermError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]+$))")  # a plain signed number is harmless


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DaermError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise DaermError(f"{path} is not a text file in a known encoding. Save it as UTF-8.")


def read_config(path: Path) -> dict[str, Any]:
    """A TOML or JSON file that holds one table."""
    text = read_text(path)
    if not text.strip():  # more likely a failed copy than a wish for the defaults
        raise DaermError(f"{path} is empty. Put the options in it, or leave it out.")
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return parse_json_object(text, str(path))
    try:
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise DaermError(f"{path} is not valid TOML: {error}. Write `name = value`, with text in quotes.") from error


def parse_json_object(text: str, origin: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DaermError(f'{origin} is not valid JSON: {error}. It should look like {{"lr": 0.001}}.') from error
    if not isinstance(parsed, dict):
        raise DaermError(f'{origin} must be a JSON object, like {{"lr": 0.001}}.')
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"{repeated[0]!r} is given twice")
    return dict(pairs)


def as_cell(text: str) -> str:
    """`text` for a CSV. A leading apostrophe keeps a spreadsheet from running it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell
