"""Image files as `fast` reads them: decoded once into a store, and augmented on the device."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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


class Store:
    """The images of a whole dataset. `held` is their copy on a GPU, if there is one."""

    def __init__(
        self, paths: Sequence[str], preprocessing: Preprocessing, opener: Callable[[str], Image.Image]
    ) -> None:
        def decode(path: str) -> tuple[np.ndarray, tuple[int, int]]:
            image = opener(path)
            return preprocessing.as_bytes([image])[0].numpy(), image.size

        self.numbers = {path: number for number, path in enumerate(sorted(set(paths)))}
        self.preprocessing, self.opener = preprocessing, opener
        self.pixels, self.sizes = open_store(list(self.numbers), preprocessing.image, decode, opener.__name__)
        self.held: Tensor | None = None

    def hold_if_it_fits(self, device: torch.device) -> "Store":
        if device.type == "cuda" and self.pixels.nbytes < _CARD_SHARE * torch.cuda.mem_get_info(device.index or 0)[0]:
            self.hold(device)
        return self

    def hold(self, device: torch.device) -> None:
        self.held = torch.empty(self.pixels.shape, dtype=torch.uint8, device=device)
        for start in range(0, len(self.pixels), 1024):
            self.held[start : start + 1024] = torch.from_numpy(np.array(self.pixels[start : start + 1024]))


class StoredImages(ImageFiles):
    def __init__(self, paths: Sequence[str], store: Store, augment: bool, by_name: bool = False) -> None:
        super().__init__(paths, store.preprocessing, augment, by_name)
        self.store = store

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """Never augmented: that is left to `unpack`."""
        return torch.from_numpy(np.asarray(self.store.pixels)[self._numbers(indices)])

    def pack(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, Tensor]:
        numbers = self._numbers(indices)
        packed = {"x": self.load(indices) if self.store.held is None else torch.from_numpy(numbers)}
        if seeds is not None and self.augment:
            packed["drawn"] = torch.from_numpy(augmentation.draw(seeds, self.store.sizes[numbers]))
        return packed

    def unpack(self, uploaded: Mapping[str, Tensor]) -> Tensor:
        x = (uploaded["x"] if self.store.held is None else self.store.held[uploaded["x"]]) / 255
        return self.preprocessing.finish(augmentation.apply(x, uploaded["drawn"]) if "drawn" in uploaded else x)

    def useful_workers(self, wanted: int) -> int:
        # Copying bytes is quick. Two processes only hide the waits for a store that is too large to stay in memory.
        return min(wanted, 2) if self.store.held is None and self.store.pixels.nbytes > 4 * 10**9 else 0

    def digest(self, by_name: bool = False) -> str:
        if by_name or self.by_name:
            return super().digest(by_name=True)

        def content(path: str) -> bytes:
            return b"".join(part[self.store.numbers[path]].tobytes() for part in (self.store.pixels, self.store.sizes))

        reader = (
            f"{self.store.opener.__name__} stored {self.preprocessing} {self.preprocessing.normalised} {self.augment}"
        )
        return files_digest(list(self.rows), content, reader)

    def _numbers(self, indices: np.ndarray) -> np.ndarray:
        return np.array([self.store.numbers[path] for path in self.rows[indices]], dtype=np.int64)


def stored(dataset: Dataset, device: torch.device) -> Dataset:
    """The same dataset, with any image files read from a store."""
    inputs: list[Any] = [domain.inputs for domain in dataset.domains]
    if not isinstance(inputs[0], ImageFiles):
        return dataset
    store = Store([path for files in inputs for path in files.rows], inputs[0].preprocessing, open_image)
    read = functools.partial(StoredImages, store=store.hold_if_it_fits(device), by_name=inputs[0].by_name)
    domains = [dataclasses.replace(d, inputs=read(f.rows, augment=f.augment)) for d, f in zip(dataset.domains, inputs)]
    return dataclasses.replace(dataset, domains=domains)
