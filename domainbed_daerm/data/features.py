"""Runs a frozen backbone over a dataset once, so that a whole sweep can train on its features."""

import hashlib
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..core.errors import DaermError
from ..core.prefetch import prefetch
from ..core.progress import progress
from ..networks.choice import make_backbone
from ..settings.declared import Settings
from ..storage.tensors import read_tensors, write_tensors
from .domains import Dataset, Domain
from .inputs import digest_of
from .preprocessing import Preprocessing
from .readers.arrays import write_arrays

_PART_ROWS, _BATCH = 128, 32


class FrozenBackbone:
    """The backbone that `preprocessing` names, as a function from a batch to its features."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        named = {"backbone": preprocessing.backbone, "backbone_weights": preprocessing.backbone_weights}
        settings = Settings.read({**named, "normalise_all": preprocessing.normalised})
        self.network, self.device = make_backbone(preprocessing.image, settings).eval(), device
        self.digest, self.size = digest_of(self.network.state_dict().values()), preprocessing.image[1:]
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([self.network(self._resized(batch.to(self.device))).cpu() for batch in x.split(_BATCH)])

    def _resized(self, x: Tensor) -> Tensor:
        """Files arrive in their final size, and arrays in their own."""
        return x if x.shape[2:] == self.size else interpolate(x, self.size, mode="bilinear", antialias=True)


def write_features(dataset: Dataset, settings: Settings, output: Path, device: torch.device, workers: int) -> None:
    """Finished parts wait beside `output`, named by their content, so a rerun computes only what is missing."""
    weights = settings.backbone_weights and str(Path(settings.backbone_weights).expanduser().absolute())
    if len(dataset.input_shape) != 3:
        raise DaermError("A backbone takes images, and these inputs are vectors. Train on them as they are.")
    shape = (dataset.input_shape[0], *[settings.image_size] * 2) if settings.image_size else dataset.input_shape
    images = dataset.preprocessing or Preprocessing.of(shape, settings)
    preprocessing = replace(images, image=shape, backbone=settings.backbone, backbone_weights=weights)
    backbone = FrozenBackbone(preprocessing, device)
    folder = output.with_name(output.name + ".parts")
    parts = [
        domain.take(np.arange(start, min(start + _PART_ROWS, len(domain))))
        for domain in dataset.domains
        for start in range(0, len(domain), _PART_ROWS)
    ]
    features, resized = [], "" if shape == dataset.input_shape else shape
    with progress(None, "Features", total=sum(map(len, parts)), unit="image") as bar:
        for x in prefetch(_read_all, parts, workers):
            name = hashlib.sha256(f"{backbone.digest}{digest_of([x])}{resized}".encode()).hexdigest()[:32]
            features.append(_features_of(x, backbone, folder / f"{name}.safetensors"))
            bar.update(len(x))
    write_arrays(output, torch.cat(features).numpy(), dataset, preprocessing if dataset.preprocessing else None)
    shutil.rmtree(folder, ignore_errors=True)


def _read_all(part: Domain) -> Tensor:
    return part.inputs.read(np.arange(len(part)))


def _features_of(x: Tensor, backbone: FrozenBackbone, part: Path) -> Tensor:
    with suppress(DaermError):
        return read_tensors(part, "features")[0]["x"]
    features = backbone(x)
    write_tensors(part, "features", {"x": features}, {})
    return features
