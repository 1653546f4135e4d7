"""Image models of the transformers library, named as `transformers:NAME`, `transformers:NAME@REVISION` or by a folder.

Only classes that the library itself contains are built, so no code from a repository is run.
"""

import inspect
import json
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..core.errors import DaermError
from ..core.seeding import seeded
from .published import Published, Statistics, cause_of, downloaded

PREFIX = "transformers:"
# The first two list a classifier's labels, which are many. The others could name code to download.
_LEFT_OUT = ("id2label", "label2id", "auto_map", "attn_implementation", "experts_implementation", "quantization_config")
_WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def look_up(name: str) -> Published:
    """The model's class and config, and the statistics with which its image processor normalises."""
    transformers = _library()
    try:
        config = transformers.AutoConfig.from_pretrained(**_source(name), trust_remote_code=False)
        processor = transformers.AutoImageProcessor.from_pretrained(**_source(name), trust_remote_code=False)
    except Exception as error:  # the library and the hub's client each have many of their own
        raise DaermError(
            f"Cannot read the config.json and preprocessor_config.json of backbone={name!r} ({cause_of(error)}). "
            "Give the name of an image model, or a folder with both the model and its image processor."
        ) from error
    arguments = _cleaned(json.loads(config.to_json_string(use_diff=False)))
    arguments["num_labels"] = config.num_labels
    mean, std = _statistics_of(processor, name)

    model_class = _class_for(config, name)
    lacks_pooler = False
    if "add_pooling_layer" in inspect.signature(model_class.__init__).parameters:
        _, missing = _loaded(model_class, config, name)
        lacks_pooler = any(key.startswith("pooler.") for key in missing)
    return Published(mean, std, model_class.__name__, arguments, lacks_pooler=lacks_pooler)


def weights_files(name: str) -> list[Path]:
    """The files that hold the model's tensors. A repository's are downloaded."""
    folder = Path(name.removeprefix(PREFIX)).expanduser()
    if folder.is_dir():
        return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    repository = name.removeprefix(PREFIX)
    file = downloaded(repository, *_WEIGHTS_FILES)
    if file.suffix != ".json":
        return [file]
    shards = set(json.loads(file.read_bytes())["weight_map"].values())
    return [downloaded(repository, shard) for shard in sorted(shards)]


def create(name: str, shape: tuple[int, ...], published: Published, with_weights: bool) -> nn.Module:
    """A module from images of `shape` to the model's pooled output. Without weights, no file is read."""
    model_class = _class_named(str(published.architecture), name)
    config = _library().AutoConfig.for_model(**_cleaned(published.arguments))
    options = {"add_pooling_layer": False} if published.lacks_pooler else {}
    if with_weights:
        model, missing = _loaded(model_class, config, name, **options)
        if missing:
            raise DaermError(
                f"The weights of backbone={name!r} lack {len(missing)} tensors, such as {min(missing)!r}, which would "
                "stay random. Use a complete copy of the model."
            )
    else:
        model = model_class(config, **options)

    encoder = _encoder_in(model)
    for parameter_name, parameter in encoder.named_parameters():
        if parameter_name.endswith("mask_token"):  # only pretraining used it, and torchrun would wait for its gradient
            parameter.requires_grad_(False)
    network = PooledOutput(encoder.float(), shape)
    _check_is_deterministic(network, shape, name)
    return network


class PooledOutput(nn.Module):
    """The encoder's own pooled output, or else its class token, which is what a classifier of it reads."""

    def __init__(self, encoder: Any, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.encoder = encoder
        self.has_class_token = any(name.endswith("cls_token") for name, _ in encoder.named_parameters())
        self.options: dict[str, bool] = {}
        trained_side = getattr(encoder.config, "image_size", None)
        if _takes(encoder, "interpolate_pos_encoding") and shape[1:] != (trained_side, trained_side):
            self.options["interpolate_pos_encoding"] = True

    def forward(self, x: Tensor) -> Tensor:
        """From (rows, channels, height, width) to (rows, features)."""
        outputs = self.encoder(pixel_values=x, **self.options)
        for field in ("pooler_output", "cls_token_value"):
            if outputs.get(field) is not None:
                return outputs[field].flatten(1)
        if self.has_class_token:
            return outputs.last_hidden_state[:, 0]
        raise DaermError(f"{type(self.encoder).__name__} has no pooled output and no class token. Use timm's version.")


def _class_for(config: Any, name: str) -> Any:
    """The publisher's own class, whose weights these are. If no encoder can be taken out of that, the bare model's."""
    bare_class = _library().MODEL_MAPPING.get(type(config), None)
    if not config.architectures and bare_class is None:
        raise DaermError(f"The config.json of backbone={name!r} lacks `architectures`. Save it with save_pretrained().")
    if not config.architectures:
        return bare_class
    own_class = _class_named(config.architectures[0], name)
    with seeded(0), torch.device("meta"):
        model = own_class(config)
    return (bare_class or own_class) if _encoder_in(model) is model else own_class


def _class_named(architecture: str, name: str) -> Any:
    transformers = _library()
    model_class = getattr(transformers, architecture, None)
    if not isinstance(model_class, type) or not issubclass(model_class, transformers.PreTrainedModel):
        raise DaermError(
            f"backbone={name!r} is a {architecture}, which transformers {transformers.__version__} does not "
            "contain, and code from a repository is never run. Upgrade transformers, or choose another backbone."
        )
    return model_class


def _encoder_in(model: Any) -> Any:
    """The innermost model that takes pictures. So it has no classifier, and no text tower as CLIP's."""
    base = model.base_model
    for part in (getattr(base, "vision_model", base), base):
        if _takes(part, "pixel_values"):
            return part
    return model


def _takes(module: nn.Module, parameter: str) -> bool:
    return parameter in inspect.signature(module.forward).parameters


def _library() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise DaermError(
            'This backbone needs the transformers library. Run `pip install "domainbed-daerm[transformers]"`.'
        ) from error
    return transformers


def _source(name: str) -> dict[str, str]:
    """The arguments with which `from_pretrained` finds the model."""
    folder = Path(name.removeprefix(PREFIX)).expanduser()
    if folder.is_dir():
        return {"pretrained_model_name_or_path": str(folder)}
    repository, _, revision = name.removeprefix(PREFIX).partition("@")
    return {"pretrained_model_name_or_path": repository, "revision": revision or "main"}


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
    elif hasattr(processor, "data_config"):  # that of a timm model
        mean += processor.data_config["mean"]
        std *= processor.data_config["std"]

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


def _loaded(model_class: Any, config: Any, name: str, **options: bool) -> tuple[Any, Collection[str]]:
    """The model with its published weights, and the names of the tensors that those lack."""
    from transformers import logging

    # transformers would advise training the tensors that are missing. The caller leaves those out, or stops.
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        model, loading = model_class.from_pretrained(
            **_source(name), config=config, output_loading_info=True, **options
        )
    except Exception as error:
        raise DaermError(
            f"Cannot load the weights of backbone={name!r} ({cause_of(error)}). "
            f"Without internet, download the repository elsewhere and use {PREFIX}FOLDER."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
    return model, loading["missing_keys"]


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
