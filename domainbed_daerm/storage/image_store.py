"""Decoded images as bytes in one memory-mapped file, which all jobs on the same files share.

The file has a header, each image's original size, and the pixels. A size is written only after its pixels are on
disk, so it also marks the image as done: a killed build goes on where it was, and racing builds write the same bytes.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..core.errors import DaermError
from ..core.processes import usable_cores
from ..core.progress import progress
from .cache import turn_to_write
from .fingerprints import file_marks
from .home import cache_folder

VERSION, SUFFIX = 1, ".images"
_HEADER, _CHUNK, _SPARE = 4096, 1024, 10**8
Decode = Callable[[str], tuple[np.ndarray, tuple[int, int]]]  # a file's pixels, and its original (width, height)


def open_store(
    paths: Sequence[str], shape: tuple[int, ...], decode: Decode, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """The pixels and the original sizes, in the order of `paths`. `name` tells this way to decode from others."""
    marks = file_marks(paths)
    files, state = (_hash(part) for part in ([VERSION, name, shape, [mark[0] for mark in marks]], marks))
    path, start = cache_folder() / f"{files}{state}{SUFFIX}", _HEADER + 8 * len(paths)
    length = start + len(paths) * int(np.prod(shape))
    try:
        if not _is_whole(path, length, len(paths)):
            with turn_to_write(path, "decoding the same images"):
                for outdated in set(path.parent.glob(f"{files}*{SUFFIX}")) - {path}:
                    outdated.unlink(missing_ok=True)
                label = f"{len(paths)} images of {shape[2]}x{shape[1]} from {os.path.commonpath([m[0] for m in marks])}"
                _build(path, length, paths, decode, label)
        return np.memmap(path, np.uint8, "r", start, (len(paths), *shape)), _sizes(path, len(paths))
    except OSError as error:
        raise DaermError(
            f"Cannot keep the decoded images in {path.parent}: {error.strerror}. Set DAERM_HOME to a folder with "
            f"{length / 1e9:.1f} GB free, or run without `fast`."
        ) from error


def describe(path: Path) -> str:
    with suppress(OSError, ValueError, KeyError), path.open("rb") as file:
        header = json.loads(file.read(_HEADER))
        return header["label"] + ("" if _is_whole(path, header["length"], header["count"]) else ", unfinished")
    return "damaged; the next job that needs it will replace it"


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _sizes(path: Path, count: int) -> np.ndarray:
    return np.fromfile(path, "<i4", 2 * count, offset=_HEADER).reshape(count, 2)


def _is_whole(path: Path, length: int, count: int) -> bool:
    return path.exists() and path.stat().st_size == length and bool(_sizes(path, count).all())


def _build(path: Path, length: int, paths: Sequence[str], decode: Decode, label: str) -> None:
    if path.exists() and path.stat().st_size not in (0, length):
        path.unlink()
    start = _HEADER + 8 * len(paths)
    each, is_new = (length - start) // len(paths), not path.exists() or path.stat().st_size == 0
    missing = np.arange(len(paths)) if is_new else np.flatnonzero(~_sizes(path, len(paths)).all(1))
    if len(missing) and (free := shutil.disk_usage(path.parent).free) < len(missing) * each + _SPARE:
        raise OSError(0, f"only {free / 1e9:.1f} GB are free")
    # Not through the memory map, where a full disk would kill the process.
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def write(content: bytes, place: int) -> None:
        if os.pwrite(descriptor, content, place) != len(content):
            raise OSError(0, "the disk is full")

    def store(row: int) -> bytes:
        pixels, size = decode(paths[row])
        write(pixels.tobytes(), start + row * each)
        return np.array(size, "<i4").tobytes()

    try:
        os.ftruncate(descriptor, length)
        header = {"version": VERSION, "label": label[:300], "length": length, "count": len(paths)}
        write(json.dumps(header).encode().ljust(_HEADER), 0)
        bar = progress(None, "Decoding images", total=len(paths), initial=len(paths) - len(missing))
        with ThreadPoolExecutor(usable_cores()) as pool, bar:  # Pillow decodes and resizes outside Python's lock
            for first in range(0, len(missing), _CHUNK):
                rows = missing[first : first + _CHUNK].tolist()
                sizes = list(pool.map(store, rows))
                os.fsync(descriptor)
                for row, size in zip(rows, sizes):
                    write(size, _HEADER + 8 * row)
                bar.update(len(rows))
    finally:
        os.close(descriptor)
