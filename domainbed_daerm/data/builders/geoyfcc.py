"""Turns the authors' Geo-YFCC release (github.com/abhimanyudubey/GeoYFCC) into manifest rows."""

import hashlib
import os
import re
import string
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import pandas as pd

from ...core.errors import DaermError, choices_hint
from ...core.progress import progress
from ..readers.listing import LABEL_SEPARATOR

MD5 = "db7419355b1e9827a2cf8f480ee36120"
FIELDS = ("photo_id", "hash", "hash1", "hash2", "row_id", "country", "country_id")
_COLUMNS = ("yfcc_row_id", "label_ids", "country", "country_id", "is_train", "yfcc_metadata")


def read_release(archive: Path, trust: bool) -> pd.DataFrame:
    """Unpickling runs code, so it happens only for the published file, or on the user's word."""
    try:
        with archive.open("rb") as file:
            digest = hashlib.md5()
            while not trust and (block := file.read(2**20)):
                digest.update(block)
            if not trust and digest.hexdigest() != MD5:
                raise DaermError(
                    f"{archive} has MD5 {digest.hexdigest()}, not the published {MD5}, so it was not opened. Download "
                    "it again. If you trust this file to run code on your machine, pass --trust_pickle."
                )
            file.seek(0)
            frame = _unpickle(file)
    except DaermError:
        raise
    except Exception as error:
        raise DaermError(f"Cannot read {archive} ({type(error).__name__}: {error}). Give GeoYFCC.tar.gz.") from error
    if missing := [name for name in _COLUMNS if not isinstance(frame, pd.DataFrame) or name not in frame]:
        raise DaermError(f"{archive} holds no table with a column {missing[0]}. Give GeoYFCC.tar.gz.")
    return frame


def _unpickle(file: IO[bytes]) -> Any:
    if not tarfile.is_tarfile(file):
        file.seek(0)
        return pd.read_pickle(file)
    file.seek(0)
    with tarfile.open(fileobj=file) as tar:  # read in place: nothing is extracted
        largest = max((member for member in tar if member.isfile()), key=lambda member: member.size)
        return pd.read_pickle(tar.extractfile(largest))


def check_pattern(pattern: str) -> set[str]:
    """The fields that `pattern` uses."""
    try:
        used = {name for _, name, _, _ in string.Formatter().parse(pattern) if name is not None}
        for name in used - set(FIELDS):
            raise ValueError(f"it has no field {name!r}. {choices_hint(name, FIELDS)}")
        pattern.format(**dict.fromkeys(FIELDS, "0"))
    except (ValueError, KeyError, IndexError) as error:
        raise DaermError(f"Cannot use --pattern {pattern!r}: {error}") from error
    if not used & {"photo_id", "hash", "row_id"}:
        raise DaermError("--pattern must tell images apart. Use {photo_id}, {hash} or {row_id} in it.")
    return used


def locate_images(frame: pd.DataFrame, images: Path, pattern: str) -> pd.DataFrame:
    """The manifest's columns for every row, and whether its image is `found`."""
    needs_metadata = check_pattern(pattern) & {"photo_id", "hash", "hash1", "hash2"}
    rows = []
    for row in progress(frame[list(_COLUMNS)].itertuples(), "Finding images", total=len(frame)):
        fields = {"row_id": str(row.yfcc_row_id), "country": str(row.country), "country_id": str(row.country_id)}
        fields |= _identifiers(row.yfcc_metadata) if needs_metadata else {}
        path = os.path.join(images, pattern.format(**fields))
        # The number comes first so that domains sort, and are indexed, as the paper numbers them.
        domain = f"{int(row.country_id):02d} {row.country}"
        labels = LABEL_SEPARATOR.join(str(int(n)) for n in row.label_ids)
        rows.append((path, labels, domain, bool(row.is_train), bool(labels) and os.path.isfile(path)))
    return pd.DataFrame(rows, columns=["path", "labels", "domain", "is_train", "found"])


def single_labels(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each label of an image. All keep the image's split, so no test image is trained on."""
    split = rows.assign(labels=rows["labels"].map(lambda cell: cell.split(LABEL_SEPARATOR))).explode("labels")
    return split.rename(columns={"labels": "label"}).drop_duplicates()


def _identifiers(metadata: Any) -> dict[str, str]:
    """A row of YFCC100M begins with its line number, the photo's id and the photo's hash."""
    if isinstance(metadata, Mapping):
        named = {re.sub(r"[\W_]", "", str(key).lower()): value for key, value in metadata.items()}
        spellings = ("photoid", "id"), ("hash", "photohash", "key")
        values = [next((named[key] for key in keys if key in named), "") for keys in spellings]
    else:
        parts = metadata.split("\t") if isinstance(metadata, str) else metadata
        values = list(parts)[1:3] if hasattr(parts, "__iter__") else []
    photo_id, photo_hash = (*(str(value).strip() for value in values), "", "")[:2]
    if not photo_id.isdigit() or not re.fullmatch(r"[0-9a-f]{6,32}", photo_hash):
        raise DaermError(f"No photo id and hash in yfcc_metadata {str(metadata)[:120]!r}. Use {{row_id}} in --pattern.")
    return {"photo_id": photo_id, "hash": photo_hash, "hash1": photo_hash[:3], "hash2": photo_hash[3:6]}
