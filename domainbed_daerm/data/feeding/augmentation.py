"""DomainBed's augmentation (Gulrajani and Lopez-Paz, 2021) for a whole batch: drawn on the host, applied on the device.

A crop of 70% or more, a flip, four colour changes of up to 0.3 in random order, and grey for a tenth.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_AREA, _ASPECT, _TRIES, _JITTER, _GREY = 0.7, 4 / 3, 10, 0.3, 0.1


def draw(seeds: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """What to do to each image, from its seed and its original (width, height).

    A row has the crop as a 2x3 affine map, the turn of the hue, and 7 blends: 3 before that turn, 3 after, and grey.
    A blend (a, b, c) gives a·pixel + b·its grey + c·the image's mean grey.
    """
    uniform, count = _uniform(seeds, 2 * _TRIES + 12), len(seeds)
    for_crop, flip, strengths, order, grey = np.split(uniform, np.cumsum([2 * _TRIES + 2, 1, 4, 4]), axis=1)
    corner, extent = crops(for_crop, sizes)
    affine = np.zeros((count, 2, 3))
    affine[:, 0, 0], affine[:, 1, 1] = (extent / sizes).T
    affine[:, 0, 0] *= np.where(flip[:, 0] < 0.5, -1, 1)
    affine[:, :, 2] = (2 * corner + extent) / sizes - 1

    change, place = _JITTER * (2 * strengths - 1), order.argsort(1)  # of brightness, saturation, contrast and hue
    blends, rows = np.tile([1.0, 0, 0], (count, 7, 1)), np.arange(count)
    for kind in range(3):
        slot = place[:, kind] + np.where(place[:, kind] < place[:, 3], 0, 2)
        blends[rows, slot, 0] += change[:, kind]
        if kind:
            blends[rows, slot, kind] = -change[:, kind]
    blends[grey[:, 0] < _GREY, 6] = 0, 1, 0
    return np.concatenate([affine.reshape(count, 6), change[:, 3:], blends.reshape(count, 21)], 1, dtype=np.float32)


def crops(uniform: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Corners and extents in pixels: the first of the tries that fits, or else the largest central crop."""
    area = sizes.prod(1, dtype=float)[:, None] * (_AREA + (1 - _AREA) * uniform[:, :_TRIES])
    aspect = _ASPECT ** (2 * uniform[:, _TRIES : 2 * _TRIES] - 1)
    tries = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], 2)))
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(2)
    found, central = fits.any(1, keepdims=True), np.minimum(sizes, np.rint(sizes[:, ::-1] * _ASPECT))
    extent = np.where(found, tries[np.arange(len(sizes)), fits.argmax(1)], central)
    return np.floor(np.where(found, uniform[:, -2:] * (sizes - extent + 1), (sizes - extent) / 2)), extent


def _uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers from each seed (SplitMix64), so that an image's do not depend on the rest of its batch."""
    z = (seeds.astype(np.uint64)[:, None] << np.uint64(8)) + np.arange(1, count + 1, dtype=np.uint64)
    z *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return (z >> np.uint64(11)) / 2**53


def apply(x: Tensor, drawn: Tensor) -> Tensor:
    """For RGB images in 0..1. The shapes are fixed and nothing is read back."""
    if x.device.type == "cpu" and len(x) > 4:  # a few at a time stay in the processor's cache
        return torch.cat([apply(*parts) for parts in zip(x.split(4), drawn.split(4))])
    affine, turn, blends = drawn[:, :6].view(-1, 2, 3), drawn[:, 6, None, None], drawn[:, 7:].view(-1, 7, 3, 1, 1)
    # Bicubic, since the stored image has been resized once already.
    grid = F.affine_grid(affine, list(x.shape), align_corners=False)
    x = F.grid_sample(x, grid, "bicubic", "border", align_corners=False).clamp_(0, 1)
    for slot in range(7):
        x = _turned(x, turn) if slot == 3 else x
        own, of_grey, of_mean = blends[:, slot].unbind(1)
        grey = (0.299 * x[:, 0]).add_(x[:, 1], alpha=0.587).add_(x[:, 2], alpha=0.114)
        other = torch.addcmul(grey.mean((1, 2), keepdim=True) * of_mean, grey, of_grey)
        x = torch.addcmul(other[:, None], x, own[:, None]).clamp_(0, 1)
    return x


def _turned(x: Tensor, turn: Tensor) -> Tensor:
    """With the hue moved by `turn` of a full circle, and the value and saturation as they are."""
    (red, green, blue), value = x.unbind(1), x.amax(1)
    chroma = value - x.amin(1)
    others = torch.where(green == value, 2 * chroma + blue - red, 4 * chroma + red - green)
    sixths = torch.where(red == value, green - blue, others) / chroma.clamp(min=1e-8) + 6 * turn
    away = torch.stack([sixths + 3, sixths + 1, sixths - 1], 1).remainder_(6).sub_(3).abs_()  # from each primary
    return torch.addcmul(value[:, None], chroma[:, None], away.sub_(1).clamp_(0, 1), value=-1)
