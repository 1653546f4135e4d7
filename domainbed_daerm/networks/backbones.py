"""The pretrained network that the setting `backbone` names, with the input statistics that it expects."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..core.errors import DaermError
from ..settings.declared import Settings
from . import from_timm, from_transformers
from .published import IMAGENET, Published, Statistics

_wants_weights = ContextVar("wants_weights", default=True)


@contextmanager
def without_weights() -> Iterator[None]:
    """Backbones that are built in this block read and download nothing, since a stored model is about to fill them."""
    token = _wants_weights.set(False)
    try:
        yield
    finally:
        _wants_weights.reset(token)


def with_backbone_config(settings: Settings) -> Settings:
    """`settings`, with what the backbone's publisher says in `backbone_config`.

    Whoever stores settings stores these, so that the backbone can be built again without the publisher's files.
    A `backbone_config` that is set stays as it is; an empty one means that timm's name for the model says it all.
    """
    if settings.backbone is None or settings.backbone_config is not None or not _wants_weights.get():
        return settings
    if settings.backbone.startswith(from_transformers.PREFIX):
        published: Published | None = from_transformers.look_up(settings.backbone)
    else:
        published = from_timm.look_up(settings.backbone, settings.backbone_weights)
    if published is None:
        return settings
    return dataclasses.replace(settings, backbone_config=published.as_table())


def with_absolute_folder(backbone: str) -> str:
    """The backbone's name, spelt so that any folder in it is found from elsewhere too."""
    for prefix in (from_timm.FOLDER, from_transformers.PREFIX):
        folder = Path(backbone.removeprefix(prefix)).expanduser()
        if backbone.startswith(prefix) and folder.is_dir():
            return f"{prefix}{folder.absolute()}"
    return backbone


def weights_sources(settings: Settings) -> list[str]:
    """The files that the backbone is loaded from, each spelt as `backbone_weights` is. A name of timm's has none."""
    if settings.backbone is None:
        return []
    if not settings.backbone.startswith(from_transformers.PREFIX):
        file = from_timm.weights_file(settings.backbone, settings.backbone_weights)
        return [] if file is None else [file]
    return [str(file) for file in from_transformers.weights_files(settings.backbone)]


def expected_statistics(settings: Settings) -> Statistics:
    """The mean and standard deviation with which the backbone's inputs were normalised in pretraining."""
    published = _published(settings)
    if published is not None:
        return published.statistics
    return from_timm.statistics_of(str(settings.backbone))


def _published(settings: Settings) -> Published | None:
    table = with_backbone_config(settings).backbone_config
    return Published.from_table(table) if table else None


def per_channel(statistics: tuple[tuple[float, ...], ...], channels: int) -> Tensor:
    """`statistics` for inputs with this many channels, as a tensor of shape (2, channels, 1, 1).

    Grey takes the mean over the colours, and channels past the third repeat the colours.
    """
    table = torch.tensor(statistics)
    if channels < 3:
        table = table.mean(1, keepdim=True)
    return table.repeat(1, channels)[:, :channels, None, None]


def freeze_statistics(network: nn.Module) -> None:
    """Put the network's batch norms in eval mode, so that they keep their pretrained statistics."""
    for layer in network.modules():
        if isinstance(layer, _BatchNorm):
            layer.eval()


def pretrained_backbone(shape: tuple[int, ...], settings: Settings, normalised: bool) -> nn.Module:
    """The network that `settings.backbone` names.

    Parameters
    ----------
    shape
        That of one input: (channels, height, width).
    settings
        The job's.
    normalised
        Whether inputs arrive normalised by ImageNet's statistics. If so, they are converted to the backbone's own.
    """
    name = str(settings.backbone)
    if len(shape) != 3:
        raise DaermError(f"backbone={name!r} needs images, but the inputs have shape {shape}. Leave it unset.")
    kind = TransformersBackbone if name.startswith(from_transformers.PREFIX) else TimmBackbone
    return kind(shape, with_backbone_config(settings), normalised)


class PretrainedBackbone(nn.Module):
    """A pretrained `network` without its classifier, followed by dropout."""

    def __init__(self, network: nn.Module, shape: tuple[int, ...], settings: Settings) -> None:
        super().__init__()
        self.network = network
        self.dropout = nn.Dropout(settings.resnet_dropout)
        self.frozen_statistics = settings.freeze_bn
        try:
            with torch.no_grad():
                features = network.eval()(torch.zeros(1, *shape))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise DaermError(f"backbone={settings.backbone!r} cannot take inputs of shape {shape}: {error}") from error
        self.n_outputs = features.shape[1]
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        """From a batch of images to (rows, n_outputs)."""
        return self.dropout(self.network(x))

    def train(self, mode: bool = True) -> "PretrainedBackbone":
        """As torch's, but with `freeze_bn` the batch norms stay in eval mode."""
        super().train(mode)
        if self.frozen_statistics:
            freeze_statistics(self.network)
        return self


class TimmBackbone(PretrainedBackbone):
    """One of timm's models. timm fits its first layer to the inputs' channels."""

    def __init__(self, shape: tuple[int, ...], settings: Settings, normalised: bool) -> None:
        name = str(settings.backbone)
        network = from_timm.create(name, shape, _published(settings), settings.backbone_weights, _wants_weights.get())
        expected = expected_statistics(settings)
        if normalised and expected != IMAGENET:
            _convert_inputs(network, per_channel(IMAGENET, shape[0]), per_channel(expected, shape[0]))
        super().__init__(network, shape, settings)


class TransformersBackbone(PretrainedBackbone):
    """A model of the transformers library. It takes three channels, so a grey image is given to each."""

    def __init__(self, shape: tuple[int, ...], settings: Settings, normalised: bool) -> None:
        name = str(settings.backbone)
        published = _published(settings)
        if settings.backbone_weights is not None:
            raise DaermError(f"backbone={name!r} takes no backbone_weights. Name their folder, as transformers:FOLDER.")
        if published is None:
            raise DaermError(f"backbone={name!r} cannot be built from an empty backbone_config. Leave that unset.")
        if shape[0] not in (1, 3):
            raise DaermError(f"backbone={name!r} takes 1 or 3 channels, not {shape[0]}. Use timm's version of it.")
        network = from_transformers.create(name, shape, published, _wants_weights.get())
        if normalised:
            _convert_inputs(network, per_channel(IMAGENET, shape[0]), per_channel(published.statistics, 3))
        super().__init__(network, shape, settings)


def _convert_inputs(network: nn.Module, given: Tensor, expected: Tensor) -> None:
    """Make `network` take inputs that were normalised by the `given` statistics, though it expects others.

    From x = (pixel - mean) / std follows
    (pixel - own_mean) / own_std = x * std / own_std + (mean - own_mean) / own_std.
    """
    mean, std = given
    own_mean, own_std = expected
    network.register_buffer("input_scale", std / own_std, persistent=False)
    network.register_buffer("input_offset", (mean - own_mean) / own_std, persistent=False)
    network.register_forward_pre_hook(_renormalise)


def _renormalise(network: Any, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] * network.input_scale + network.input_offset
