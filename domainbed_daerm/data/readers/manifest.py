"""A table with a column of paths, as a listing of images."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from ...core.errors import DaermError
from ...settings.reading import Reading
from ..csv_writing import from_cell
from .cells import numbered_column, texts_of
from .listing import LABEL_SEPARATOR, Listing
from .lists import domains_by_image_folder, refuse_renumbered
from .locator import Locator
from .roles import column_key
from .tables import Table


def located(table: Table, file: Path, reading: Reading) -> Table:
    """The manifest of this file, with each path as it is on this machine."""
    written = [from_cell(cell.strip()) if isinstance(cell, str) else "" for cell in table.roles["path"].tolist()]
    if "" in written:
        raise DaermError(f"{table.origin.where(written.index(''))} has no path. Fill it in, or remove the row.")
    locate = Locator(reading.start_of_paths(file))
    paths = pd.Series([locate(path) for path in written], dtype=object)
    return dataclasses.replace(table, roles=table.roles | {"path": paths})


def listing_of(table: Table, reading: Reading) -> Listing:
    """The labelled images of a manifest or list that has been `located`."""

    def names_of(role: str) -> list[str]:
        names, numbers = numbered_column(table.roles[role], role, table.origin, reading)
        return np.array(names, dtype=object)[numbers].tolist()

    listing = Listing(paths=table.roles["path"].tolist(), labels=names_of("label"))
    listing.has_sets = "labels" in reading.named_columns() or column_key(str(table.roles["label"].name)) == "labels"
    if listing.has_sets:
        _refuse_empty_sets(table)
    listing.domains = names_of("domain") if "domain" in table.roles else domains_by_image_folder(listing)
    if "subject" in table.roles:
        listing.subjects = numbered_column(table.roles["subject"], "subject", table.origin, reading)[1].tolist()
    if table.splits is not None:
        listing.splits = table.splits.tolist()
    if table.is_list:
        refuse_renumbered(listing)
    _refuse_repeats(listing, table)
    return listing


def _refuse_empty_sets(table: Table) -> None:
    for row, cell in enumerate(texts_of(table.roles["label"])):
        if not cell.strip(f"{LABEL_SEPARATOR} "):
            raise DaermError(f"{table.origin.where(row)} has no label. Fill it in, or remove the row.")


def _refuse_repeats(listing: Listing, table: Table) -> None:
    """With fixed splits an image may serve several domains or labels, if it stays on one side of the split."""
    if len(set(listing.paths)) == len(listing.paths):
        return
    where = table.origin.where
    first_row_of: dict[str, int] = {}
    seen = set()
    for row, (path, label, domain) in enumerate(zip(listing.paths, listing.labels, listing.domains)):
        first = first_row_of.setdefault(path, row)
        is_in_same_split = bool(listing.splits) and listing.splits[row] == listing.splits[first]
        if (path, label, domain) in seen or (row != first and not is_in_same_split):
            raise DaermError(
                f"{where(row)} repeats the image of {where(first)}, so it could be both trained on and scored. "
                "Keep one row. For several labels, name the column `labels` and join them with '|'."
            )
        seen.add((path, label, domain))
