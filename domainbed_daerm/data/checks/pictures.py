"""Finds image files that decode without an error, but lose most of what they hold."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from ..images import even_sample


def dim_range(paths: Sequence[str]) -> str | None:
    """A message if the images use so little of their range that they would be nearly black.

    Cameras save 8 or 12 bits in files of 16 or 32. One dark picture proves nothing, so this looks at many.
    """
    peaks = []
    for path in even_sample(paths):
        with suppress(OSError), Image.open(path) as image:
            if image.mode.startswith("I"):
                peaks.append(np.asarray(image).max())
    if not peaks or max(peaks) >= 4096:
        return None
    return (
        f"The images' values run from 0 to {max(peaks)}, in files whose range is 0 to 65535, so they would be "
        "nearly black. Scale them to that range, or save them with 8 bits."
    )
