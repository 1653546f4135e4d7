"""Image files: decoding them, giving them as inputs, and noticing those that lose most of what they hold."""

import functools
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, ImageSequence
from torch import Tensor

from ..core.errors import DaermError, listed, option
from ..core.progress import note, progress
from ..core.seeding import seed_cpu, seeded
from ..networks.choice import is_large_colour
from ..storage.cache import files_digest, names_digest
from .inputs import Inputs
from .preprocessing import Preprocessing

# Decoding image files, whatever their mode, into upright RGB.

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


# Image files as inputs.


class ImageFiles(Inputs):
    """Inputs whose `rows` are paths. The files are decoded when they are asked for.

    Parameters
    ----------
    paths, preprocessing
        The files, and how each becomes an input.
    augment
        Augment the images wherever seeds are given.
    by_name
        Let the digest go by the files' names, since they are too many to read.
    """

    preprocessing: Preprocessing

    def __init__(
        self, paths: Sequence[str], preprocessing: Preprocessing, augment: bool = False, by_name: bool = False
    ):
        self.rows = np.array(paths, dtype=object)
        self.preprocessing = preprocessing
        self.augment = augment
        self.by_name = by_name

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """The resized images at `indices`, as bytes."""
        # These maps are lazy, so only one image at a time is in memory at its full size.
        images = map(open_image, self.rows[indices])
        if seeds is None or not self.augment:
            return self.preprocessing.as_bytes(images)
        with seeded(0):  # Augmenting reseeds torch's generator, and this puts the caller's state back.
            return self.preprocessing.as_bytes(map(self._augmented, images, seeds.tolist()))

    def digest(self, by_name: bool = False) -> str:
        """A hash of the images, their order and their preprocessing. With `by_name`, no file is read."""
        reader = f"{self.preprocessing} augment={self.augment}"
        # The repr of a Preprocessing leaves out `normalised`, which mostly follows from the shape.
        if self.preprocessing.normalised != is_large_colour(self.preprocessing.image):
            reader += " normalised"
        if by_name or self.by_name:
            return names_digest(self.rows, reader)
        # It hashes pixels and not file bytes, because the same picture in another format must give the same results.
        return files_digest(list(self.rows), _pixels, reader)

    def _augmented(self, image: Image.Image, seed: int) -> Image.Image:
        augmentation = usual_augmentation(self.preprocessing.image[1:])
        seed_cpu(seed)
        return augmentation(image)


def _pixels(path: str) -> bytes:
    image = open_image(path)
    return str(image.size).encode() + image.tobytes()


@functools.cache
def usual_augmentation(size: tuple[int, ...]) -> Any:
    """The augmentation of DomainBed's image datasets (Gulrajani and Lopez-Paz, 2021), as a torchvision `Compose`."""
    from torchvision import transforms

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, scale=(0.7, 1.0)),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(brightness=0.3, contrast=0.3, saturation=0.3, hue=0.3),
            transforms.RandomGrayscale(0.1),
        ]
    )


# Finds image files that decode without an error, but lose most of what they hold.

_DIM_UP_TO = 16  # of 255, which is what 12 bits of 16 become
_MANY_ANIMATIONS = 0.2  # of the files
_TIFF_SAMPLE = 200
# A file that cannot be read is reported where it is decoded, and is passed over here.
_UNREADABLE = (OSError, ValueError, EOFError, SyntaxError, TypeError, Image.DecompressionBombError)


def picture_problem(paths: Sequence[str]) -> str | None:
    """A message if a sample of the files shows that the network would not see what they hold."""
    return _dim_range(paths) or _stacks(paths) or _animations(paths)


def _dim_range(paths: Sequence[str]) -> str | None:
    """Cameras save 8 to 12 bits in files of 16 or 32. One dark picture proves nothing, so this looks at many."""
    peaks = []
    for path in even_sample(paths):
        with suppress(DaermError):
            peaks.append(int(np.asarray(open_image(path)).max()))
    if not peaks or max(peaks) > _DIM_UP_TO:
        return None
    return (
        f"The images' brightest values are {max(peaks)} of 255, so they would be nearly black. Files of 16 bits may "
        "use only part of their range. Scale them to all of it, or save them with 8 bits."
    )


def _stacks(paths: Sequence[str]) -> str | None:
    """A TIFF may hold a page for each stain, slice or moment. Smaller pages are previews, and do not count."""
    tiffs = [path for path in paths if path.lower().endswith((".tif", ".tiff"))]
    for path in even_sample(tiffs, _TIFF_SAMPLE):
        with suppress(*_UNREADABLE), Image.open(path) as image:
            sizes = [page.size for page in ImageSequence.Iterator(image)]
            pages = sum(width >= sizes[0][0] and height >= sizes[0][1] for width, height in sizes)
            if image.format == "TIFF" and pages > 1:
                return (
                    f"{path} has {pages} pages, and only the first would be read. Merge up to three into an RGB "
                    "image, or save them all as the channels of `x` in an .npz."
                )
    return None


def _animations(paths: Sequence[str]) -> str | None:
    """Any collection from the web has a few animations, whose first frame will do. Many are a collection of clips."""
    sample = even_sample(paths)
    frames_of = {}
    for path in sample:
        with suppress(*_UNREADABLE), Image.open(path) as image:
            # A camera's JPEG may have a second frame too, which is its preview.
            if image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False):
                frames_of[path] = image.n_frames  # type: ignore[attr-defined]
    if len(frames_of) <= max(_MANY_ANIMATIONS * len(sample), 1):
        return None
    path, frames = next(iter(frames_of.items()))
    return (
        f"Many files are animations, of which only the first frame would be read: {path} has {frames} frames. "
        "Save the frames that you want as images."
    )
