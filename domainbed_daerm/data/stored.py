"""The images of `fast`: decoded once into a store, and augmented on the device."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..storage.cache import files_digest
from ..storage.image_store import open_store
from .dataset import Dataset
from .images import ImageFiles, open_image
from .preprocessing import Preprocessing

# DomainBed's augmentation (Gulrajani and Lopez-Paz, 2021) for a whole batch: drawn on the host, applied on the device.
#
# Each image gets a crop of 70% or more, a flip half of the time, and changes of up to 0.3 to its brightness,
# saturation, contrast and hue in random order. A tenth of the images then turn grey.
#
# All of those colour changes but the hue's are a *blend* (a, b, c), which makes a pixel into
# a · pixel + b · its grey + c · the image's mean grey. So every image can go through the same operations, whatever its
# order: three blends, the turn of the hue, three more blends, and one for grey. Unused blends are (1, 0, 0).

_LEAST_AREA = 0.7
_WIDEST_ASPECT = 4 / 3
_CROP_TRIES = 10
_JITTER = 0.3
_GREY_CHANCE = 0.1

_BRIGHTNESS, _SATURATION, _CONTRAST, _HUE = range(4)
_BLENDS = 7
_BLENDS_BEFORE_HUE = 3
_CPU_BATCH = 4  # so few images at a time stay in the processor's cache


def draw(seeds: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """What to do to each image.

    Parameters
    ----------
    seeds
        One for each image, which alone decides its draws.
    sizes
        Each image's original (width, height).

    Returns
    -------
    np.ndarray
        A row for each image: 6 numbers for its crop and flip as an affine map, 1 for the turn of its hue, and 3 for
        each blend.
    """
    count = len(seeds)
    widths = [2 * _CROP_TRIES + 2, 1, 4, 4, 1]
    uniform = _uniform(seeds, sum(widths))
    for_crop, for_flip, for_strengths, for_order, for_grey = np.split(uniform, np.cumsum(widths[:-1]), axis=1)

    corner, extent = _crops(for_crop, sizes)
    affine = _affine_maps(corner, extent, sizes, is_flipped=for_flip[:, 0] < 0.5)
    changes = _JITTER * (2 * for_strengths - 1)
    blends = _blends(changes, places=for_order.argsort(1), is_grey=for_grey[:, 0] < _GREY_CHANCE)
    columns = [affine.reshape(count, -1), changes[:, _HUE, None], blends.reshape(count, -1)]
    return np.concatenate(columns, axis=1, dtype=np.float32)


def apply(x: Tensor, drawn: Tensor) -> Tensor:
    """The RGB images `x`, in 0..1, changed as their rows from `draw` say. Nothing is read back from the device."""
    if x.device.type == "cpu" and len(x) > _CPU_BATCH:
        parts = zip(x.split(_CPU_BATCH), drawn.split(_CPU_BATCH))
        return torch.cat([apply(images, rows) for images, rows in parts])
    affine = drawn[:, :6].view(-1, 2, 3)
    turn = drawn[:, 6, None, None]
    blends = drawn[:, 7:].view(-1, _BLENDS, 3, 1, 1).unbind(1)

    grid = F.affine_grid(affine, list(x.shape), align_corners=False)
    # Bicubic, since the stored image has been resized once already.
    x = F.grid_sample(x, grid, "bicubic", "border", align_corners=False).clamp_(0, 1)
    for blend in blends[:_BLENDS_BEFORE_HUE]:
        x = _blended(x, blend)
    x = _turned(x, turn)
    for blend in blends[_BLENDS_BEFORE_HUE:]:
        x = _blended(x, blend)
    return x


def _uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) from each seed (SplitMix64), so that an image's do not depend on its batch."""
    state = (seeds.astype(np.uint64)[:, None] << np.uint64(8)) + np.arange(1, count + 1, dtype=np.uint64)
    state *= np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state = state ^ (state >> np.uint64(31))
    return (state >> np.uint64(11)) / 2**53


