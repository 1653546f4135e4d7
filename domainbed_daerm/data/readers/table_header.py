"""Finds the header of a table of features, and says whether a file is such a table or a manifest of images."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ...settings.reading import Reading
from .header import DELIMITERS, HEADER_WITHIN, USUAL_KEYS, Header, column_key
from .lists import is_list
from .other_formats import is_parquet, refuse_other_format
from .text import read_head


def is_feature_table(file: Path, reading: Reading) -> bool:
    """Whether the file is a table in which no column names images."""
    if is_parquet(file):
        return True
    refuse_other_format(file)
    named = reading.named_columns()
    if "path" in named:
        return not named["path"]
    head = read_head(file, reading.encoding).text
    if reading.root or is_list(head):
        return False
    keys = set(likeliest_header(head, list(named.values())).keys)
    keys -= {column_key(name) for name in [*reading.dropped(), *named.values()]}
    return keys.isdisjoint(USUAL_KEYS["path"])


def likeliest_header(head: str, expected: Sequence[str]) -> Header:
    """The row near the top that has the most of the names that are looked for, and among those the fullest.

    Titles and blank rows may come before it. No role is given a place yet.

    Parameters
    ----------
    head
        The start of the file.
    expected
        The names that are looked for, besides the usual ones of the roles.
    """
    wanted_keys = {*map(column_key, expected), *itertools.chain(*USUAL_KEYS.values())} - {""}

    def likelihood(header: Header) -> tuple[int, int, int]:
        filled_cells = sum(bool(name.strip()) for name in header.names)
        return len(wanted_keys.intersection(header.keys)), filled_cells, -header.line

    return max(_candidates(head), key=likelihood, default=Header(0, ",", [], [], {}))


def _candidates(head: str) -> Iterator[Header]:
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(head, newline=None), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # With the wrong delimiter, a wide row is a single cell, and too long for one.
            for names in itertools.islice(reader, HEADER_WITHIN):
                yield Header(reader.line_num, delimiter, names, [column_key(name) for name in names], {})
