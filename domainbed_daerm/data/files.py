"""Image files as inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..core.seeding import seed_cpu, seeded
from ..networks.choice import is_large_colour
from ..storage.fingerprints import files_digest, names_digest
from .images import open_image
from .inputs import Inputs
from .preprocessing import Preprocessing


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
