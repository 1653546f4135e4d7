"""Turns the authors' Geo-YFCC release (github.com/abhimanyudubey/GeoYFCC) into manifest rows."""

import hashlib
import os
import re
import string
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import pandas as pd

from ...core.errors import DaermError, choices_hint, option
from ...core.progress import progress
from ..readers.listing import LABEL_SEPARATOR
from ..readers.roles import column_key

MD5 = "db7419355b1e9827a2cf8f480ee36120"
FIELDS = ("photo_id", "hash", "hash1", "hash2", "row_id", "country", "country_id")
_COLUMNS = ("yfcc_row_id", "label_ids", "country", "country_id", "is_train", "yfcc_metadata")


def read_release(archive: Path, trust: bool) -> pd.DataFrame:
    """The release's table. Unpickling runs code, so it happens only for the published file, or with `trust`."""
    try:
        with archive.open("rb") as file:
            if not trust:
                _check_checksum(file, archive)
            frame = _unpickle(file)
    except DaermError:
        raise
    except Exception as error:
        raise DaermError(f"Cannot read {archive} ({type(error).__name__}: {error}). Give GeoYFCC.tar.gz.") from error
    for name in _COLUMNS:
        if not isinstance(frame, pd.DataFrame) or name not in frame:
            raise DaermError(f"{archive} holds no table with a column {name}. Give GeoYFCC.tar.gz.")
    return frame


def _check_checksum(file: IO[bytes], archive: Path) -> None:
    digest = hashlib.md5()
    for block in iter(lambda: file.read(2**20), b""):
        digest.update(block)
    if digest.hexdigest() != MD5:
        raise DaermError(
            f"{archive} has MD5 {digest.hexdigest()}, not the published {MD5}, so it was not opened. Download "
            f"it again. If you trust this file to run code on your machine, pass {option('trust_pickle', True)}."
        )


def _unpickle(file: IO[bytes]) -> Any:
    """The pickle that `file` is, or the largest in it if it is an archive. Nothing is extracted to disk."""
    file.seek(0)
    is_archive = tarfile.is_tarfile(file)
    file.seek(0)
    if not is_archive:
        return pd.read_pickle(file)
    with tarfile.open(fileobj=file) as tar:
        members = [member for member in tar if member.isfile()]
        largest = max(members, key=lambda member: member.size)
        return pd.read_pickle(tar.extractfile(largest))


def check_pattern(pattern: str) -> set[str]:
    """The FIELDS that the pattern for an image's path uses. A pattern that cannot work is refused."""
    try:
        used = {name for _, name, _, _ in string.Formatter().parse(pattern) if name is not None}
        unknown = used - set(FIELDS)
        if unknown:
            raise ValueError(f"it has no field {min(unknown)!r}. {choices_hint(min(unknown), FIELDS)}")
        pattern.format(**dict.fromkeys(FIELDS, "0"))
    except (ValueError, KeyError, IndexError) as error:
        raise DaermError(f"Cannot use {option('pattern', pattern)}: {error}") from error
    if not used & {"photo_id", "hash", "row_id"}:
        raise DaermError(f"{option('pattern')} must tell images apart. Use {{photo_id}}, {{hash}} or {{row_id}} in it.")
    return used


def locate_images(frame: pd.DataFrame, images: Path, pattern: str) -> pd.DataFrame:
    """The manifest's columns for every row of the release, and whether its image is `found` under `images`."""
    needs_metadata = check_pattern(pattern) & {"photo_id", "hash", "hash1", "hash2"}
    rows = []
    for row in progress(frame[list(_COLUMNS)].itertuples(), "Finding images", total=len(frame)):
        fields = {"row_id": str(row.yfcc_row_id), "country": str(row.country), "country_id": str(row.country_id)}
        if needs_metadata:
            fields |= _identifiers(row.yfcc_metadata)
        path = os.path.join(images, pattern.format(**fields))
        # The number comes first so that domains sort, and are indexed, as the paper numbers them.
        domain = f"{int(row.country_id):02d} {row.country}"
        labels = LABEL_SEPARATOR.join(str(int(label)) for label in row.label_ids)
        is_found = bool(labels) and os.path.isfile(path)
        rows.append((path, labels, domain, bool(row.is_train), is_found))
    return pd.DataFrame(rows, columns=["path", "labels", "domain", "is_train", "found"])


def single_labels(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each label of an image. All keep the image's split, so no test image is trained on."""
    label_lists = rows["labels"].map(lambda cell: cell.split(LABEL_SEPARATOR))
    one_label_each = rows.assign(labels=label_lists).explode("labels")
    return one_label_each.rename(columns={"labels": "label"}).drop_duplicates()


def _identifiers(metadata: Any) -> dict[str, str]:
    photo_id, photo_hash = (str(value).strip() for value in _id_and_hash(metadata))
    if not photo_id.isdigit() or not re.fullmatch(r"[0-9a-f]{6,32}", photo_hash):
        raise DaermError(
            f"No photo id and hash in yfcc_metadata {str(metadata)[:120]!r}. Use {{row_id}} in {option('pattern')}."
        )
    return {"photo_id": photo_id, "hash": photo_hash, "hash1": photo_hash[:3], "hash2": photo_hash[3:6]}


def _id_and_hash(metadata: Any) -> tuple[object, object]:
    """From a row of YFCC100M, as a mapping, a line of text or a sequence. What it lacks is empty."""
    if isinstance(metadata, Mapping):
        by_key = {column_key(str(name)): value for name, value in metadata.items()}
        return _first_of(by_key, "photoid", "id"), _first_of(by_key, "hash", "photohash", "key")
    if isinstance(metadata, str):
        metadata = metadata.split("\t")
    # The row begins with its line number, the photo's id and the photo's hash.
    cells = list(metadata) if isinstance(metadata, Iterable) else []
    if len(cells) < 3:
        return "", ""
    return cells[1], cells[2]


def _first_of(values: Mapping[str, object], *keys: str) -> object:
    return next((values[key] for key in keys if key in values), "")
