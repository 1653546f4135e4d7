"""Image files as inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..core.seeding import seed_cpu, seeded
from ..networks.choice import is_large_colour
from ..storage.fingerprints import files_digest, names_digest
from .images import open_image
from .inputs import Inputs
from .preprocessing import Preprocessing


class ImageFiles(Inputs):
    """Its `rows` are paths, decoded when asked for. With `by_name`, the digest skips reading the files."""

    preprocessing: Preprocessing

    def __init__(
        self, paths: Sequence[str], preprocessing: Preprocessing, augment: bool = False, by_name: bool = False
    ):
        self.rows, self.preprocessing = np.array(paths, dtype=object), preprocessing
        self.augment, self.by_name = augment, by_name

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        images = map(open_image, self.rows[indices])
        if seeds is not None and self.augment:
            images = map(self._augmented, images, seeds.tolist())
        with seeded(0):
            return self.preprocessing.as_bytes(images)

    def digest(self, by_name: bool = False) -> str:
        unusual = self.preprocessing.normalised != is_large_colour(self.preprocessing.image)
        reader = f"{self.preprocessing} augment={self.augment}{' normalised' * unusual}"
        if by_name or self.by_name:
            return names_digest(self.rows, reader)
        # Pixels and not file bytes: the same picture in another format must give the same results.
        return files_digest(list(self.rows), _pixels, reader)

    def _augmented(self, image: Any, seed: int) -> Any:
        augmentation = usual_augmentation(self.preprocessing.image[1:])
        seed_cpu(seed)
        return augmentation(image)


def _pixels(path: str) -> bytes:
    image = open_image(path)
    return str(image.size).encode() + image.tobytes()


@functools.cache
def usual_augmentation(size: tuple[int, ...]) -> Any:
    """The augmentation of DomainBed's image datasets (Gulrajani and Lopez-Paz, 2021)."""
    from torchvision import transforms as t

    crop, colour = t.RandomResizedCrop(size, scale=(0.7, 1.0)), t.ColorJitter(*[0.3] * 4)
    return t.Compose([crop, t.RandomHorizontalFlip(), colour, t.RandomGrayscale(0.1)])
