"""Turns what users give a trained model, from tensors to folders of images, into batches of its inputs."""

import copy
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..core.errors import DaermError, warn
from ..core.progress import progress
from ..settings.reading import Reading
from .columns import ColumnLayer, Columns, ColumnTransform
from .features import FrozenBackbone
from .identity import features_doubt, features_mismatch
from .images import EXTENSIONS, ImageFiles, open_image, upright_rgb
from .inputs import BATCH, Inputs, in_batches
from .limits import FEWEST_CELLS, Limits
from .preprocessing import Preprocessing
from .readers.folders import find_images
from .standardizing import category_doubts, cell_doubts, column_doubts

Picture = str | os.PathLike[str] | Image.Image

_VALUES_IN_A_BATCH = 2**15  # of vectors; with fewer, calling the layers takes longer than their arithmetic
_MOST_ROWS_IN_A_BATCH = 1024
_CHECKED_ROWS = 256
_JUDGED_ROWS = 5000
_VALUES_TO_JUDGE_A_SCALE = 100
_WILD_SHARE = 0.1  # of the rows
_SCALE_TOLERANCE = 8  # inputs may be this many times larger or smaller than the training inputs


class Intake:
    """Reads and checks the inputs of one trained model.

    Parameters
    ----------
    input_shape : tuple of int
        The shape of one input of the network.
    preprocessing : Preprocessing or None
        How an image becomes such an input, if the model was trained on images or on their features.
    input_size : float or None
        The root mean square of the training inputs, if it is known.
    transform : ColumnTransform or None
        How a raw vector becomes an input of the network. Every batch that is given out is still raw, as adapted
        modules take it, and the attribute `input_shape` is then that of a raw vector.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        preprocessing: Preprocessing | None,
        input_size: float | None,
        transform: ColumnTransform | None = None,
    ) -> None:
        self.input_shape = transform.raw_shape if transform else input_shape
        self.batch_size = BATCH
        if len(input_shape) == 1:
            self.batch_size = min(max(_VALUES_IN_A_BATCH // input_shape[0], BATCH), _MOST_ROWS_IN_A_BATCH)
        self.transform = transform
        self._layer = ColumnLayer(transform) if transform else None
        self.preprocessing = preprocessing
        self.input_size = input_size
        self._backbone: FrozenBackbone | None = None
        self._limits: Limits | None = transform.usual.limits if transform and transform.usual else None

    @property
    def has_limits(self) -> bool:
        """Whether it holds a site's numbers against those of the training sites."""
        return self._limits is not None

    def at_site(self, batches: Sequence[Tensor]) -> tuple["Intake", list[str]]:
        """The intake for the site that has these raw rows, and sentences on the columns that it does not believe."""
        if self.transform is None or self.transform.usual is None or self._layer is None or not batches:
            return self, []
        stride = sum(map(len, batches)) // _JUDGED_ROWS + 1
        rows = torch.cat([x[::stride] for x in batches]).detach().float().cpu()
        numbers = self.transform.numbers_of(rows)
        site = copy.copy(self)
        site._limits = self.transform.usual.limits_for(numbers)
        site._layer = self._layer.at_site(site._limits)
        doubts = column_doubts(self.transform, site._limits, numbers)
        return site, doubts + category_doubts(self.columns, self.columns, rows.numpy())

    def without_foreign_columns(self, x: Tensor) -> tuple[Tensor, list[str]]:
        """Raw rows that came after the support, without the columns that have changed their unit since."""
        if self.transform is None or self.transform.usual is None or self._limits is None or len(x) < FEWEST_CELLS:
            return x, []
        numbers = self.transform.numbers_of(x[:: len(x) // _JUDGED_ROWS + 1])
        own = self.transform.usual.limits_for(numbers)
        is_new = own.is_foreign & ~self._limits.is_foreign
        if not is_new.any():
            return x, []
        places = torch.from_numpy(self.transform.number_places[is_new])
        new = dataclasses.replace(own, is_foreign=is_new, is_empty=np.zeros_like(is_new))
        return x.index_fill(1, places, math.nan), column_doubts(self.transform, new, numbers)

    def wild_cells(self, x: Tensor, where: Callable[[int], str] | None = None) -> list[str]:
        """A sentence on those cells of these raw rows that count as missing, if there are any."""
        if self.transform is None or self._limits is None:
            return []
        return cell_doubts(self.transform, self._limits, self.transform.numbers_of(x), where)

    @property
    def columns(self) -> Columns | None:
        """Those of the table that the model was trained on, if it was."""
        return self.transform.columns if self.transform else None

    def for_network(self, x: Tensor) -> Tensor:
        """A batch as the network saw its inputs in training."""
        return self.straightened(self.standardised(x))

    def standardised(self, x: Tensor) -> Tensor:
        """The first half of `for_network`, after which a wrong scale still shows."""
        return x if self._layer is None else self._layer.to(x.device).standardised(x)

    def straightened(self, standardised: Tensor) -> Tensor:
        """The second half."""
        return standardised if self._layer is None else self._layer.straightened(standardised)

    def taking_raw_inputs(self, network: nn.Module, device: torch.device) -> nn.Module:
        """`network` as a module that takes the batches that are given out here."""
        if self._layer is None:
            return network
        return nn.Sequential(copy.deepcopy(self._layer).to(device), network)

    def batches(self, source: Any, device: torch.device) -> Iterator[Tensor]:
        """The inputs of arrays, pictures or a loader, a batch at a time."""
        is_first_tensor = True
        for are_pictures, items in itertools.groupby(unlabelled_items(source, self.input_shape), is_picture):
            if are_pictures:
                while pictures := list(itertools.islice(items, BATCH)):
                    yield self.from_pictures(pictures, device)
                continue
            for item in items:
                x = self.checked(item)
                if is_first_tensor and (problem := self.scale_problem(x)):
                    warn(problem)
                is_first_tensor = False
                yield from x.split(self.batch_size)

    def read(self, inputs: Inputs, device: torch.device, label: str) -> Iterator[Tensor]:
        """The inputs of a dataset in batches on `device`, under a progress bar with this label."""
        batches = in_batches(np.arange(len(inputs)), BATCH if isinstance(inputs, ImageFiles) else self.batch_size)
        # Making a bar takes as long as predicting a row.
        for rows in progress(batches, label, leave=False) if len(batches) > 1 else batches:
            if isinstance(inputs, ImageFiles):
                yield self.from_pictures(list(inputs.rows[rows]), device)
            else:
                yield self.checked(inputs.read(rows)).to(device)

    def from_pictures(self, pictures: Picture | Iterable[Picture], device: torch.device) -> Tensor:
        """One batch of inputs. For a model that was trained on features, those are the pictures' features."""
        x = self.pixels(pictures, device)
        backbone = self.frozen_backbone(device)
        return x if backbone is None else backbone(x).to(device)

    def pixels(self, pictures: Picture | Iterable[Picture], device: torch.device) -> Tensor:
        """The pictures, resized and normalised as in training. A single path may be a folder."""
        if self.preprocessing is None or not self.preprocessing.is_for_images:
            raise DaermError("This model was trained on arrays, not on images. Give it arrays like those.")
        if isinstance(pictures, Image.Image):
            pictures = [pictures]
        elif isinstance(pictures, (str, os.PathLike)):
            pictures = find_images(Path(pictures).expanduser())
        as_bytes = self.preprocessing.as_bytes(map(_opened, pictures))
        return self.preprocessing.finish(as_bytes.to(device) / 255)

    def frozen_backbone(self, device: torch.device) -> FrozenBackbone | None:
        """The network whose features the model was trained on, if there is one. It is built at its first use."""
        if self.preprocessing is None or self.preprocessing.backbone is None:
            return None
        if self._backbone is None or self._backbone.device != device:
            self._backbone = FrozenBackbone(self.preprocessing, device)
        return self._backbone

    def checked(self, batch: Any) -> Tensor:
        """An array of the right shape as a batch. A single input becomes a batch of one."""
        if not isinstance(batch, (Tensor, np.ndarray)):
            raise DaermError(f"Cannot adapt to a batch of {type(batch).__name__}. Give tensors, or (tensor, labels).")
        x = torch.as_tensor(batch)
        if x.shape == self.input_shape:
            x = x[None]
        if x.shape[1:] != self.input_shape or not x.is_floating_point():
            raise DaermError(
                f"This model takes floating-point inputs of shape {self.input_shape}, but got a {x.dtype} batch of "
                f"shape {tuple(x.shape)}. Preprocess as in training, or give image paths."
            )
        return x

    def check_arrays(self, inputs: Inputs, made_by: Preprocessing | None, reading: Reading) -> None:
        """Stop if these are arrays of plainly another kind than the training inputs. `made_by` is what they record."""
        if isinstance(inputs, ImageFiles):
            return
        if mismatch := features_mismatch(made_by, self.preprocessing):
            reading.suspect(mismatch)
        elif doubt := features_doubt(made_by, self.preprocessing):
            warn(doubt)
        spread_out_rows = np.arange(0, len(inputs), len(inputs) // _CHECKED_ROWS + 1)
        problem = self.scale_problem(self.checked(inputs.read(spread_out_rows)))
        if problem:
            reading.suspect(problem)

    def scale_problem(self, x: Tensor) -> str | None:
        """What to say if `x` is plainly on another scale than the training inputs were."""
        if x.numel() < _VALUES_TO_JUDGE_A_SCALE:
            return None
        site, doubts = self.at_site([x])
        has_missing = bool(doubts or site.wild_cells(x))
        x = site.standardised(x)
        low = float(x.min())
        high = float(x.max())
        size = _size_of_most_rows(x)
        images = self.preprocessing if self.preprocessing and not self.preprocessing.backbone else None
        are_normalised = images is not None and images.normalised
        usual_size = self.input_size or (1.0 if are_normalised else None)
        if usual_size and has_missing:  # A missing cell has the size 0.
            size = max(size, usual_size)
        has_shrunk = site._limits is not None and site._limits.has_shrunk
        if are_normalised and low >= 0 and high <= 1:
            trained_on = "images normalised by ImageNet's statistics"
        elif images and not are_normalised and (low < -0.5 or high > 1.5):
            trained_on = "values from 0 to 1"
        elif usual_size and (has_shrunk or not 1 / _SCALE_TOLERANCE < size / usual_size < _SCALE_TOLERANCE):
            trained_on = f"values of about {usual_size:.3g} in size"
        else:
            return None
        if self.transform and self.transform.deviations is not None:
            return (
                f"Standardised as the training inputs were, these run from {low:.3g} to {high:.3g}, and those had "
                f"{trained_on}. Give them in the units of the training data."
            )
        return (
            f"These inputs run from {low:.3g} to {high:.3g}, but the model was trained on {trained_on}. Scale them as "
            "in training. Images as uint8 are divided by 255 on reading; floats are taken as they are."
        )


def _size_of_most_rows(x: Tensor) -> float:
    """The root mean square without the largest rows, since a wild cell says nothing of the others' scale."""
    mean_squares = x.cpu().double().square().flatten(1).mean(1).sort().values
    return float(mean_squares[: len(x) - math.ceil((len(x) - 1) * _WILD_SHARE)].mean().sqrt())


def _opened(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return upright_rgb(picture)
    return open_image(os.fspath(picture))


# Finds the inputs in whatever a loader or a list gives, and leaves out any labels that come with them.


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
