"""Reads text and configuration files however an editor or spreadsheet saved them."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import DaermError, warn

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# What a spreadsheet would run as a formula. A plain signed number is harmless.
_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]+$))")
_HEAD_BYTES = 2**21
ENCODING_FIX = "name its encoding with --encoding"


class Decoded(NamedTuple):
    """Text, and the encoding in which its file has it."""

    text: str
    encoding: str


def read_text(path: Path, encoding: str | None = None, fix: str = ENCODING_FIX) -> str:
    """The text of a file. `encoding` is the one that the user named, and `fix` ends a message about a wrong one."""
    return _decoded(_read_bytes(path), path, encoding, fix).text


def read_head(path: Path, encoding: str | None = None) -> Decoded:
    """As `read_text`, for only the first lines of a file that may be too large to hold as text."""
    content = _read_bytes(path, _HEAD_BYTES)
    if len(content) == _HEAD_BYTES:
        # The cut must split no character. In UTF-16, which has zero bytes, those lie at even places.
        end = max(content.rfind(b"\n"), content.rfind(b"\r"))
        content = content[: end - end % 4 if b"\0" in content else end]
    return _decoded(content, path, encoding, ENCODING_FIX)


def _read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit)
    except OSError as error:
        raise DaermError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not content:
        raise DaermError(f"{path} is empty. Fill it in, or leave it out.")
    return content


def _decoded(content: bytes, path: Path, encoding: str | None, fix: str) -> Decoded:
    from bs4 import UnicodeDammit  # It is slow to import.

    decoded = UnicodeDammit(content, user_encodings=[encoding] if encoding else ["utf-8", "windows-1252"])

    text = decoded.unicode_markup or ""
    if "\0" in text[:1024]:
        raise DaermError(f"{path} is not a text file in UTF-8. If it is text, {fix}.")
    used = decoded.original_encoding or "ascii"
    _report_encoding(path, used, encoding, fix)
    return Decoded(text, used)


def _report_encoding(path: Path, used: str, named: str | None, fix: str) -> None:
    """A wrong encoding garbles names without any error, so one that is neither Unicode nor named is never silent."""
    is_as_named = named is not None and codecs.lookup(used).name == codecs.lookup(named).name
    if is_as_named or used.startswith("utf"):
        return
    if named or used != "windows-1252":
        raise DaermError(f"{path} is not in {named or 'utf-8 or windows-1252'}. Save it as UTF-8, or {fix}.")
    warn(f"{path} is not Unicode, so it is read as Windows-1252. If names look wrong, {fix}.")


def read_config(path: Path) -> dict[str, Any]:
    """A TOML or JSON file that holds one table."""
    text = read_text(path, fix="save it as UTF-8")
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


def as_cell(text: str) -> str:
    """`text` for a CSV. A leading apostrophe keeps a spreadsheet from running it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_cell(cell: str) -> str:
    """The inverse of `as_cell`."""
    if cell.startswith("'") and _FORMULA.match(cell[1:]):
        return cell[1:]
    return cell
