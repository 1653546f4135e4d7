"""Decoded images as bytes in one memory-mapped file, which all jobs on the same files share.

The file has a header, each image's original size, and the pixels. A size is written only after its pixels are on
disk, so it also marks the image as done: a killed build goes on where it was, and racing builds write the same bytes.
"""

import errno
import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.errors import DaermError
from ..core.processes import usable_cores
from ..core.progress import progress
from .cache import file_marks, turn_to_write
from .files import cache_folder

VERSION = 1
SUFFIX = ".images"

_HEADER_BYTES = 4096
_SIZE_TYPE = "<i4"
_SIZE_BYTES = 8  # of one (width, height)
_SPARE_BYTES = 10**8  # left free on the disk, for the job's other files
_CHUNK = 1024  # images between two flushes, which is the most that a kill loses

Decode = Callable[[str], tuple[np.ndarray, tuple[int, int]]]


def open_store(
    paths: Sequence[str],
    shape: tuple[int, ...],
    decode: Decode,
    name: str,
) -> tuple[np.ndarray, np.ndarray]:
    """The store of these files, which is first built or finished if need be.

    Parameters
    ----------
    paths
        The image files.
    shape
        (channels, height, width) of each stored image.
    decode
        Gives a file's pixels in that shape, and its original (width, height).
    name
        Tells this way to decode from others.

    Returns
    -------
    pixels, sizes
        The read-only pixels and the original sizes, in the order of `paths`.
    """
    marks = file_marks(paths)
    absolute_paths = [mark[0] for mark in marks]
    # The first half of the name says which files these are, and the second which state they were in.
    which_files = _hash([VERSION, name, shape, absolute_paths])
    path = cache_folder() / f"{which_files}{_hash(marks)}{SUFFIX}"
    layout = _Layout(len(paths), math.prod(shape))
    try:
        if not _is_whole(path, layout.length, layout.count):
            with turn_to_write(path, "decoding the same images"):
                for outdated in set(path.parent.glob(f"{which_files}*{SUFFIX}")) - {path}:
                    outdated.unlink(missing_ok=True)
                label = f"{len(paths)} images of {shape[2]}x{shape[1]} from {os.path.commonpath(absolute_paths)}"
                _build(path, layout, paths, decode, label)
        pixels = np.memmap(path, np.uint8, "r", layout.pixels_at(0), (layout.count, *shape))
        return pixels, _read_sizes(path, layout.count)
    except OSError as error:
        needed_megabytes = math.ceil((layout.length + _SPARE_BYTES) / 10**6)
        raise DaermError(
            f"Cannot keep the decoded images in {path.parent}: {error.strerror}. Set DAERM_HOME to a folder with "
            f"{needed_megabytes:,} MB free, or run without `fast`."
        ) from error


def describe(path: Path) -> str:
    """What a store holds, in a few words for `daerm cache list`."""
    with suppress(OSError, ValueError, KeyError), path.open("rb") as file:
        header = json.loads(file.read(_HEADER_BYTES))
        if _is_whole(path, header["length"], header["count"]):
            return header["label"]
        return f"{header['label']}, unfinished"
    return "damaged; the next job that needs it will replace it"


@dataclass(frozen=True)
class _Layout:
    """Where each part lies in the file."""

    count: int
    image_bytes: int

    @property
    def length(self) -> int:
        return self.pixels_at(self.count)

    def size_at(self, row: int) -> int:
        return _HEADER_BYTES + row * _SIZE_BYTES

    def pixels_at(self, row: int) -> int:
        return self.size_at(self.count) + row * self.image_bytes


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _read_sizes(path: Path, count: int) -> np.ndarray:
    return np.fromfile(path, _SIZE_TYPE, 2 * count, offset=_HEADER_BYTES).reshape(count, 2)


def _is_whole(path: Path, length: int, count: int) -> bool:
    return path.exists() and path.stat().st_size == length and bool(_read_sizes(path, count).all())


def _missing_rows(path: Path, layout: _Layout) -> list[int]:
    """The images that are still to be decoded. A file that was cut short is removed."""
    length = path.stat().st_size if path.exists() else 0
    if length == layout.length:
        is_done = _read_sizes(path, layout.count).all(1)
        return np.flatnonzero(~is_done).tolist()
    if length > 0:  # an empty one may be a racing build's
        path.unlink()
    return list(range(layout.count))


def _build(path: Path, layout: _Layout, paths: Sequence[str], decode: Decode, label: str) -> None:
    missing = _missing_rows(path, layout)
    free_bytes = shutil.disk_usage(path.parent).free
    if missing and free_bytes < len(missing) * layout.image_bytes + _SPARE_BYTES:
        raise OSError(errno.ENOSPC, f"only {free_bytes // 10**6:,} MB are free")
    path.touch()
    header = {"version": VERSION, "label": label[:300], "length": layout.length, "count": layout.count}
    bar = progress(None, "Decoding images", total=layout.count, initial=layout.count - len(missing))
    # Not through the memory map, where a full disk would kill the process.
    # Threads suffice, since Pillow decodes and resizes outside Python's lock.
    with path.open("r+b") as file, ThreadPoolExecutor(usable_cores()) as pool, bar:
        file.truncate(layout.length)
        file.write(json.dumps(header).encode().ljust(_HEADER_BYTES))
        for first in range(0, len(missing), _CHUNK):
            rows = missing[first : first + _CHUNK]
            sizes = {}
            for row, (pixels, size) in zip(rows, pool.map(decode, [paths[row] for row in rows])):
                file.seek(layout.pixels_at(row))
                file.write(pixels.tobytes())
                sizes[row] = size
            file.flush()
            os.fsync(file.fileno())
            for row, size in sizes.items():
                file.seek(layout.size_at(row))
                file.write(np.array(size, _SIZE_TYPE).tobytes())
            file.flush()
            bar.update(len(rows))
