"""Decoding image files, whatever their mode, into upright RGB."""

import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageFile, ImageOps

from ..core.errors import DaermError, listed, option
from ..core.progress import note, progress

MAX_PIXELS = 80_000_000
_USUAL_FORMATS = ("jpg", "jpeg", "jpe", "jfif", "jp2", "png", "gif", "bmp", "webp", "tif", "tiff", "ppm", "pgm", "pbm")
# Pillow may not read these. They count as images all the same, so that such files are reported and not passed over.
_FOREIGN_FORMATS = ("heic", "heif", "avif", "jxl", "dng", "cr2", "nef")
EXTENSIONS = frozenset(f".{extension}" for extension in _USUAL_FORMATS + _FOREIGN_FORMATS)


class _RefuseTruncated:
    """Importing DomainBed makes Pillow pad truncated files in silence. This undoes that while any thread reads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._value_before = False

    def __enter__(self) -> None:
        with self._lock:
            if self._readers == 0:
                self._value_before = ImageFile.LOAD_TRUNCATED_IMAGES
                ImageFile.LOAD_TRUNCATED_IMAGES = False
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if self._readers == 0:
                ImageFile.LOAD_TRUNCATED_IMAGES = self._value_before


_refuse_truncated = _RefuseTruncated()


def open_image(path: str) -> Image.Image:
    """The file as an upright RGB image. Any failure is a DaermError that names the file."""
    try:
        with _refuse_truncated, Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return upright_rgb(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DaermError(f"{path}: larger than the limit of {MAX_PIXELS // 10**6} megapixels; shrink it") from error
    except Exception as error:  # Decoders raise many types.
        raise DaermError(f"{path}: {_reason_for(error, path)}") from error


def _reason_for(error: Exception, path: str) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    extension = str(path).rpartition(".")[2].lower()
    if extension in _FOREIGN_FORMATS:
        return f"this Pillow cannot decode {extension.upper()} files; convert it to JPEG or PNG"
    return f"not a readable image ({type(error).__name__})"


def upright_rgb(image: Image.Image) -> Image.Image:
    """The image turned as its EXIF data says, with 8 bits for each of red, green and blue, and any alpha on white."""
    image = ImageOps.exif_transpose(image) or image
    if image.mode == "F":
        image = _scaled_to_bytes(image, white=1)
    elif image.mode.startswith("I"):
        image = _scaled_to_bytes(image, white=65535)
    if "A" in image.getbands() or "transparency" in image.info:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def _scaled_to_bytes(image: Image.Image, white: int) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns most of a 16-bit image white."""
    values = np.asarray(image, dtype=np.float64)
    if not 0 <= values.min() <= values.max() <= white:
        raise OSError(0, f"pixel values outside 0 to {white}; save it with 8 or 16 bits")
    return Image.fromarray(np.rint(values * 255 / white).astype(np.uint8))


def unreadable(paths: Sequence[str], skip: bool) -> list[str]:
    """Decode every file, and return those to leave out. Unless `skip`, any such file is an error."""
    with warnings.catch_warnings(), ThreadPoolExecutor(8) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit is lower.
        outcomes = progress(pool.map(_fault_of, paths), "Checking images", total=len(paths), leave=False)
        faults = {path: fault for path, fault in zip(paths, outcomes) if fault}
    if not faults:
        return []
    messages = list(faults.values())
    if not skip:
        raise DaermError(
            f"{len(faults)} of {len(paths)} images cannot be read:{listed(messages)}\n"
            f"Repair or remove them, or pass {option('skip_unreadable', True)}."
        )
    note(f"Skipping {len(faults)} unreadable images:{listed(messages, limit=len(messages))}")
    return list(faults)


def _fault_of(path: str) -> str | None:
    try:
        open_image(path)
    except DaermError as error:
        return str(error)
    return None


def even_sample(paths: Sequence[str], size: int = 32) -> Sequence[str]:
    """At least `size` of the paths if there are as many, and fewer than twice that, evenly spread."""
    stride = max(len(paths) // size, 1)
    return paths[::stride]


def usual_side(paths: Sequence[str]) -> float:
    """The median of the longer sides of a sample of the images."""
    sides = [max(open_image(path).size) for path in even_sample(paths)]
    return float(np.median(sides))
