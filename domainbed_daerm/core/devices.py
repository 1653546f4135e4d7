"""Choosing a device, and the two ways across: `upload` and `read_back`."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .errors import DaermError


def choose_device(name: str | None) -> torch.device:
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    number = int(os.environ.get("LOCAL_RANK", 0))
    if number >= (count := torch.cuda.device_count()):
        raise DaermError(f"There is no GPU {number}, of {count} that torch sees. Use fewer processes, or --device cpu.")
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def upload(arrays: Mapping[str, Any], device: torch.device) -> dict[str, Tensor]:
    """All `arrays` in one copy. It is from pinned memory, so the host does not wait for a GPU."""
    parts = {name: torch.as_tensor(array) for name, array in arrays.items()}
    lengths = [64 * (part.numel() * part.element_size() // 64 + 1) for part in parts.values()]  # keeps each aligned

    def views(packed: Tensor) -> dict[str, Tensor]:
        pieces = zip(parts.items(), packed.split(lengths))
        return {name: piece.view(part.dtype)[: part.numel()].view(part.shape) for (name, part), piece in pieces}

    packed = torch.empty(sum(lengths), dtype=torch.uint8, pin_memory=device.type == "cuda")
    for name, view in views(packed).items():
        view.copy_(parts[name])
    return views(packed.to(device, non_blocking=True))


def read_back(steps: Sequence[Mapping[str, Tensor]], first_step: int, lr_name: str) -> list[dict[str, float]]:
    """The logged values of consecutive steps, for one wait. Training stops at one that is not finite."""
    flat = [value.detach().double().reshape(()) for values in steps for value in values.values()]
    numbers = iter(torch.stack(flat).tolist() if flat else [])
    logged = [dict(zip(values, numbers)) for values in steps]
    for step, values in enumerate(logged, first_step):
        if bad := [value for value in values.values() if not math.isfinite(value)]:
            raise DaermError(
                f"The loss is {bad[0]} at step {step}, so training stops. "
                f"Check the inputs for NaN or infinity, or lower `{lr_name}`."
            )
    return logged
