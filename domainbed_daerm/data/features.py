"""Runs a frozen backbone over a dataset once, so that a whole sweep can train on its features."""

import hashlib
import shutil
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..core.errors import DaermError, option, warn
from ..core.progress import progress, say
from ..networks.backbones import with_absolute_folder, with_backbone_config
from ..networks.choice import described_network, make_backbone
from ..networks.fast import uses_bf16
from ..settings.declared import Settings
from ..storage.tensors import read_tensors, write_tensors
from .dataset import Dataset, Domain
from .identity import weights_digest
from .inputs import digest_of, in_batches, prefetch
from .preprocessing import Preprocessing
from .readers.arrays import write_arrays

_PART_ROWS = 128  # An interruption loses the work of at most this many images.
_BATCH = 32


class FrozenBackbone:
    """The backbone that `preprocessing` names, as a function from a batch of images to their features on the CPU."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        settings = Settings.read(
            {
                "backbone": preprocessing.backbone,
                "backbone_weights": preprocessing.backbone_weights,
                # Never looked up again: a config.json that has appeared since did not make these features.
                "backbone_config": preprocessing.backbone_config or {},
                "normalise_all": preprocessing.normalised,
            }
        )
        if preprocessing.weights_digest is not None and weights_digest(settings) != preprocessing.weights_digest:
            raise DaermError(
                f"{settings.backbone_weights or settings.backbone} no longer holds the weights that the model's "
                "features were made with. Restore them, or run `daerm features` and train again. A name on the hub "
                "keeps its weights if it ends in @REVISION."
            )
        if preprocessing.weights_digest is None and preprocessing.backbone_weights:
            warn(
                f"The release that made the model's features took no digest of {preprocessing.backbone_weights}. "
                "If that file has been overwritten since, the predictions are wrong."
            )
        self.network = make_backbone(preprocessing.image, settings).eval()
        self.digest = digest_of(self.network.state_dict().values())
        self.size = preprocessing.image[1:]
        self.device = device
        self.bf16 = preprocessing.bf16
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        features = []
        for batch in x.split(_BATCH):
            images = self._resized(batch.to(self.device))
            with torch.autocast(self.device.type, torch.bfloat16) if self.bf16 else nullcontext():
                features.append(self.network(images).float().cpu())
        return torch.cat(features)

    def _resized(self, x: Tensor) -> Tensor:
        """Files arrive in their final size, and arrays in their own."""
        if x.shape[2:] == self.size:
            return x
        return interpolate(x, self.size, mode="bilinear", antialias=True)


def write_features(dataset: Dataset, settings: Settings, output: Path, device: torch.device, workers: int) -> None:
    """Save the features that `settings.backbone` gives for `dataset`, as an .npz that is itself a dataset.

    Finished parts wait in a folder beside `output`, named by their content, so a rerun computes only what is missing.
    `workers` processes decode the images ahead. With `settings.fast`, a device that has bfloat16 computes in that.
    """
    preprocessing = replace(_preprocessing_for(dataset, settings), bf16=settings.fast and uses_bf16(None, device))
    if settings.fast:
        say(
            "Computing in bfloat16."
            if preprocessing.bf16
            else f"This device has no bfloat16, so {option('fast', True)} gains nothing."
        )
    backbone = FrozenBackbone(preprocessing, device)
    parts_folder = output.with_name(output.name + ".parts")
    resized_to = "" if preprocessing.image == dataset.input_shape else str(preprocessing.image)
    published = str(preprocessing.backbone_config or "")

    features = []
    with progress(None, "Features", total=dataset.size, unit="image") as bar:
        for x in prefetch(_read_all, _parts_of(dataset), workers):
            content = f"{backbone.digest}{digest_of([x])}{resized_to}{published}{preprocessing.bf16 or ''}"
            name = hashlib.sha256(content.encode()).hexdigest()[:32]
            features.append(_features_of(x, backbone, parts_folder / f"{name}.safetensors"))
            bar.update(len(x))

    write_arrays(output, torch.cat(features).numpy(), dataset, preprocessing)
    shutil.rmtree(parts_folder, ignore_errors=True)


def _preprocessing_for(dataset: Dataset, settings: Settings) -> Preprocessing:
    if len(dataset.input_shape) != 3:
        raise DaermError("A backbone takes images, and these inputs are vectors. Train on them as they are.")
    shape = dataset.input_shape
    if settings.image_size:
        shape = (shape[0], settings.image_size, settings.image_size)
    weights = settings.backbone_weights
    if weights:
        weights = str(Path(weights).expanduser().absolute())
    of_images = dataset.preprocessing or Preprocessing.of(shape, settings)
    settings = with_backbone_config(settings)
    say(described_network(shape, settings))
    return replace(
        of_images,
        image=shape,
        backbone=with_absolute_folder(str(settings.backbone)),
        backbone_weights=weights,
        backbone_config=settings.backbone_config,
        weights_digest=weights_digest(settings),
        is_for_images=dataset.preprocessing is not None,
    )


def _parts_of(dataset: Dataset) -> list[Domain]:
    parts = []
    for domain in dataset.domains:
        for rows in in_batches(np.arange(len(domain)), _PART_ROWS):
            parts.append(domain.take(rows))
    return parts


def _read_all(part: Domain) -> Tensor:
    return part.inputs.read(np.arange(len(part)))


def _features_of(x: Tensor, backbone: FrozenBackbone, part_file: Path) -> Tensor:
    with suppress(DaermError):  # A part that is missing or damaged is computed again.
        tensors, _ = read_tensors(part_file, "features")
        return tensors["x"]
    features = backbone(x)
    write_tensors(part_file, "features", {"x": features}, {})
    return features
