"""A CSV or TSV file, as a program or a spreadsheet saved it. Manifests and tables of features are both read here."""

import csv
import io
import itertools
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from ...core.errors import DaermError, option, warn
from .cells import MISSING_NUMBER, MISSING_TEXT, Origin, as_name
from .numbers import marks_shown, number_in
from .roles import USUAL_NAMES, column_key
from .rows import Header, Rows

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 50  # lines

# The first rows are read as text, to see how the rest is written.
_SAMPLE_CELLS = 300_000
_FEWEST_SAMPLE_ROWS = 20
_MOST_SAMPLE_ROWS = 3000
_SAMPLE_COLUMNS = 200
_DISTINCT_CELLS = 50  # of each of those columns are looked at
_NO_MARK = "\x1f"  # With this for a decimal mark, pandas reads whole numbers and leaves the others as text.

_CHUNK_CELLS = 2**21
_FEWEST_CHUNK_ROWS = 2000
_LARGEST_SHORT = 2**24  # Past this, float32 cannot tell whole numbers apart.


class DelimitedFile:
    """A `TableSource` of text.

    Parameters
    ----------
    text, file
        The text, and the path that messages name.
    expected
        Names of columns, which help to find the header.
    """

    may_name_images = True

    def __init__(self, text: str, file: Path, expected: Sequence[str]) -> None:
        self.file = file
        self.name = str(file)
        self._content = text.encode()  # io.StringIO would take four times the memory
        head = list(itertools.islice(self._lines(), _HEADER_WITHIN))
        if "\0" in "".join(head):
            raise DaermError(f"{file} is not a text file. If it is, name its encoding with {option('encoding')}.")
        self.header = _likeliest_header(head, expected)
        self.names = [" ".join(as_name(name).split()) for name in self.header.names]
        if not any(self.names):
            raise DaermError(f"{file} is empty, or has no header. Name the columns in its first line.")

    def read(self, as_text: Collection[int]) -> tuple[pd.DataFrame, Origin]:
        """See `TableSource.read`."""
        others = [place for place in range(len(self.names)) if place not in as_text]
        sample_rows = min(max(_SAMPLE_CELLS // len(self.names), _FEWEST_SAMPLE_ROWS), _MOST_SAMPLE_ROWS)
        sample = self._parsed(limit=sample_rows, dtype=object, na_filter=False)[0].to_numpy()[:, others]
        marks = _decimal_marks(sample)
        decimal_mark = min(marks) if len(marks) == 1 else None
        is_plain = not marks and self.header.delimiter == ","

        frame, rows = self._parsed(
            dtype=dict.fromkeys(as_text, object),
            na_values=dict(zip(others, _missing_cells(sample))),
            keep_default_na=False,
            decimal=decimal_mark or ("." if is_plain else _NO_MARK),
        )
        # Where text begins far down a column, pandas has read the cells above it as numbers, and `01` as 1.
        objects = frame.select_dtypes("O", exclude="string")
        mixed = [place for place in objects if pd.api.types.infer_dtype(objects[place]) != "string"]
        if mixed:
            frame[mixed] = self._parsed(usecols=mixed, dtype=object, na_filter=False)[0]

        if rows.short_lines:
            warn(
                f"{len(rows.short_lines)} rows of {self.file} have fewer cells than the header; the first is line "
                f"{rows.short_lines[0]}. Their last cells count as missing."
            )
        return frame, Origin.of_lines(self.file, rows.lines, decimal_mark)

    def _lines(self) -> TextIO:
        return io.TextIOWrapper(io.BytesIO(self._content), encoding="utf-8")

    def _parsed(self, limit: int | None = None, **options: Any) -> tuple[pd.DataFrame, Rows]:
        rows = Rows(self._lines(), self.file, self.header, limit)
        chunk_rows = max(_CHUNK_CELLS // len(self.names), _FEWEST_CHUNK_ROWS)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # such a column is read again
                chunks = pd.read_csv(
                    rows, sep=self.header.delimiter, header=None, skipinitialspace=True, chunksize=chunk_rows, **options
                )
                frame = pd.concat(map(_compact, chunks), ignore_index=True)
        except pd.errors.EmptyDataError as error:
            raise DaermError(f"{self.file} has a header but no rows. Add one for each input.") from error
        except pd.errors.ParserError as error:
            raise DaermError(f"{self.file} is not valid CSV ({error}). Check its quotation marks.") from error
        if len(frame) != len(rows.lines):
            raise DaermError(f"{self.file} is not valid CSV, since some rows run together. Check its quotation marks.")
        return frame, rows


def _likeliest_header(head: list[str], expected: Sequence[str]) -> Header:
    """The row that has the most of the names that are looked for, and among those the fullest."""
    wanted_keys = {*map(column_key, expected), *itertools.chain(*USUAL_NAMES.values())} - {""}

    def likelihood(header: Header) -> tuple[int, int, int]:
        filled_cells = [name for name in header.names if name.strip()]
        return len(wanted_keys.intersection(map(column_key, filled_cells))), len(filled_cells), -header.line

    return max(_candidates(head), key=likelihood, default=Header(0, ",", []))


def _candidates(head: list[str]) -> Iterator[Header]:
    for delimiter in _DELIMITERS:
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # With the wrong delimiter, a wide row is a single cell, and too long for one.
            for names in reader:
                yield Header(reader.line_num, delimiter, names)


def _decimal_marks(sample: np.ndarray) -> set[str]:
    """Those that the columns of numbers show."""
    marks: set[str] = set()
    for column in sample.T[:: sample.shape[1] // _SAMPLE_COLUMNS + 1]:
        cells = [cell for cell in pd.unique(column) if cell.strip().lower() not in MISSING_NUMBER]
        numbers = [number_in(cell) for cell in cells[:_DISTINCT_CELLS]]
        if None not in numbers:
            marks |= marks_shown(numbers)
    return marks


def _missing_cells(sample: np.ndarray) -> Iterator[set[str]]:
    """What pandas is to take for missing in each column. `None` or `-` may be a category, but not among numbers."""
    words = {cell for cell in pd.unique(sample.ravel()) if cell.strip().lower() in MISSING_NUMBER} - MISSING_TEXT
    for column in sample.T:
        is_among_numbers = not words.isdisjoint(column) and any(map(number_in, pd.unique(column)[:_DISTINCT_CELLS]))
        yield MISSING_TEXT | words if is_among_numbers else MISSING_TEXT


def _compact(chunk: pd.DataFrame) -> pd.DataFrame:
    """With its numbers in half the bytes, except in the columns that the checks must see with all their digits."""
    columns = {}
    for place, cells in chunk.items():
        values = cells.to_numpy()
        is_short = values.dtype.kind in "if" and not (np.abs(values) >= _LARGEST_SHORT).any()
        columns[place] = values.astype(np.float32) if is_short else cells
    return pd.DataFrame(columns, copy=False)
