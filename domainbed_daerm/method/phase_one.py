"""The result of the first phase, and the cache through which the jobs of a sweep share it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..settings.declared import Settings
from ..storage.cache import cached
from ..storage.tensors import prefixed, under
from ..storage.upgrades.settings import later_pretraining_settings
from .driver import Driver

# Raise this whenever the same data and settings would give another Φ, so that cached ones go unused.
_RECIPE_VERSION = 1
# One hash gives both the seed of Φ and its key in the cache. So `proto_points` changes the seed too, though it only
# says how many embedded points an entry holds.
_SEEDING_SETTINGS = (
    "proto_steps",
    "proto_domains",
    "proto_batch_size",
    "proto_support_frac",
    "proto_lr",
    "proto_weight_decay",
    "proto_points",
    "proto_mixup",
    "bf16",
    "torch_compile",
    "optimizer",
    "momentum",
    "lr_schedule",
    "warmup_frac",
)


@dataclass(frozen=True)
class PhaseOne:
    """What the first phase leaves, beside the weights of Φ."""

    points_by_domain: list[Tensor] = field(default_factory=list)  # Φ(x) for some inputs of each training domain
    logged: dict[str, float] = field(default_factory=dict)  # the final loss and accuracy, if Φ was trained
    digests: list[str] = field(default_factory=list)  # of each training domain's inputs


def cached_phase_one(
    embedding: nn.Sequential,
    size: int,
    settings: Settings,
    driver: Driver,
    run: Callable[[Driver, int], PhaseOne],
) -> PhaseOne:
    """Give `embedding` its trained weights, by calling `run(driver, seed)` or from the cache.

    The seed comes from the training data and from the settings of the first phase, and not from the job. So all
    hyperparameter draws of a trial share one Φ. Each trial splits the data anew, and so trains its own.

    Parameters
    ----------
    embedding : torch.nn.Sequential
        Φ, whose first part is its backbone.
    size : int
        The width of its output.
    settings : Settings
    driver : Driver
    run : callable
        Trains `embedding` in place, and embeds the training domains.
    """
    digests = driver.inputs.digests()
    recipe = _recipe(embedding[0], size, settings, digests)

    def compute() -> dict[str, Tensor]:
        result = run(driver, int(recipe[:15], 16))
        tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in result.logged.items()}
        for position, points in enumerate(result.points_by_domain):
            tensors[f"points.{position}"] = points
        return tensors | prefixed("embedding.", embedding.state_dict())

    if driver.cache_label is None:
        tensors = compute()
    else:
        key = _cache_key(recipe, embedding, settings, driver.inputs.device)
        tensors = cached(key, driver.cache_label, compute)
    embedding.load_state_dict(under("embedding.", tensors))
    embedding.cpu()
    return PhaseOne(
        points_by_domain=[tensors[f"points.{position}"] for position in range(len(digests))],
        logged={name: value.item() for name, value in tensors.items() if name.startswith("proto_")},
        digests=digests,
    )


def _recipe(backbone: nn.Module, size: int, settings: Settings, digests: list[str]) -> str:
    """A hash of the data, the settings and the backbone's first weights."""
    values = {name: getattr(settings, name) for name in _SEEDING_SETTINGS}
    values["bf16"] = bool(settings.bf16)
    recipe = hashlib.sha256(json.dumps([_RECIPE_VERSION, digests, list(values.values()), size]).encode())
    for tensor in backbone.state_dict().values():
        recipe.update(tensor.cpu().contiguous().numpy().tobytes())
    return recipe.hexdigest()


def _cache_key(recipe: str, embedding: nn.Module, settings: Settings, device: torch.device) -> str:
    """`recipe`, and all else that could tell a cached Φ from the one that this job would compute, even by rounding."""
    # In training mode, a layer's flag shows whether it is a frozen batch norm.
    embedding.train()
    layers = [(type(layer).__name__, layer.extra_repr(), layer.training) for layer in embedding.modules()]
    embedding.eval()
    are_trained = [parameter.requires_grad for parameter in embedding.parameters()]
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()

    parts: list[object] = [recipe, settings.backbone, layers, are_trained, torch.__version__, hardware]
    parts += [name for name, _ in embedding.named_buffers() if name.endswith("input_scale")]
    parts += later_pretraining_settings(settings).items()
    if settings.fast:
        parts.append(("fast", [settings.bf16]))
    if settings.backbone_config:
        parts.append(("backbone_config", json.dumps(settings.backbone_config, sort_keys=True)))
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
