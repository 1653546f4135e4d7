"""How an image file becomes a network's input. Model files store this."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..method.backbones import IMAGENET_MEAN, IMAGENET_STD
from ..method.sampling import seed_cpu, seeded
from ..method.settings import is_small
from ..storage.fingerprints import files_digest, names_digest
from .images import open_image


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resize to `image`, (channels, height, width), and scale to 0..1. Large colour images are then normalised.

    With `pooled`, 2x2 blocks are averaged and flattened. With `backbone`, the model was trained on that
    frozen network's features of the result.
    """

    image: tuple[int, ...]
    pooled: bool = False
    backbone: str | None = None
    backbone_weights: str | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> "Preprocessing | None":
        return None if stored is None else cls(**{**stored, "image": tuple(stored["image"])})

    def resized(self, image: Image.Image) -> Image.Image:
        channels, height, width = self.image
        return image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)

    def finish(self, x: Tensor) -> Tensor:
        """From a batch of images in 0..1 to inputs."""
        if self.pooled:
            return torch.nn.functional.avg_pool2d(x, 2).flatten(1)
        if self.image[0] == 3 and not is_small(self.image):
            return (x - torch.tensor(IMAGENET_MEAN).view(3, 1, 1)) / torch.tensor(IMAGENET_STD).view(3, 1, 1)
        return x


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """Inputs that are decoded when asked for. With `by_name`, the digest skips reading the files."""

    paths: np.ndarray
    preprocessing: Preprocessing
    augment: bool = False
    by_name: bool = False

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: np.ndarray) -> "ImageFiles":
        return dataclasses.replace(self, paths=self.paths[rows])

    def read(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        if seeds is None or not self.augment:
            return self.stack([self.decode(path, augment=False) for path in self.paths[indices]])
        images = []
        with seeded(0):
            for path, seed in zip(self.paths[indices], seeds):
                seed_cpu(int(seed))
                images.append(self.decode(path, augment=True))
        return self.stack(images)

    def decode(self, path: str, augment: bool) -> np.ndarray:
        image = open_image(path)
        if augment:
            image = _augmentation(self.preprocessing.image[1:])(image)
        return np.atleast_3d(np.asarray(self.preprocessing.resized(image)))

    def stack(self, images: list[np.ndarray]) -> Tensor:
        return self.preprocessing.finish(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 255)

    def digest(self) -> str:
        reader = f"{self.preprocessing} augment={self.augment}"
        if self.by_name:
            return names_digest(self.paths, reader)
        # Pixels and not file bytes: the same picture in another format must give the same results.
        return files_digest(list(self.paths), _pixels, reader)


def _pixels(path: str) -> bytes:
    image = open_image(path)
    return str(image.size).encode() + image.tobytes()


@functools.cache
def _augmentation(size: tuple[int, ...]) -> Any:
    """The augmentation of DomainBed's image datasets (Gulrajani and Lopez-Paz, 2021)."""
    from torchvision import transforms as t

    crop, colour = t.RandomResizedCrop(size, scale=(0.7, 1.0)), t.ColorJitter(*[0.3] * 4)
    return t.Compose([crop, t.RandomHorizontalFlip(), colour, t.RandomGrayscale(0.1)])
