"""Decoding image files, whatever their mode, into upright RGB."""

import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from PIL import Image, ImageFile, ImageOps

from ..core.errors import DaermError, listed
from ..core.progress import note, progress

MAX_PIXELS = 80_000_000
# Includes formats that Pillow may not read, so that such files are reported and not passed over.
_FOREIGN = ("heic", "heif", "avif", "jxl", "dng", "cr2", "nef")
_FORMATS = "jpg jpeg jpe jfif jp2 png gif bmp webp tif tiff ppm pgm pbm"
EXTENSIONS = frozenset(f".{extension}" for extension in (*_FORMATS.split(), *_FOREIGN))


class _RefuseTruncated:
    """Importing DomainBed makes Pillow pad truncated files in silence. This undoes that while any thread reads."""

    def __init__(self) -> None:
        self._lock, self._readers, self._before = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if self._readers == 0:
                self._before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if self._readers == 0:
                ImageFile.LOAD_TRUNCATED_IMAGES = self._before


_refuse_truncated = _RefuseTruncated()


def open_image(path: str) -> Image.Image:
    try:
        with _refuse_truncated, Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return upright_rgb(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DaermError(f"{path}: larger than the limit of {MAX_PIXELS // 10**6} megapixels; shrink it") from error
    except Exception as error:  # decoders raise many types
        reason = getattr(error, "strerror", None) or f"not a readable image ({type(error).__name__})"
        if (kind := str(path).rpartition(".")[2].lower()) in _FOREIGN and not getattr(error, "strerror", None):
            reason = f"this Pillow cannot decode {kind.upper()} files; convert it to JPEG or PNG"
        raise DaermError(f"{path}: {reason}") from error


def upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image) or image
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow would clip these at 255, which turns most of a 16-bit image white.
        values = np.asarray(image, dtype=np.float64)
        full = 65535 if image.mode != "F" else 1
        if not 0 <= values.min() <= values.max() <= full:
            raise OSError(0, f"pixel values outside 0 to {full}; save it with 8 or 16 bits")
        image = Image.fromarray(np.rint(values * 255 / full).astype(np.uint8))
    if "A" in image.getbands() or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def unreadable(paths: Sequence[str], skip: bool) -> list[str]:
    """Decode every file, and return those to leave out. Unless `skip`, any such file is an error."""

    def fault(path: str) -> str | None:
        try:
            open_image(path)
        except DaermError as error:
            return str(error)
        return None

    with warnings.catch_warnings(), ThreadPoolExecutor(8) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
        found = progress(pool.map(fault, paths), "Checking images", total=len(paths), leave=False)
        faults = {path: text for path, text in zip(paths, found) if text}
    if faults and not skip:
        raise DaermError(
            f"{len(faults)} of {len(paths)} images cannot be read:{listed(list(faults.values()))}\n"
            "Repair or remove them, or pass --skip_unreadable."
        )
    if faults:
        note(f"Skipping {len(faults)} unreadable images:{listed(list(faults.values()), limit=len(faults))}")
    return list(faults)


def dim_range(paths: Sequence[str]) -> str | None:
    """Cameras save 8 or 12 bits in files of 16 or 32. One dark picture proves nothing, so this looks at many."""
    peaks = []
    for path in paths[:: max(len(paths) // 32, 1)]:
        with suppress(OSError), Image.open(path) as image:
            peaks += [np.asarray(image).max()] if image.mode.startswith("I") else []
    if peaks and max(peaks) < 4096:
        return (
            f"The images' values run from 0 to {max(peaks)}, in files whose range is 0 to 65535, so they would be "
            "nearly black. Scale them to that range, or save them with 8 bits."
        )
    return None


def usual_side(paths: Sequence[str]) -> float:
    """The median longer side of an even sample."""
    return float(np.median([max(open_image(path).size) for path in paths[:: max(len(paths) // 32, 1)]]))
