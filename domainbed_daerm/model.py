"""A trained model, and adapting it to a new domain."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from .core.devices import device_of
from .core.errors import DaermError, warn
from .core.progress import progress
from .core.seeding import seeded
from .data.features import FrozenBackbone
from .data.feeding.support import Support
from .data.files import ImageFiles
from .data.images import open_image, upright_rgb
from .data.inputs import BATCH, Inputs, in_batches
from .data.preprocessing import Preprocessing
from .data.readers.folders import find_images
from .method.algorithms.registry import find_algorithm
from .method.predictor import Predictor
from .networks.backbones import without_weights
from .settings.declared import LOOP, names_in
from .settings.reading import Reading
from .storage.models import StoredModel, read_model

Picture = str | os.PathLike[str] | Image.Image
_PICTURES = (str, os.PathLike, Image.Image)
_NOT_TRAINING = {"bf16": False, "fast": False, "proto_redraw": 0, "weight_average": False}


def load(path: str | os.PathLike[str]) -> "Model":
    """Open a run folder, its model.safetensors, or DomainBed's model.pkl. Needs no network and no DomainBed."""
    stored = read_model(Path(path).expanduser())
    try:
        with seeded(0), without_weights():  # the layers' throw-away first weights must not move the caller's seed
            return Model(stored).eval()
    except (RuntimeError, KeyError) as error:
        raise DaermError(
            f"The weights in {path} do not fit the network that its settings describe. If it comes from a fork of "
            f"DomainBed with other networks, reload it there. ({str(error)[:300]})"
        ) from error


