"""Reads text and configuration files however an editor or spreadsheet saved them."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any

from ...core.errors import DaermError, warn

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]+$))")  # a plain signed number is harmless
_PACKED = "is an archive. Unpack it first, and give the folder."
_OTHER_KINDS = dict.fromkeys([".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"], _PACKED)
_OTHER_KINDS |= dict.fromkeys([".xlsx", ".xls", ".ods", ".parquet"], "is not text. Save it as CSV.")
_OTHER_KINDS[".npy"] = "holds a single array. Save x, y and domain together, with numpy.savez, in an .npz."


def read_text(path: Path, encoding: str | None = None, fix: str = "name its encoding with --encoding") -> str:
    from bs4 import UnicodeDammit

    try:
        with path.open("rb") as file:
            head = file.read(1024)
            wide = encoding or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            if path.suffix.lower() in _OTHER_KINDS or (b"\0" in head and not wide):
                problem = _OTHER_KINDS.get(path.suffix.lower(), f"is not a text file in UTF-8. If it is text, {fix}.")
                raise DaermError(f"{path} {problem}")
            raw = head + file.read()
    except OSError as error:
        raise DaermError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not raw:
        raise DaermError(f"{path} is empty. Fill it in, or leave it out.")
    # These are tried in order, after any byte-order mark. Statistical detection garbles short files.
    expected = [encoding or "utf-8", *([] if encoding else ["windows-1252"])]
    decoded = UnicodeDammit(raw, user_encodings=expected)
    used = codecs.lookup(decoded.original_encoding or expected[0]).name
    marked = used.startswith(("utf-16", "utf-32")) or (used == "utf-8" and raw.startswith(codecs.BOM_UTF8))
    text = decoded.unicode_markup or ""
    if decoded.contains_replacement_characters or not (marked or used in [codecs.lookup(e).name for e in expected]):
        raise DaermError(f"{path} is not in {' or '.join(expected)}. Save it as UTF-8, or {fix}.")
    if used == "cp1252" and not encoding:
        warn(f"{path} is not Unicode, so it is read as Windows-1252. If names look wrong, {fix}.")
    return text


def read_config(path: Path) -> dict[str, Any]:
    """A TOML or JSON file that holds one table."""
    text = read_text(path, fix="save it as UTF-8")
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