def _crops(uniform: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Corners (left, top) and extents (width, height) in pixels: the first try that fits, or else a central crop."""
    for_area, for_aspect, for_corner = np.split(uniform, [_CROP_TRIES, 2 * _CROP_TRIES], axis=1)
    area = sizes.prod(1, dtype=float)[:, None] * (_LEAST_AREA + (1 - _LEAST_AREA) * for_area)
    aspect = _WIDEST_ASPECT ** (2 * for_aspect - 1)
    tries = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=2)))  # image, try, (width, height)
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(2)
    first_fitting = tries[np.arange(len(sizes)), fits.argmax(1)]
    largest_allowed = np.minimum(sizes, np.rint(sizes[:, ::-1] * _WIDEST_ASPECT))

    any_fits = fits.any(1, keepdims=True)
    extent = np.where(any_fits, first_fitting, largest_allowed)
    room = sizes - extent
    corner = np.floor(np.where(any_fits, for_corner * (room + 1), room / 2))
    return corner, extent


def _affine_maps(corner: np.ndarray, extent: np.ndarray, sizes: np.ndarray, is_flipped: np.ndarray) -> np.ndarray:
    """The 2x3 maps from the output to the image, in coordinates that run from -1 to 1 across each."""
    scale = extent / sizes
    affine = np.zeros((len(sizes), 2, 3))
    affine[:, 0, 0] = np.where(is_flipped, -scale[:, 0], scale[:, 0])
    affine[:, 1, 1] = scale[:, 1]
    affine[:, :, 2] = (2 * corner + extent) / sizes - 1  # the crop's centre
    return affine


def _blends(changes: np.ndarray, places: np.ndarray, is_grey: np.ndarray) -> np.ndarray:
    """Each image's blends, from the strength of each colour change and its place in the order."""
    images = np.arange(len(changes))
    # The changes that come before the hue's take slots 0 to 2, and those after it slots 3 to 5.
    slots = np.where(places < places[:, _HUE, None], places, places - 1 + _BLENDS_BEFORE_HUE)
    blends = np.tile([1.0, 0.0, 0.0], (len(changes), _BLENDS, 1))
    # A change of t moves a pixel away from black, from its own grey, or from the image's mean grey:
    # brightness is (1 + t, 0, 0), saturation (1 + t, -t, 0), and contrast (1 + t, 0, -t).
    for kind in (_BRIGHTNESS, _SATURATION, _CONTRAST):
        blends[images, slots[:, kind], 0] += changes[:, kind]
    blends[images, slots[:, _SATURATION], 1] = -changes[:, _SATURATION]
    blends[images, slots[:, _CONTRAST], 2] = -changes[:, _CONTRAST]
    blends[is_grey, -1] = (0, 1, 0)
    return blends


def _blended(x: Tensor, blend: Tensor) -> Tensor:
    of_pixel, of_grey, of_mean = blend.unbind(1)
    red, green, blue = x.unbind(1)
    grey = (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    mean_grey = grey.mean((1, 2), keepdim=True)
    added = torch.addcmul(mean_grey * of_mean, grey, of_grey)
    return torch.addcmul(added[:, None], x, of_pixel[:, None]).clamp_(0, 1)


def _turned(x: Tensor, turn: Tensor) -> Tensor:
    """With the hue moved by `turn` of a full circle, and the value and saturation as they are."""
    red, green, blue = x.unbind(1)
    value = x.amax(1)
    chroma = value - x.amin(1)
    # The hue is measured in sixths of the circle: red is at 0, green at 2 and blue at 4.
    unless_red_is_largest = torch.where(green == value, 2 * chroma + blue - red, 4 * chroma + red - green)
    hue_times_chroma = torch.where(red == value, green - blue, unless_red_is_largest)
    hue = hue_times_chroma / chroma.clamp(min=1e-8) + 6 * turn
    # A channel is at the value within one sixth of its primary, and falls by the chroma over the next sixth.
    distance_from_primary = torch.stack([hue + 3, hue + 1, hue - 1], 1).remainder_(6).sub_(3).abs_()
    fall = distance_from_primary.sub_(1).clamp_(0, 1)
    return torch.addcmul(value[:, None], chroma[:, None], fall, value=-1)


# Image files as `fast` reads them: decoded once into a store, and augmented on the device.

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
            packed["drawn"] = torch.from_numpy(draw(seeds, self.store.sizes[numbers]))
        return packed

    def unpack(self, uploaded: Mapping[str, Tensor]) -> Tensor:
        """The network's inputs, made on the device from what `pack` gave."""
        pixels = uploaded["x"] if self.store.held is None else self.store.held[uploaded["x"]]
        x = pixels / 255
        if "drawn" in uploaded:
            x = apply(x, uploaded["drawn"])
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
