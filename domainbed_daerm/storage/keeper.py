"""What is kept of phase 1: its result in the cache and, by a subclass, its progress in a checkpoint."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..settings.declared import Settings
from .cache import cached
from .tensors import prefixed, under

Result = tuple[list[Tensor], dict[str, float]]  # each training domain's embedded points, and the values to log
# Raise this whenever the same data and settings would give another Φ, so that cached ones go unused.
_RECIPE = 1
_PHASE_ONE_SETTINGS = (
    *("proto_steps", "proto_domains", "proto_batch_size", "proto_support_frac", "proto_lr", "proto_weight_decay"),
    *("proto_points", "proto_mixup", "bf16", "torch_compile", "optimizer", "momentum", "lr_schedule", "warmup_frac"),
)


class Keeper:
    """`label` says in `daerm cache list` what an entry is for. Without one, the cache is not used."""

    def __init__(self, label: str | None = None) -> None:
        self.label = label

    def before_pretraining(self, pretraining: Any) -> None: ...

    def after_pretraining_step(self, pretraining: Any) -> None: ...

    def phase_one(self, encoder: Any, digests: list[str], run: Callable[[int], Result]) -> Result:
        """`run(seed)`, or its cached result and Φ. The seed comes from the data, so a sweep's draws share one Φ."""
        embedding = encoder.embedding
        recipe = _recipe(embedding[0], encoder.size, encoder.settings, digests)

        def compute() -> dict[str, Tensor]:
            points, logged = run(int(recipe[:15], 16))
            tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in logged.items()}
            tensors |= {f"points.{position}": part for position, part in enumerate(points)}
            return tensors | prefixed("embedding.", embedding.state_dict())

        # The baseline's backbone depends on the labels and on the draw, so no other job could use it.
        label = None if encoder.settings.proto_source == "mean" else self.label
        tensors = compute() if label is None else cached(_cache_key(recipe, encoder), label, compute)
        embedding.load_state_dict(under("embedding.", tensors))
        embedding.cpu()
        logged = {name: value.item() for name, value in tensors.items() if name.startswith("proto_")}
        return [tensors[f"points.{position}"] for position in range(len(digests))], logged


def _recipe(backbone: nn.Module, size: int, settings: Settings, digests: list[str]) -> str:
    values = [bool(settings.bf16) if name == "bf16" else getattr(settings, name) for name in _PHASE_ONE_SETTINGS]
    recipe = hashlib.sha256(json.dumps([_RECIPE, digests, values, size]).encode())
    for tensor in backbone.state_dict().values():
        recipe.update(tensor.cpu().contiguous().numpy().tobytes())
    return recipe.hexdigest()


def _cache_key(recipe: str, encoder: Any) -> str:
    """`recipe`, and all else that could tell a cached Φ from the one that this job would compute, even by rounding."""
    with encoder.learning() as embedding:  # shows which batch norms are frozen
        layers = [(type(layer).__name__, layer.extra_repr(), layer.training) for layer in embedding.modules()]
    trained = [parameter.requires_grad for parameter in embedding.parameters()]
    unit = torch.cuda.get_device_name(encoder.centre.device) if encoder.centre.is_cuda else torch.get_num_threads()
    renormalised = [name for name, _ in embedding.named_buffers() if name.endswith("input_scale")]
    # These leave the seed alone, and at their first release's values the key too.
    later = {"proto_blends": 0.5, "proto_augmented": True, "proto_source": "prototype", "proto_sketch": 0}
    values = {name: getattr(encoder.settings, name) for name in later}
    values["proto_source"] = values["proto_source"].replace("random", "prototype")  # which trains alike
    changed = {name: value for name, value in values.items() if value != later[name]}
    changed |= {"fast": [encoder.settings.bf16]} if encoder.settings.fast else {}
    if encoder.settings.backbone_config:
        changed["backbone_config"] = json.dumps(encoder.settings.backbone_config, sort_keys=True)
    parts = [recipe, encoder.settings.backbone, layers, trained, torch.__version__, unit]
    parts += [*renormalised, *changed.items()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
