"""Pretrained backbones from timm, by name or from a local weights file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..core.errors import DaermError
from ..core.unpickling import read_torch_file
from ..settings.declared import Settings

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_wants_weights = ContextVar("wants_weights", default=True)


@contextmanager
def without_weights() -> Iterator[None]:
    """Backbones that are built in this block download nothing, since a stored model is about to fill them."""
    token = _wants_weights.set(False)
    try:
        yield
    finally:
        _wants_weights.reset(token)


def per_channel(statistics: tuple[tuple[float, ...], ...], channels: int) -> Tensor:
    """The mean and deviation of each channel. Grey takes the colours' mean; further channels repeat the colours."""
    table = torch.tensor(statistics)
    table = table if channels >= 3 else table.mean(1, keepdim=True)
    return table.repeat(1, channels)[:, :channels, None, None]


class TimmBackbone(nn.Module):
    """A timm model without its classifier, followed by dropout."""

    def __init__(self, shape: tuple[int, ...], settings: Settings, normalised: bool) -> None:
        super().__init__()
        name = str(settings.backbone)
        if len(shape) != 3:
            raise DaermError(f"backbone={name!r} needs images, but the inputs have shape {shape}. Leave it unset.")
        self.network = _create(name, shape, settings.backbone_weights, _wants_weights.get())
        self.dropout, self.frozen_statistics = nn.Dropout(settings.resnet_dropout), settings.freeze_bn
        config: Any = self.network.pretrained_cfg
        expected = tuple(config.get("mean", IMAGENET[0])), tuple(config.get("std", IMAGENET[1]))
        if normalised and expected != IMAGENET:  # these weights were trained with other statistics than the inputs have
            (mean, std), (own_mean, own_std) = per_channel(IMAGENET, shape[0]), per_channel(expected, shape[0])
            self.network.register_buffer("input_scale", std / own_std, persistent=False)
            self.network.register_buffer("input_offset", (mean - own_mean) / own_std, persistent=False)
            self.network.register_forward_pre_hook(_renormalise)
        try:
            with torch.no_grad():
                self.n_outputs = self.network.eval()(torch.zeros(1, *shape)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise DaermError(f"backbone={name!r} cannot take inputs of shape {shape}: {error}") from error
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.network(x))

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        if self.frozen_statistics:
            freeze_statistics(self.network)
        return self


def freeze_statistics(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, _BatchNorm):
            layer.eval()


def _renormalise(network: Any, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] * network.input_scale + network.input_offset


def _create(name: str, shape: tuple[int, ...], weights: str | None, pretrained: bool) -> nn.Module:
    import timm  # takes a second, which small networks should not pay

    try:
        if not timm.is_model(name):
            raise RuntimeError("no such model")
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise DaermError(
            f"backbone={name!r} is not a timm model ({error}). Use a name from timm.list_pretrained(), "
            "such as 'resnet50.a1_in1k'."
        ) from error
    options: dict[str, Any] = {"num_classes": 0, "in_chans": shape[0]}
    if config is not None and config.fixed_input_size and tuple(config.input_size[1:]) != shape[1:]:
        options["img_size"] = shape[1:]
    state = _read_weights(Path(weights).expanduser()) if pretrained and weights else None
    if state is not None:
        options["pretrained_cfg_overlay"] = {"state_dict": dict(state), "custom_load": False}
    try:
        model = timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # timm passes on whatever its download or load raised
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        offline = "Without internet, download them elsewhere and set `backbone_weights` to the file."
        fix = f"Check that {weights} holds this model's weights." if weights else offline
        raise DaermError(f"Cannot load the weights of backbone={name!r} ({cause}). {fix}") from error
    if state is not None:
        _check_same_layers(model, state, f"{weights} does not hold the weights of {name}")
    return model


def _read_weights(path: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if not path.is_file():
        raise DaermError(f"backbone_weights: there is no file {path}. Give the path of a weights file.")
    try:
        state = load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
    except SafetensorError as error:
        raise DaermError(f"backbone_weights: {path} is damaged ({error}). Download it again.") from error
    if isinstance(state, dict):
        state = state.get("state_dict", state.get("model", state))
    if not isinstance(state, dict) or not state or not all(isinstance(v, Tensor) for v in state.values()):
        raise DaermError(f"backbone_weights: {path} holds no state dict. Save one with model.state_dict().")
    return {key.removeprefix("module.").removeprefix("_orig_mod."): value for key, value in state.items()}


def _check_same_layers(model: Any, state: dict[str, Tensor], problem: str) -> None:
    # timm may load leniently once the classifier is cut off, which would leave layers untrained in silence.
    # It also renames the layers of a model's first publisher, and drops those that only pretraining used.
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    state = convert(dict(state), model) if convert else state
    classifier = model.pretrained_cfg.get("classifier") or ()
    head = (classifier,) if isinstance(classifier, str) else tuple(classifier)
    missing = {key for key, _ in model.named_parameters()} - state.keys()
    extra = {key for key in state.keys() - model.state_dict().keys() if not key.startswith(head)}
    if missing or extra:
        raise DaermError(
            f"{problem}: {len(missing)} tensors are missing and {len(extra)} left over, such as "
            f"{min(missing | extra)!r}. Use that model's file, with timm's layer names."
        )
