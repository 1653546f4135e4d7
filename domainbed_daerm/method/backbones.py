"""Pretrained backbones from timm, by name or from a local weights file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .errors import DaermError
from .settings import Settings, is_small
from .unpickling import read_torch_file

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class TimmBackbone(nn.Module):
    """A timm model without its classifier, followed by dropout."""

    def __init__(self, shape: tuple[int, ...], settings: Settings, pretrained: bool = True) -> None:
        super().__init__()
        name = str(settings.backbone)
        if len(shape) != 3:
            raise DaermError(f"backbone={name!r} needs images, but the inputs have shape {shape}. Leave it unset.")
        self.network = _create(name, shape, settings.backbone_weights, pretrained)
        self.dropout = nn.Dropout(settings.resnet_dropout)
        self.frozen_statistics = settings.freeze_bn
        config: Any = self.network.pretrained_cfg
        expected = tuple(config.get("mean", IMAGENET_MEAN)), tuple(config.get("std", IMAGENET_STD))
        if shape[0] == 3 and not is_small(shape) and expected != (IMAGENET_MEAN, IMAGENET_STD):
            self.network.register_forward_pre_hook(_Renormalise(*expected))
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
        for layer in self.modules():
            if self.frozen_statistics and isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        return self


class _Renormalise:
    """Large images arrive normalised by ImageNet's statistics; some weights were trained with others."""

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        own_mean, own_std = torch.tensor(mean), torch.tensor(std)
        self.scale = (torch.tensor(IMAGENET_STD) / own_std).view(3, 1, 1)
        self.offset = ((torch.tensor(IMAGENET_MEAN) - own_mean) / own_std).view(3, 1, 1)

    def __call__(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0] * self.scale.to(inputs[0]) + self.offset.to(inputs[0])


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
        fix = (
            f"Check that {weights} holds this model's weights."
            if weights
            else "Without internet, download them elsewhere and set `backbone_weights` to the file."
        )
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
    return {key.removeprefix("module."): value for key, value in state.items()}


def _check_same_layers(model: Any, state: dict[str, Tensor], problem: str) -> None:
    # timm may load leniently once the classifier is cut off, which would leave layers untrained in silence.
    classifier = model.pretrained_cfg.get("classifier") or ()
    head = (classifier,) if isinstance(classifier, str) else tuple(classifier)
    missing = {key for key, _ in model.named_parameters()} - state.keys()
    extra = {key for key in state.keys() - model.state_dict().keys() if not key.startswith(head)}
    if missing or extra:
        raise DaermError(
            f"{problem}: {len(missing)} tensors are missing and {len(extra)} left over, such as "
            f"{min(missing | extra)!r}. Use that model's file, with timm's layer names."
        )
