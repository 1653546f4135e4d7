"""Where a table's cells come from: a text file, parquet, a list of images, or a DataFrame."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

import pandas as pd

from ...core.errors import DaermError
from ...settings.reading import Reading
from .cells import Origin, as_name
from .delimited import DelimitedFile
from .lists import is_list, read_list
from .other_formats import is_parquet, refuse_other_format
from .text import read_text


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
    if is_parquet(file):
        return FrameSource(_parquet_frame(file), Origin(str(file), lambda row: f"{file}[{row}]", declares_types=True))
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
