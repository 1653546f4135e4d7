"""Builds the manifests of the paper's large benchmarks: long-tailed domains, LT-ImageNet and Geo-YFCC."""

import hashlib
import math
import os
import re
import string
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from ..core.errors import DaermError, choices_hint, option
from ..core.progress import progress
from .names import TRAIN, ordered
from .readers.listing import LABEL_SEPARATOR
from .readers.roles import column_key

# Deals a labelled collection into long-tailed domains that share no image. lt_imagenet.py has the paper's way.


def rows_by_class(labels: Sequence[str]) -> dict[str, np.ndarray]:
    """Each class's row numbers in `labels`, with the classes in the order that numbers them."""
    rows: dict[str, list[int]] = {name: [] for name in ordered(labels)}
    for row, label in enumerate(labels):
        rows[label].append(row)
    return {name: np.array(own) for name, own in rows.items()}


@dataclass(frozen=True)
class LongTail:
    """Each domain takes `head_images` of each of its head classes, and `tail_images` of each tail class.

    `tail_classes` of the other classes form its tail, or all of them if that is None.
    """

    domains: int
    head_classes: int
    head_images: int
    tail_images: int
    tail_classes: int | None = None
    seed: int = 0

    def deal(self, labels: Sequence[str]) -> list[np.ndarray]:
        """For each domain, its row numbers in `labels`. No row is in two."""
        rng = np.random.RandomState(self.seed)  # NumPy never changes the stream of this generator.
        pools = rows_by_class(labels)
        counts = self._counts(len(pools), rng)
        shares_by_class = []
        for (name, pool), wanted in zip(pools.items(), counts.T):
            if wanted.sum() > len(pool):
                raise DaermError(
                    f"Class {name!r} has {len(pool)} images, and these domains need {wanted.sum()}. "
                    f"Lower {option('domains')}, {option('head_images')} or {option('tail_images')}."
                )
            drawn = rng.permutation(pool)[: wanted.sum()]
            shares_by_class.append(np.split(drawn, np.cumsum(wanted)[:-1]))
        return [np.concatenate(shares_of_domain) for shares_of_domain in zip(*shares_by_class)]

    def _counts(self, classes: int, rng: np.random.RandomState) -> np.ndarray:
        """How many images each domain takes of each class, with shape (domains, classes)."""
        tail_classes = classes - self.head_classes if self.tail_classes is None else self.tail_classes
        if self.head_classes + max(tail_classes, 0) > classes or self.head_images <= self.tail_images:
            raise DaermError(
                f"Head and tail must fit in {classes} classes, "
                f"and {option('head_images')} exceed {option('tail_images')}."
            )
        possible = math.comb(classes, self.head_classes)
        if self.domains > possible:
            raise DaermError(
                f"{classes} classes make only {possible} heads. "
                f"Lower {option('domains')} or change {option('head_classes')}."
            )

        counts = np.zeros((self.domains, classes), dtype=np.int64)
        heads: set[frozenset[int]] = set()
        for domain in range(self.domains):
            usage = counts.sum(0) / self.head_images
            head = self._new_head(usage, heads, rng)
            heads.add(head)
            counts[domain, list(head)] = self.head_images
            other_classes = np.flatnonzero(counts[domain] == 0)
            tail = rng.permutation(other_classes)[:tail_classes]
            counts[domain, tail] = self.tail_images
        return counts

    def _new_head(self, usage: np.ndarray, taken: set[frozenset[int]], rng: np.random.RandomState) -> frozenset[int]:
        """The classes that have been used least, so that they take turns, with enough noise to give a new head."""
        noise = 0.5
        while True:
            least_used_first = np.argsort(usage + noise * rng.rand(len(usage)))
            head = frozenset(least_used_first[: self.head_classes].tolist())
            if head not in taken:
                return head
            noise += 0.1


# LT-ImageNet(N, K, A, f), as section 4.2 of Dubey et al. builds it, from any labelled collection.


@dataclass(frozen=True)
class PaperLongTail:
    """The paper's long-tailed domains.

    Each class's images are divided once into a pool for each of the splits train, val and test. The domains draw from
    the pools independently, so two domains may share an image, but two splits never do.

    Parameters
    ----------
    domains
        The number of training domains, N. The validation domains follow them, and then the test domains.
    head_classes
        The number of frequent classes that each domain picks, K.
    images
        How many images a domain draws of each head class, in each split. The first is the paper's A.
    tail_fraction
        It draws this share as many of every other class, f.
    held_out
        The numbers of validation and test domains.
    seed
        Seeds the pools and the draws.
    """

    domains: int = 50
    head_classes: int = 100
    images: tuple[int, int, int] = (350, 50, 300)
    tail_fraction: float = 0.1
    held_out: tuple[int, int] = (10, 10)
    seed: int = 0

    def draw(self, labels: Sequence[str]) -> Iterator[tuple[int, int, np.ndarray]]:
        """(domain, split, row numbers in `labels`), for each split of each domain."""
        members = rows_by_class(labels)
        classes = len(members)
        if self.head_classes > classes or not 0 <= self.tail_fraction <= 1:
            raise DaermError(
                f"{option('head_classes')} must be at most the {classes} classes, and {option('tail_fraction')} 0 to 1."
            )
        pools = self._pools(members)

        is_trained_class = np.zeros(classes, dtype=bool)
        for domain in range(self.domains + sum(self.held_out)):
            is_training_domain = domain < self.domains
            # A held-out domain has only classes that some training domain has.
            allowed = np.arange(classes) if is_training_domain else np.flatnonzero(is_trained_class)
            rng = self._generator_for(domain)
            head = rng.choice(allowed, self.head_classes, replace=False)
            for split, head_images in enumerate(self.images):
                counts = np.zeros(classes, dtype=int)
                counts[allowed] = int(head_images * self.tail_fraction + 0.5)
                counts[head] = head_images
                if is_training_domain and split == TRAIN:
                    is_trained_class |= counts > 0
                drawn = [rng.choice(pool[split], count, replace=False) for pool, count in zip(pools, counts)]
                yield domain, split, np.concatenate(drawn)

    def _generator_for(self, domain: int) -> np.random.RandomState:
        """Seeded by the domain's place among its kind, so that another N leaves the other domains as they are."""
        if domain < self.domains:
            return np.random.RandomState([self.seed, 0, domain])
        return np.random.RandomState([self.seed, 1, domain - self.domains])

    def _pools(self, members: dict[str, np.ndarray]) -> list[list[np.ndarray]]:
        """Each class's rows, divided into three in the proportions of `images`."""
        rng = np.random.RandomState(self.seed)  # NumPy never changes the stream of this generator.
        needed = sum(self.images)
        pools = []
        for name, rows in members.items():
            if len(rows) < needed:
                raise DaermError(
                    f"Class {name!r} has {len(rows)} images, and its three pools need {needed}. "
                    f"Lower {option('head_images')}, {option('val_images')} or {option('test_images')}, "
                    f"or leave such classes out."
                )
            boundaries = np.cumsum(self.images[:2]) * len(rows) // needed
            pools.append(np.split(rng.permutation(rows), boundaries))
        return pools


# Turns the authors' Geo-YFCC release (github.com/abhimanyudubey/GeoYFCC) into manifest rows.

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