class Model(nn.Module):
    """Has `algorithm`, `classes` and `input_shape`. To predict, first `adapt` it to a domain."""

    def __init__(self, stored: StoredModel) -> None:
        super().__init__()
        self.algorithm, self.classes, self.input_shape = stored.algorithm, stored.classes, stored.input_shape
        self._preprocessing = Preprocessing.from_json(stored.preprocessing)
        self.domains, self._input_size = stored.domains, stored.input_size
        self._frozen: FrozenBackbone | None = None
        kind = find_algorithm(stored.algorithm)
        kind.refuse_own("predict")
        hparams = {k: v for k, v in stored.settings.items() if k in kind.declared().keys() - names_in(LOOP)}
        self.trained = kind(self.input_shape, len(self.classes), len(stored.domains), hparams | _NOT_TRAINING)
        unstored = {k: v for k, v in self.trained.state_dict().items() if k in ("encoder.points", "_extra_state")}
        self.trained.load_state_dict(stored.tensors | unstored)

    def adapt(self, unlabelled: Any) -> nn.Module:
        """A plain module from inputs to logits, for the domain that `unlabelled` comes from.

        `unlabelled` is a tensor of preprocessed inputs, a folder, image paths, PIL images, or a loader of batches or of
        (batch, labels). It is read once, a batch at a time. The result's `prototype` has `count` and
        `radius()`; it is None for a baseline, which does not adapt.
        """
        predictor = self.trained.adapt(Support(self._batches(unlabelled)))
        if predictor.is_far:
            warn(
                "This domain's prototype lies far from every training domain's, so the model has to extrapolate. "
                "Check that the inputs are preprocessed as in training, and check some predictions."
            )
        return self._plain(predictor)

    def unadapted(self) -> nn.Module:
        return self._plain(self.trained.unadapted())

    def preprocess(self, paths: Picture | Sequence[Picture]) -> Tensor:
        """Image files, a folder or PIL images, as a batch on the model's device, prepared as in training."""
        x = self._pixels(paths)
        return x if self._backbone is None else self._backbone(x).to(x.device)

    def read(self, inputs: Inputs, label: str) -> Iterator[Tensor]:
        """In batches on the model's device, under a progress bar."""
        for rows in progress(in_batches(np.arange(len(inputs))), label, leave=False):
            is_file = isinstance(inputs, ImageFiles)
            yield (
                self.preprocess(list(inputs.rows[rows]))
                if is_file
                else self.checked(inputs.read(rows)).to(self._device)
            )

    def check_inputs(self, inputs: Inputs, made_by: Preprocessing | None, reading: Reading) -> None:
        """Stops if these arrays are plainly not of the kind that it was trained on."""
        if not isinstance(inputs, ImageFiles):
            theirs, ours = (p.backbone if p else None for p in (made_by, self._preprocessing))
            if theirs and ours and theirs != ours:
                reading.suspect(f"These are features of {theirs}, and the model was trained on those of {ours}.")
            if problem := self.scale_problem(
                self.checked(inputs.read(np.arange(len(inputs))[:: len(inputs) // 256 + 1]))
            ):
                reading.suspect(problem)

    def for_export(self, adapted: nn.Module, inputs: Inputs) -> tuple[nn.Module, Tensor, dict[str, Any] | None]:
        """The whole network for inputs like these, an example of what it takes, and how an image becomes that."""
        images = self._preprocessing
        if not isinstance(inputs, ImageFiles):
            return adapted, next(self.read(inputs, "")), images.described() if images and not images.backbone else None
        example = self._pixels(list(inputs.rows))
        whole = adapted if self._backbone is None else nn.Sequential(self._backbone.network, adapted).eval()
        return whole, example, images.described() if images else None

    def forward(self, x: Tensor) -> Tensor:
        raise DaermError("A model predicts for one domain. Call `model.adapt(unlabelled)`, and use what it returns.")

    @property
    def _device(self) -> torch.device:
        return device_of(self.trained.network)

    @property
    def _backbone(self) -> FrozenBackbone | None:
        """That of a model which was trained on features."""
        if (
            self._preprocessing
            and self._preprocessing.backbone
            and getattr(self._frozen, "device", None) != self._device
        ):
            self._frozen = FrozenBackbone(self._preprocessing, self._device)
        return self._frozen

    def _pixels(self, pictures: Any) -> Tensor:
        if self._preprocessing is None:
            raise DaermError("This model was trained on arrays, not on images. Give it arrays like those.")
        if isinstance(pictures, _PICTURES):
            pictures = [pictures] if isinstance(pictures, Image.Image) else find_images(Path(pictures).expanduser())
        images = (upright_rgb(p) if isinstance(p, Image.Image) else open_image(os.fspath(p)) for p in pictures)
        return self._preprocessing.finish(self._preprocessing.as_bytes(images).to(self._device) / 255)

    def _plain(self, predictor: Predictor) -> nn.Module:
        plain: Any = predictor.folded()
        found = predictor.prototype
        plain.prototype = found and dataclasses.replace(found, mean=found.mean.to(self._device))
        return plain.to(memory_format=torch.channels_last).requires_grad_(False).eval()

    def _batches(self, source: Any) -> Iterator[Tensor]:
        if isinstance(source, (str, os.PathLike)):
            source = find_images(Path(source).expanduser())
        elif isinstance(source, (Tensor, np.ndarray, Image.Image)):
            source = [source]
        elif not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise DaermError(f"Cannot adapt to a {type(source).__name__}. Give a tensor, image paths or a loader.")
        is_first = True
        unlabelled = (item[0] if isinstance(item, (tuple, list)) else item for item in source)
        for are_paths, items in itertools.groupby(unlabelled, lambda item: isinstance(item, _PICTURES)):
            if are_paths:
                while paths := list(itertools.islice(items, BATCH)):
                    yield self.preprocess(paths)
            else:
                for item in items:
                    x = self.checked(item)
                    if is_first and (problem := self.scale_problem(x)):
                        warn(problem)
                    is_first = False
                    yield from x.split(BATCH)

    def checked(self, batch: Any) -> Tensor:
        if not isinstance(batch, (Tensor, np.ndarray)):
            raise DaermError(f"Cannot adapt to a batch of {type(batch).__name__}. Give tensors, or (tensor, labels).")
        x = torch.as_tensor(batch)
        x = x[None] if x.shape == self.input_shape else x
        if x.shape[1:] != self.input_shape or not x.is_floating_point():
            raise DaermError(
                f"This model takes floating-point inputs of shape {self.input_shape}, but got a {x.dtype} batch of "
                f"shape {tuple(x.shape)}. Preprocess as in training, or give image paths."
            )
        return x

    def scale_problem(self, x: Tensor) -> str | None:
        """What to say if `x` is plainly on another scale than the training inputs were."""
        if x.numel() < 100:
            return None  # too few to tell
        images = self._preprocessing if self._preprocessing and not self._preprocessing.backbone else None
        low, high, size = float(x.min()), float(x.max()), float(x.double().square().mean().sqrt())
        if images and images.normalised and low >= 0 and high <= 1:
            trained = "images normalised by ImageNet's statistics"
        elif images and not images.normalised and (low < -0.5 or high > 1.5):
            trained = "values from 0 to 1"
        elif (usual := self._input_size or (images and images.normalised and 1.0)) and not 1 / 8 < size / usual < 8:
            trained = f"values of about {usual:.3g} in size"
        else:
            return None
        return (
            f"These inputs run from {low:.3g} to {high:.3g}, but the model was trained on {trained}. Scale them as in "
            "training. Images as uint8 are divided by 255 on reading; floats are taken as they are."
        )
