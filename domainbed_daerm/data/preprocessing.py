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
from ..networks.choice import is_large_colour, is_normalised
from ..settings.declared import Settings


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resize to `image`, (channels, height, width), scale to 0..1, and if `normalised` apply ImageNet's statistics.

    With `pooled`, 2x2 blocks are averaged and flattened. With `backbone`, the model was trained on that
    frozen network's features of the result.
    """

    image: tuple[int, ...]
    pooled: bool = False
    backbone: str | None = None
    backbone_weights: str | None = None
    normalised: bool = dataclasses.field(default=False, repr=False)  # the repr is part of a digest that seeds phase 1

    @classmethod
    def of(cls, image: tuple[int, ...], settings: Settings) -> "Preprocessing":
        return cls(image, normalised=is_normalised(image, settings))

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> "Preprocessing | None":
        if stored is None:
            return None
        # Version 1 of the formats did not say, and normalised just the large colour images.
        return cls(**{"normalised": is_large_colour(stored["image"]), **stored, "image": tuple(stored["image"])})

    def resized(self, image: Image.Image) -> Image.Image:
        channels, height, width = self.image
        return image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)

    def as_bytes(self, images: Iterable[Image.Image]) -> Tensor:
        pixels = [np.atleast_3d(np.asarray(self.resized(image))) for image in images]
        return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous()

    def described(self) -> dict[str, Any]:
        """For a reader who does not have this package."""
        channels, height, width = self.image
        steps = [f"turn upright by EXIF, lay any alpha on white, convert to {'grey' if channels == 1 else 'RGB'}"]
        steps += ["resize to `height` and `width` with Pillow's bilinear filter", "divide by 255, with channels first"]
        steps += ["average 2x2 blocks, and flatten"] if self.pooled else ["subtract `mean`, and divide by `std`"]
        mean, std = per_channel(IMAGENET if self.normalised else ((0.0,) * 3, (1.0,) * 3), channels).flatten(1).tolist()
        return {"steps": steps, "channels": channels, "height": height, "width": width, "mean": mean, "std": std}

    def finish(self, x: Tensor) -> Tensor:
        """From a batch of images in 0..1 to inputs."""
        if self.pooled:
            return torch.nn.functional.avg_pool2d(x, 2).flatten(1)
        if not self.normalised:
            return x
        mean, std = _statistics(self.image[0], x.device)
        return (x - mean) / std


@functools.cache
def _statistics(channels: int, device: torch.device) -> Tensor:
    return per_channel(IMAGENET, channels).to(device)
