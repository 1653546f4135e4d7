"""One CSV, TSV or parquet file as a DataFrame."""

import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from ...core.errors import DaermError, warn
from .cells import MISSING_NUMBER, MISSING_TEXT, Cells, Origin, as_name
from .numbers import marks_shown, number_in
from .other_formats import is_parquet
from .rows import Rows
from .table_header import likeliest_header
from .text import ENCODING_FIX, read_head

# The first rows are read as text, to see how the rest is written, and to refuse a hopeless column early.
_SAMPLE_CELLS = 300_000
_FEWEST_SAMPLE_ROWS = 20
_MOST_SAMPLE_ROWS = 3000
_DISTINCT_CELLS = 50  # of each column of those rows are looked at

_CHUNK_CELLS = 2**20
_FEWEST_CHUNK_ROWS = 2000
_LARGEST_SHORT = 2**24  # Past this, float32 cannot tell whole numbers apart.


class TableFile(Protocol):
    """A table whose columns' `names` are known, and whose rows have yet to be read."""

    names: list[str]

    def read(self, places: list[int], as_text: Collection[int]) -> tuple[pd.DataFrame, Origin]:
        """The columns at `places`, labelled by those numbers. The cells of those in `as_text` keep their spelling."""


def open_table_file(file: Path, encoding: str | None, expected: Sequence[str]) -> TableFile:
    """The table in `file`. The `expected` names of columns help to find its header."""
    return ParquetFile(file) if is_parquet(file) else DelimitedFile(file, encoding, expected)


class ParquetFile:
    """A `TableFile` whose columns state their types."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            frame = pd.read_parquet(file, engine="pyarrow")
        except ImportError as error:
            raise DaermError('Parquet is an extra. Run `pip install "domainbed-daerm[parquet]"`.') from error
        except (ValueError, OSError, NotImplementedError) as error:
            raise DaermError(f"Cannot read {file} as parquet ({error}). Save it again.") from error
        # An index with a name, such as the sites, was a column once. One without is pandas' own count of the rows.
        named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        self.frame = frame.reset_index(named_levels) if named_levels else frame
        self.names = [as_name(name) for name in self.frame.columns]

    def read(self, places: list[int], as_text: Collection[int]) -> tuple[pd.DataFrame, Origin]:
        """See `TableFile.read`."""
        columns = {place: self.frame.iloc[:, place].array for place in places}
        return pd.DataFrame(columns, copy=False), Origin(str(self.file), lambda row: f"{self.file}[{row}]")


class DelimitedFile:
    """A `TableFile` of text, as a program or a spreadsheet saved it."""

    def __init__(self, file: Path, encoding: str | None, expected: Sequence[str]) -> None:
        self.file = file
        head = read_head(file, encoding)
        self.encoding = head.encoding
        self.header = likeliest_header(head.text, expected)
        self.names = [" ".join(as_name(name).split()) for name in self.header.names]
        if not any(self.names):
            raise DaermError(f"{file} has no header. Name the columns in its first line.")

    def read(self, places: list[int], as_text: Collection[int]) -> tuple[pd.DataFrame, Origin]:
        """See `TableFile.read`."""
        sample_rows = min(max(_SAMPLE_CELLS // len(self.names), _FEWEST_SAMPLE_ROWS), _MOST_SAMPLE_ROWS)
        sample, _ = self._parsed(places, sample_rows, dtype=object, na_filter=False)

        text_places = set(as_text)
        missing_cells = {}
        marks: set[str] = set()
        for place in places:
            if place in as_text:
                continue
            Cells(sample[place], self.names[place], Origin.in_memory()).refuse_too_many_texts()
            cells = sample[place].unique().tolist()
            blanks = {cell for cell in cells if cell.strip().lower() in MISSING_NUMBER}
            numbers = [number_in(cell) for cell in [cell for cell in cells if cell not in blanks][:_DISTINCT_CELLS]]
            if None in numbers:
                text_places.add(place)
            # `None` or `-` may be a category, unless it stands among numbers.
            missing_cells[place] = MISSING_TEXT | blanks | MISSING_NUMBER if any(numbers) else MISSING_TEXT
            if None not in numbers:
                marks |= marks_shown(numbers)

        decimal_mark = min(marks) if len(marks) == 1 else None
        if decimal_mark is None and (marks or self.header.delimiter != ","):
            text_places = set(places)  # Otherwise pandas would settle what `1.234` means.
        frame, rows = self._parsed(
            places,
            dtype=dict.fromkeys(text_places, object),
            na_values={place: missing_cells[place] for place in missing_cells.keys() - text_places},
            keep_default_na=False,
            decimal=decimal_mark or ".",
        )
        if rows.short_lines:
            warn(
                f"{len(rows.short_lines)} rows of {self.file} have fewer cells than the header; the first is line "
                f"{rows.short_lines[0]}. Their last cells count as missing."
            )
        return frame, Origin(str(self.file), lambda row: f"{self.file}, line {rows.lines[row]}", decimal_mark)

    def _parsed(self, places: list[int], limit: int | None = None, **options: Any) -> tuple[pd.DataFrame, Rows]:
        try:
            with self.file.open(encoding=self.encoding) as text, warnings.catch_warnings():
                # A column of numbers that holds some text further down is judged later, and by its name.
                warnings.simplefilter("ignore", pd.errors.DtypeWarning)
                rows = Rows(text, self.file, self.header, limit)
                chunks = pd.read_csv(
                    rows,
                    sep=self.header.delimiter,
                    header=None,
                    usecols=places,
                    skipinitialspace=True,
                    chunksize=max(_CHUNK_CELLS // len(self.names), _FEWEST_CHUNK_ROWS),
                    **options,
                )
                frame = pd.concat(map(_compact, chunks), ignore_index=True)
        except UnicodeError as error:
            raise DaermError(f"{self.file} is not all {self.encoding}. Save it as UTF-8, or {ENCODING_FIX}.") from error
        except pd.errors.EmptyDataError as error:
            raise DaermError(f"{self.file} has a header but no rows. Add one for each input.") from error
        except DaermError:
            raise
        except ValueError as error:
            raise DaermError(f"{self.file} is not valid CSV ({error}). Check its quotation marks.") from error
        if len(frame) != len(rows.lines):
            raise DaermError(f"{self.file} is not valid CSV, since some rows run together. Check its quotation marks.")
        return frame, rows


def _compact(chunk: pd.DataFrame) -> pd.DataFrame:
    """With its numbers in half the bytes, except in the columns that the checks must see with all their digits."""
    columns = {}
    for place, cells in chunk.items():
        values = cells.to_numpy()
        is_short = values.dtype.kind in "if" and not (np.abs(values) >= _LARGEST_SHORT).any()
        columns[place] = values.astype(np.float32) if is_short else cells
    return pd.DataFrame(columns, copy=False)
