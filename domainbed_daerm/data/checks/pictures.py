"""Finds image files that decode without an error, but lose most of what they hold."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, ImageSequence

from ...core.errors import DaermError
from ..images import even_sample, open_image
from .overlap import MANY

_DIM_UP_TO = 16  # of 255, which is what 12 bits of 16 become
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
    if len(frames_of) <= max(MANY * len(sample), 1):
        return None
    path, frames = next(iter(frames_of.items()))
    return (
        f"Many files are animations, of which only the first frame would be read: {path} has {frames} frames. "
        "Save the frames that you want as images."
    )
