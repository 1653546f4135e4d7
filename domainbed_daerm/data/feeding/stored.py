"""Image files as `fast` reads them: decoded once into a store, and augmented on the device."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...storage.fingerprints import files_digest
from ...storage.image_store import open_store
from ..domains import Dataset
from ..files import ImageFiles
from ..images import open_image
from ..preprocessing import Preprocessing
from . import augmentation

_CARD_SHARE = 0.15  # of a GPU's free memory, that a store may take
_UPLOAD_IMAGES = 1024  # at a time, so that the host never holds a second copy of the store
_LARGE_STORE_BYTES = 4 * 10**9  # a larger one may not stay in the host's memory


class Store:
    """The decoded images of a whole dataset.

    Parameters
    ----------
    paths
        The files, in any order and with any repeats.
    preprocessing
        Gives the size at which they are kept.
    opener
        Reads one file. Its name is part of the store's name, and of the images' digest.
    """

    def __init__(
        self,
        paths: Sequence[str],
        preprocessing: Preprocessing,
        opener: Callable[[str], Image.Image],
    ) -> None:
        self.preprocessing = preprocessing
        self.opener = opener
        self.numbers = {path: number for number, path in enumerate(sorted(set(paths)))}
        self.pixels, self.sizes = open_store(list(self.numbers), preprocessing.image, self._decode, opener.__name__)
        self.held: Tensor | None = None  # the pixels on a GPU

    def hold_if_it_fits(self, device: torch.device) -> None:
        """Copy the pixels to `device` if it is a GPU with ample room."""
        if device.type != "cuda":
            return
        free_bytes, _ = torch.cuda.mem_get_info(device.index or 0)
        if self.pixels.nbytes < _CARD_SHARE * free_bytes:
            self.hold(device)

    def hold(self, device: torch.device) -> None:
        """Copy the pixels to `device`, so that a batch uploads only its images' numbers."""
        self.held = torch.empty(self.pixels.shape, dtype=torch.uint8, device=device)
        for start in range(0, len(self.pixels), _UPLOAD_IMAGES):
            part = slice(start, start + _UPLOAD_IMAGES)
            self.held[part] = torch.from_numpy(np.array(self.pixels[part]))

    def content(self, path: str) -> bytes:
        """All that is kept of one file: its pixels and its original size."""
        number = self.numbers[path]
        return self.pixels[number].tobytes() + self.sizes[number].tobytes()

    def _decode(self, path: str) -> tuple[np.ndarray, tuple[int, int]]:
        image = self.opener(path)
        return self.preprocessing.as_bytes([image])[0].numpy(), image.size


class StoredImages(ImageFiles):
    """Some of a store's images, as inputs."""

    def __init__(self, paths: Sequence[str], store: Store, augment: bool, by_name: bool = False) -> None:
        super().__init__(paths, store.preprocessing, augment, by_name)
        self.store = store

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """The images as bytes. They are never augmented: that is left to `unpack`."""
        return torch.from_numpy(np.asarray(self.store.pixels)[self._numbers(indices)])

    def pack(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, Tensor]:
        """`x` has the bytes, or the numbers if the GPU holds the store, and `drawn` has any augmentation."""
        numbers = self._numbers(indices)
        packed = {"x": self.load(indices) if self.store.held is None else torch.from_numpy(numbers)}
        if seeds is not None and self.augment:
            packed["drawn"] = torch.from_numpy(augmentation.draw(seeds, self.store.sizes[numbers]))
        return packed

    def unpack(self, uploaded: Mapping[str, Tensor]) -> Tensor:
        """The network's inputs, made on the device from what `pack` gave."""
        pixels = uploaded["x"] if self.store.held is None else self.store.held[uploaded["x"]]
        x = pixels / 255
        if "drawn" in uploaded:
            x = augmentation.apply(x, uploaded["drawn"])
        return self.preprocessing.finish(x)

    def useful_workers(self, wanted: int) -> int:
        """Copying bytes is quick. Two processes only hide the waits for a store that is read from the disk."""
        is_read_from_disk = self.store.held is None and self.store.pixels.nbytes > _LARGE_STORE_BYTES
        return min(wanted, 2) if is_read_from_disk else 0

    def digest(self, by_name: bool = False) -> str:
        """A hash of the stored pixels, which spares decoding the files again."""
        if by_name or self.by_name:
            return super().digest(by_name=True)
        opener = self.store.opener.__name__
        reader = f"{opener} stored {self.preprocessing} {self.preprocessing.normalised} {self.augment}"
        return files_digest(list(self.rows), self.store.content, reader)

    def _numbers(self, indices: np.ndarray) -> np.ndarray:
        return np.array([self.store.numbers[path] for path in self.rows[indices]], dtype=np.int64)


def stored(dataset: Dataset, device: torch.device) -> Dataset:
    """The same dataset, with any image files read from a store, which `device` holds if it has room."""
    files = [domain.inputs for domain in dataset.domains if isinstance(domain.inputs, ImageFiles)]
    if not files:
        return dataset
    paths = [path for own in files for path in own.rows]
    store = Store(paths, files[0].preprocessing, open_image)
    store.hold_if_it_fits(device)
    domains = []
    for domain, own in zip(dataset.domains, files, strict=True):
        inputs = StoredImages(list(own.rows), store, own.augment, files[0].by_name)
        domains.append(dataclasses.replace(domain, inputs=inputs))
    return dataclasses.replace(dataset, domains=domains)
