"""The result of the first phase, and the cache through which the jobs of a sweep share it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..networks.fast.forward import uses_bf16
from ..settings.declared import Settings
from ..storage.cache import cached
from ..storage.tensors import prefixed, under
from .driver import Driver

# Raise this whenever the same data and settings would give another Φ, so that cached ones go unused.
_RECIPE_VERSION = 2
# The settings that have a say in Φ, or in the points that an entry holds, beside those that show in Φ's layers.
_SETTINGS_OF_PHASE_ONE = (
    "backbone",
    "backbone_config",
    "proto_source",
    "proto_blends",
    "proto_augmented",
    "proto_sketch",
    "fast",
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
    settings: Settings,
    driver: Driver,
    run: Callable[[Driver, int], PhaseOne],
) -> PhaseOne:
    """Give `embedding` its trained weights, by calling `run(driver, seed)` or from the cache.

    The seed comes from the training data alone. So all hyperparameter draws of a trial share one Φ, and two settings of
    the first phase start from the same weights and episodes. Each trial splits the data anew, and so has its own seed.

    Parameters
    ----------
    embedding : torch.nn.Sequential
        Φ, whose first part is its backbone.
    settings : Settings
    driver : Driver
    run : callable
        Trains `embedding` in place, and embeds the training domains.
    """
    digests = driver.inputs.digests()
    seed = int(hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:15], 16)

    def compute() -> dict[str, Tensor]:
        result = run(driver, seed)
        tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in result.logged.items()}
        for position, points in enumerate(result.points_by_domain):
            tensors[f"points.{position}"] = points
        return tensors | prefixed("embedding.", embedding.state_dict())

    if driver.cache_label is None:
        tensors = compute()
    else:
        key = _cache_key(digests, embedding, settings, driver.inputs.device)
        tensors = cached(key, driver.cache_label, compute)
    embedding.load_state_dict(under("embedding.", tensors))
    embedding.cpu()
    return PhaseOne(
        points_by_domain=[tensors[f"points.{position}"] for position in range(len(digests))],
        logged={name: value.item() for name, value in tensors.items() if name.startswith("proto_")},
        digests=digests,
    )


def _cache_key(digests: list[str], embedding: nn.Module, settings: Settings, device: torch.device) -> str:
    """A hash of all that could tell a cached Φ from the one that this job would compute, even by rounding."""
    # In training mode, a layer's flag shows whether it is a frozen batch norm.
    embedding.train()
    layers = [
        (name, type(layer).__name__, layer.extra_repr(), layer.training) for name, layer in embedding.named_modules()
    ]
    embedding.eval()
    are_trained = [parameter.requires_grad for parameter in embedding.parameters()]
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
    values = {name: getattr(settings, name) for name in _SETTINGS_OF_PHASE_ONE}
    if settings.fast:
        values["bf16"] = uses_bf16(settings.bf16, device)
    buffers = [name for name, _ in embedding.named_buffers()]

    parts = [_RECIPE_VERSION, digests, values, layers, buffers, are_trained, torch.__version__, hardware]
    key = hashlib.sha256(json.dumps(parts, sort_keys=True).encode())
    for tensor in embedding.state_dict().values():
        key.update(tensor.cpu().contiguous().numpy().tobytes())
    return key.hexdigest()
