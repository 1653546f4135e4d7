"""The formats that a table may have. Each is a `TableSource`, and a new one needs no change to any other file."""

import csv
import io
import itertools
import os
import warnings
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TextIO

import numpy as np
import pandas as pd

from ...core.errors import DaermError, option, warn
from ...core.progress import progress
from ...settings.reading import Reading
from ..text import read_text
from .cells import MISSING_NUMBER, MISSING_TEXT, Origin, as_name, marks_shown, number_in
from .listing import is_list, read_list
from .roles import USUAL_NAMES, column_key

# Where a table's cells come from: a text file, parquet, a list of images, or a DataFrame.


class TableSource(Protocol):
    """A table whose columns are known, and whose rows may have yet to be read.

    Attributes
    ----------
    name
        What messages call it.
    names
        Those of its columns.
    may_name_images
        Whether a column with a name like `path` makes it a manifest.
    """

    name: str
    names: list[str]
    may_name_images: bool

    def read(self, as_text: Collection[int]) -> tuple[pd.DataFrame, Origin]:
        """All columns, in order. The cells of those at the places `as_text` keep their spelling."""


class FrameSource:
    """A `TableSource` whose cells have their types already."""

    may_name_images = False

    def __init__(self, frame: pd.DataFrame, origin: Origin) -> None:
        self.frame = frame
        self.origin = origin
        self.name = origin.name
        self.names = [as_name(name) for name in frame.columns.tolist()]

    def read(self, as_text: Collection[int]) -> tuple[pd.DataFrame, Origin]:
        """See `TableSource.read`."""
        return self.frame, self.origin


class ImageList(FrameSource):
    """The `path label` lines of a list, as a manifest."""

    may_name_images = True


def open_table_file(file: Path, reading: Reading, expected: Sequence[str]) -> TableSource:
    """The table in `file`. The `expected` names of columns help to find its header."""
    read_frame = _parquet_frame if is_parquet(file) else _FRAME_READERS.get(file.suffix.lower())
    if read_frame is not None:
        return FrameSource(read_frame(file), Origin(str(file), lambda row: f"{file}[{row}]", declares_types=True))
    refuse_other_format(file)
    text = read_text(file, reading.encoding)
    if is_list(text):
        return ImageList(*read_list(text, file, reading))
    return DelimitedFile(text, file, expected)


def _parquet_frame(path: Path) -> pd.DataFrame:
    """A file, or a folder of them. The names of a partitioned folder's subfolders give columns too."""
    try:
        import pyarrow
        from pyarrow import dataset
    except ImportError as error:
        raise DaermError('Parquet is an extra. Run `pip install "domainbed-daerm[parquet]"`.') from error
    try:
        partitioning = dataset.HivePartitioning.discover(infer_dictionary=True) if path.is_dir() else None
        files = dataset.dataset(os.fspath(path), partitioning=partitioning)
        # Left to itself, pyarrow takes the columns of the first file for those of all.
        schemas = [files.schema, *(file.physical_schema for file in files.get_fragments())]
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        table = dataset.FileSystemDataset(list(files.get_fragments()), schema, files.format).to_table()
    except (ValueError, TypeError, OSError, NotImplementedError) as error:
        raise DaermError(f"Cannot read {path} as parquet ({error}). Save it again.") from error
    frame = table.to_pandas()
    # An index with a name, such as the sites, was a column once. One without is pandas' own count of the rows.
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame.columns])
    # pyarrow gives categories back only if they are text.
    described = (table.schema.pandas_metadata or {}).get("columns", [])
    categories = {column["name"] for column in described if column["pandas_type"] == "categorical"}
    return frame.astype(dict.fromkeys(categories.intersection(frame.columns), "category"))


# The formats whose files say what type each column has, by their suffix. A new one needs only an entry here.
_FRAME_READERS: dict[str, Callable[[Path], pd.DataFrame]] = {".parquet": _parquet_frame, ".pq": _parquet_frame}


def is_named_as_table(path: Path) -> bool:
    """Whether the path's name says that it holds a table."""
    return path.suffix.lower() in (".csv", ".tsv", *_FRAME_READERS) or is_parquet(path)


# The rows of a CSV or TSV, checked one by one on their way to pandas.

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


# A CSV or TSV file, as a program or a spreadsheet saved it. Manifests and tables of features are both read here.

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


# Files that people give as DATA, and that must first be put into another form.

AS_NPZ = (
    "Save the rows of all sites in one .npz, with a label and a site for each row: "
    "numpy.savez('data.npz', x=inputs, y=labels, domain=sites)"
)
_OTHER_ARRAYS = (".h5", ".hdf5", ".nc", ".pt", ".pth", ".pkl", ".pickle", ".safetensors")
ARRAY_SUFFIXES = (".npy", ".npz", ".mat", *_OTHER_ARRAYS)
_PARQUET = (".parquet", ".pq")

_ADVICE = {
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): (
        "is an archive. Unpack it first, and give the folder."
    ),
    (".xlsx", ".xls", ".ods", ".numbers", ".feather", ".sav", ".dta", ".sas7bdat", ".rds"): (
        "is not text. Save it as CSV."
    ),
    (".npy",): f"holds a single array. {AS_NPZ}",
    (".npz",): f"is one of several files, and arrays must be in one. {AS_NPZ}",
    (".mat",): f"is a MATLAB file, which scipy.io.loadmat reads. {AS_NPZ}",
    _OTHER_ARRAYS: f"is not read as data. {AS_NPZ}",
}


def is_parquet(path: Path) -> bool:
    """Whether it is a file that is named as a parquet table, or a folder of them as pandas and Spark write it."""
    if not path.is_dir():
        return path.suffix.lower() in _PARQUET
    for _, subfolders, files in os.walk(path):
        if any("=" not in name for name in subfolders if not name.startswith((".", "_"))):  # as in `site=north`
            return False
        data_files = [name for name in files if not name.startswith((".", "_"))]
        if data_files:
            return all(name.lower().endswith(_PARQUET) for name in data_files)
    return False


def refuse_other_format(path: Path) -> None:
    """If the file's name shows that it is no manifest, list or table, stop with advice on how to convert it."""
    for suffixes, advice in _ADVICE.items():
        if path.suffix.lower() in suffixes and not is_named_as_table(path):
            raise DaermError(f"{path} {advice}")
