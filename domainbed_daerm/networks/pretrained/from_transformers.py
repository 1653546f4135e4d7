"""Image models of the transformers library, named as `transformers:NAME_OR_FOLDER`.

Only classes that the library itself contains are built, so no code from a repository is run.
"""

import inspect
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ...core.errors import DaermError
from ...core.seeding import seeded
from .published import Published, Statistics

PREFIX = "transformers:"
# The first two list a classifier's labels, which are many. The others could name code to download.
_LEFT_OUT = ("id2label", "label2id", "auto_map", "attn_implementation", "experts_implementation", "quantization_config")


def look_up(name: str) -> Published:
    """The model's class and config, and the statistics with which its image processor normalises."""
    transformers = _library()
    try:
        config = transformers.AutoConfig.from_pretrained(_source(name), trust_remote_code=False)
        processor = transformers.AutoImageProcessor.from_pretrained(_source(name), trust_remote_code=False)
    except Exception as error:  # the library and the hub's client each have many of their own
        raise DaermError(
            f"Cannot read the config.json and preprocessor_config.json of backbone={name!r} ({str(error)[:300]}). "
            "Give the name of an image model, or a folder with both the model and its image processor."
        ) from error
    if not config.architectures:
        raise DaermError(f"The config.json of backbone={name!r} lacks `architectures`. Save it with save_pretrained().")

    arguments = _cleaned(json.loads(config.to_json_string(use_diff=False)))
    arguments["num_labels"] = config.num_labels
    mean, std = _statistics_of(processor, name)
    return Published(mean, std, config.architectures[0], arguments)


def create(name: str, shape: tuple[int, ...], published: Published, with_weights: bool) -> nn.Module:
    """A module from images of `shape` to the model's pooled output. Without weights, no file is read."""
    transformers = _library()
    model_class: Any = getattr(transformers, str(published.architecture), None)
    if not isinstance(model_class, type) or not issubclass(model_class, transformers.PreTrainedModel):
        raise DaermError(
            f"backbone={name!r} is a {published.architecture}, which transformers {transformers.__version__} does not "
            "contain, and code from a repository is never run. Upgrade transformers, or choose another backbone."
        )
    config = transformers.AutoConfig.for_model(**_cleaned(published.arguments))
    # The publisher's own class is built, since AutoModel would give a classifier's encoder an untrained pooler.
    model = _pretrained(model_class, config, name) if with_weights else model_class(config)

    encoder = model.base_model  # without any classifier
    encoder = getattr(encoder, "vision_model", encoder)  # without the text tower of CLIP and its kin
    for parameter_name, parameter in encoder.named_parameters():
        if parameter_name.endswith("mask_token"):  # only pretraining used it, and torchrun would wait for its gradient
            parameter.requires_grad_(False)
    network = PooledOutput(encoder.float(), shape)
    _check_is_deterministic(network, shape, name)
    return network


class PooledOutput(nn.Module):
    """The encoder's `pooler_output`. Without a pooler, the class token, which its classifier reads."""

    def __init__(self, encoder: Any, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.encoder = encoder
        self.has_class_token = any(name.endswith("cls_token") for name, _ in encoder.named_parameters())
        self.options: dict[str, bool] = {}
        can_interpolate = "interpolate_pos_encoding" in inspect.signature(encoder.forward).parameters
        trained_side = getattr(encoder.config, "image_size", None)
        if can_interpolate and shape[1:] != (trained_side, trained_side):
            self.options["interpolate_pos_encoding"] = True

    def forward(self, x: Tensor) -> Tensor:
        """From (rows, channels, height, width) to (rows, features)."""
        outputs = self.encoder(pixel_values=x, **self.options)
        if getattr(outputs, "pooler_output", None) is not None:
            return outputs.pooler_output.flatten(1)
        if self.has_class_token:
            return outputs.last_hidden_state[:, 0]
        raise DaermError(f"{type(self.encoder).__name__} has no pooled output and no class token.")


def _library() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise DaermError(
            'This backbone needs the transformers library. Run `pip install "domainbed-daerm[transformers]"`.'
        ) from error
    return transformers


def _source(name: str) -> str:
    return str(Path(name.removeprefix(PREFIX)).expanduser())


def _cleaned(config: dict[str, Any]) -> dict[str, Any]:
    """A config with only what describes the layers. Private entries hold such things as the path it was read from."""
    return {
        key: _cleaned(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _LEFT_OUT and not key.startswith("_")
    }


def _statistics_of(processor: Any, name: str) -> Statistics:
    mean = np.zeros(3)
    std = np.ones(3)
    if getattr(processor, "do_normalize", False):
        mean += processor.image_mean
        std *= processor.image_std

    # A few processors do more, such as swap the channels. One colour shows whether this is one of them.
    colour = (200, 120, 40)
    pixels = processor(Image.new("RGB", (256, 256), colour), return_tensors="pt")["pixel_values"]
    centre = pixels[0, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
    if not np.allclose(centre, (np.array(colour) / 255 - mean) / std, atol=1e-3):
        raise DaermError(
            f"The image processor of backbone={name!r} does more to a colour than subtract a mean and divide by a "
            "deviation, so its features would be wrong here. Use timm's version of the model."
        )
    return tuple(mean.tolist()), tuple(std.tolist())


def _pretrained(model_class: Any, config: Any, name: str) -> Any:
    try:
        model, loading = model_class.from_pretrained(_source(name), config=config, output_loading_info=True)
    except Exception as error:
        raise DaermError(
            f"Cannot load the weights of backbone={name!r} ({str(error)[:300]}). "
            f"Without internet, download the repository elsewhere and use {PREFIX}FOLDER."
        ) from error
    missing = loading["missing_keys"]
    if missing:
        raise DaermError(
            f"The weights of backbone={name!r} lack {len(missing)} tensors, such as {min(missing)!r}, which would stay "
            "random. Use a complete copy of the model."
        )
    return model


def _check_is_deterministic(network: nn.Module, shape: tuple[int, ...], name: str) -> None:
    """A masked autoencoder drops random patches even in evaluation, which would make its features noise."""
    with seeded(0), torch.no_grad():
        x = torch.rand(1, 3, *shape[1:])
        try:
            is_deterministic = torch.allclose(network.eval()(x), network(x), atol=1e-4)
        except (RuntimeError, ValueError, TypeError) as error:
            raise DaermError(f"backbone={name!r} cannot take inputs of shape {shape}: {error}") from error
    if not is_deterministic:
        raise DaermError(
            f"backbone={name!r} gives random features, as when it masks patches. Use timm's version of it."
        )
