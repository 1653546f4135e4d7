"""How an image becomes a network's input. Model files store this."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..networks.backbones import IMAGENET, per_channel
from ..networks.choice import is_normalised
from ..settings.declared import Settings

_UNCHANGED = ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))  # the mean and standard deviation that leave an image as it is


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The steps from an image to an input: resize it, scale it to 0..1, and then pool or normalise it.

    Parameters
    ----------
    image
        (channels, height, width) after resizing.
    pooled
        Average blocks of 2x2 pixels, and flatten the result.
    backbone, backbone_weights
        The frozen network on whose features of the result the model was trained, if any.
    normalised
        Subtract ImageNet's mean, and divide by its standard deviation.
    backbone_config
        What the publisher's files said about that network when the features were made, if anything.
    weights_digest
        The digest of that network's weights then, if they came from a file.
    is_for_images
        False if the features are those of float arrays. Steps that we do not know made these, so no image file can be
        given the same features.
    bf16
        Whether the frozen network computed in bfloat16.
    """

    image: tuple[int, ...]
    pooled: bool = False
    backbone: str | None = None
    backbone_weights: str | None = None
    # The repr goes into a digest that seeds pretraining, so a field that entered it would change every result.
    normalised: bool = dataclasses.field(default=False, repr=False)
    backbone_config: dict[str, Any] | None = dataclasses.field(default=None, repr=False, hash=False)
    weights_digest: str | None = dataclasses.field(default=None, repr=False)
    is_for_images: bool = dataclasses.field(default=True, repr=False)
    bf16: bool = dataclasses.field(default=False, repr=False)

    @classmethod
    def of(cls, image: tuple[int, ...], settings: Settings) -> "Preprocessing":
        """The preprocessing for images of this shape, in a job with these settings."""
        return cls(image, normalised=is_normalised(image, settings))

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> "Preprocessing | None":
        """The inverse of `dataclasses.asdict` and a trip through JSON. None stays None."""
        if stored is None:
            return None
        fields = {**stored, "image": tuple(stored["image"])}
        return cls(**fields)

    def resized(self, image: Image.Image) -> Image.Image:
        """The image with the right channels and size."""
        channels, height, width = self.image
        mode = "L" if channels == 1 else "RGB"
        return image.convert(mode).resize((width, height), Image.Resampling.BILINEAR)

    def as_bytes(self, images: Iterable[Image.Image]) -> Tensor:
        """The resized images, as a uint8 tensor of shape (images, channels, height, width)."""
        pixels = [np.atleast_3d(np.asarray(self.resized(image))) for image in images]
        return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous()

    def finish(self, x: Tensor) -> Tensor:
        """From a batch of resized images in 0..1 to inputs."""
        if self.pooled:
            return torch.nn.functional.avg_pool2d(x, 2).flatten(1)
        if not self.normalised:
            return x
        mean, std = _imagenet_statistics(self.image[0], x.device)
        return (x - mean) / std

    def described(self) -> dict[str, Any]:
        """The steps in words and numbers, for a reader who does not have this package."""
        channels, height, width = self.image
        colours = "grey" if channels == 1 else "RGB"
        steps = [
            f"turn upright by EXIF, lay any alpha on white, convert to {colours}",
            "resize to `height` and `width` with Pillow's bilinear filter",
            "divide by 255, with channels first",
            "average 2x2 blocks, and flatten" if self.pooled else "subtract `mean`, and divide by `std`",
        ]
        statistics = IMAGENET if self.normalised else _UNCHANGED
        mean, std = per_channel(statistics, channels).flatten(1).tolist()
        return {"steps": steps, "channels": channels, "height": height, "width": width, "mean": mean, "std": std}


@functools.cache
def _imagenet_statistics(channels: int, device: torch.device) -> Tensor:
    return per_channel(IMAGENET, channels).to(device)
