"""Finds the inputs in whatever a loader or a list gives, and leaves out any labels that come with them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..core.errors import DaermError
from .images import EXTENSIONS
from .readers.folders import find_images

Picture = str | os.PathLike[str] | Image.Image


def is_picture(item: Any) -> bool:
    """Whether an input is an image or the path of one, and not an array."""
    return isinstance(item, (str, os.PathLike, Image.Image))


def unlabelled_items(source: Any, input_shape: tuple[int, ...] | None = None) -> Iterator[Any]:
    """The pictures and the arrays in a source.

    Parameters
    ----------
    source
        A folder, an array, an image, or anything that gives such inputs singly, in batches, or with their labels.
    input_shape
        The shape of one input, if that is known. It tells a list of inputs from a batch and its labels.
    """
    if isinstance(source, (str, os.PathLike)):
        source = find_images(Path(source).expanduser())
    elif isinstance(source, (Tensor, np.ndarray, Image.Image)):
        source = [source]
    elif not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise DaermError(f"Cannot adapt to a {type(source).__name__}. Give a tensor, image paths or a loader.")
    for item in source:
        yield from _inputs_in(item, input_shape)


def _inputs_in(item: Any, input_shape: tuple[int, ...] | None) -> Iterator[Any]:
    if not isinstance(item, (tuple, list)):
        yield item
        return
    parts = item if _is_batch(item, input_shape) else item[:1]
    for part in parts:
        yield from _inputs_in(part, input_shape)


def _is_batch(item: Sequence[Any], input_shape: tuple[int, ...] | None) -> bool:
    """Whether it holds several examples, as a loader's batch of paths does, and not one input and its label."""
    heads = [part[0] if isinstance(part, tuple) and part else part for part in item]
    if len(heads) > 1 and is_picture(heads[0]):
        return any(_is_image_or_its_file(head) for head in heads[1:])
    return isinstance(item, list) and all(getattr(head, "shape", ()) == input_shape for head in heads)


def _is_image_or_its_file(item: Any) -> bool:
    """A label may be a string too."""
    if not isinstance(item, (str, os.PathLike)):
        return isinstance(item, Image.Image)
    return Path(item).suffix.lower() in EXTENSIONS or os.path.isfile(item)
