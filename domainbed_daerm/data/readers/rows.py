"""The rows of a CSV or TSV, checked one by one on their way to pandas."""

import csv
import itertools
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from ...core.errors import DaermError
from ...core.progress import progress

_ROWS_AT_ONCE = 256
_FILLING = ' \t\n"\u00a0\x1a'  # A row of only these is blank. Old Windows programs end a file with the last.


class Header(NamedTuple):
    """The line that names the columns: its number from 1, what separates its cells, and those cells."""

    line: int
    delimiter: str
    names: list[str]


class Rows:
    """A file-like object with the rows below a header, each with exactly the header's number of cells.

    Left to itself, pandas fills up short rows and may cut long ones without a word, and knows no line numbers. Blank
    rows are left out here, and so are repeats of the header, which files have that were joined.

    Parameters
    ----------
    text, file
        The open file at its start, and the path that messages name.
    header
        Its header.
    limit
        The most rows to give.

    Attributes
    ----------
    lines
        The line on which each row begins that has been given out.
    short_lines
        The lines of the rows that had too few cells.
    """

    def __init__(self, text: TextIO, file: Path, header: Header, limit: int | None = None) -> None:
        self.file = file
        self.header = header
        self.lines = array("q")
        self.short_lines: list[int] = []
        rows = itertools.islice(self._checked_rows(text), limit)
        self._rows = iter(progress(rows, f"Reading {file.name}", unit=" rows", leave=False))

    def __iter__(self) -> Iterator[str]:
        return self._rows

    def read(self, size: int = -1) -> str:
        """The next few rows, whatever the `size`, or nothing at the end."""
        return "".join(itertools.islice(self._rows, _ROWS_AT_ONCE))

    def _checked_rows(self, text: TextIO) -> Iterator[str]:
        delimiter = self.header.delimiter
        width = len(self.header.names)
        filling = delimiter + _FILLING
        header_lines = list(itertools.islice(text, self.header.line))
        header_text = header_lines[-1]
        header_repeats = (header_text, "\ufeff" + header_text)

        next_number = self.header.line + 1
        for line in text:
            number = next_number
            next_number += 1
            is_blank = line[0] in filling and not line.strip(filling)
            if is_blank or line in header_repeats:
                continue
            # Counting is several times as fast as parsing, and clears nearly every row.
            is_plain = line.count(delimiter) == width - 1 and ('"' not in line or line.count('"') % 2 == 0)
            if not is_plain:
                line = self._fitted(itertools.chain([line], text), number)
                next_number = number + line.count("\n")
            self.lines.append(number)
            yield line

    def _fitted(self, lines: Iterator[str], number: int) -> str:
        """The row at the start of `lines`, written anew with as many cells as the header has."""
        delimiter = self.header.delimiter
        width = len(self.header.names)
        try:
            # Unless it is strict, an unclosed quotation mark swallows the rest of the file as one cell.
            cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise DaermError(
                f"{self.file}, line {number} is not valid CSV ({error}). Check its quotation marks."
            ) from error
        if "".join(cells[width:]).strip():
            raise DaermError(
                f"{self.file}, line {number} has {len(cells)} cells, and the header has {width}. Name every column, "
                f"and put values with {delimiter!r} in quotation marks."
            )
        if any(name.strip() for name in self.header.names[len(cells) :]):
            self.short_lines.append(number)
        cells += [""] * (width - len(cells))
        quoted = ['"' + cell.replace('"', '""') + '"' for cell in cells[:width]]
        return delimiter.join(quoted) + "\n"
