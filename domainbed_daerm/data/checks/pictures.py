"""Finds image files that decode without an error, but lose most of what they hold."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, ImageSequence

from ..images import even_sample
from .overlap import MANY

_DIM_BELOW = 4096  # of 65535
_TIFF_SAMPLE = 200
_BITS_PER_SAMPLE = 258  # the number of that tag in a TIFF
# A file that cannot be read is reported where it is decoded, and is passed over here.
_UNREADABLE = (OSError, ValueError, EOFError, SyntaxError, TypeError, Image.DecompressionBombError)


def picture_problem(paths: Sequence[str]) -> str | None:
    """A message if a sample of the files shows that the network would not see what they hold."""
    return _dim_range(paths) or _stacks(paths) or _animations(paths)


def _dim_range(paths: Sequence[str]) -> str | None:
    """Cameras save 8 to 12 bits in files of 16 or 32. One dark picture proves nothing, so this looks at many."""
    peaks = []
    for path in even_sample(paths):
        with suppress(*_UNREADABLE), Image.open(path) as image:
            if image.mode.startswith("I"):
                peaks.append(int(np.asarray(image).max()))
            elif _has_deep_colour(image):
                # Pillow keeps only the high byte of each value, so this is the most that the peak can be.
                high_byte = int(np.asarray(image.convert("RGB")).max())
                peaks.append(256 * high_byte + 255)
    if not peaks or max(peaks) >= _DIM_BELOW:
        return None
    return (
        f"The images' values run from 0 to {max(peaks)} at most, in files whose range is 0 to 65535, so they would be "
        "nearly black. Scale them to that range, or save them with 8 bits."
    )


def _has_deep_colour(image: Image.Image) -> bool:
    """Whether a file that has not been decoded yet stores 16 bits for each colour. Pillow's mode does not say."""
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(_BITS_PER_SAMPLE, ())  # type: ignore[attr-defined]
    if image.format not in ("PNG", "PPM"):
        return False
    decoder_arguments = image.tile[0][3]  # type: ignore[attr-defined]
    if image.format == "PNG":
        return ";16" in decoder_arguments  # the raw mode, such as RGB;16B
    return decoder_arguments[-1] == 65535  # the value of white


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
    if len(frames_of) <= max(MANY * len(sample), 1):
        return None
    path, frames = next(iter(frames_of.items()))
    return (
        f"Many files are animations, of which only the first frame would be read: {path} has {frames} frames. "
        "Save the frames that you want as images."
    )
