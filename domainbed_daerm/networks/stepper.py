"""One gradient step, the same in both phases and under both drivers."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..core.devices import device_of
from ..core.errors import DaermError
from ..core.ranks import Ranks
from ..settings.declared import Settings


class Stepper:
    """A module with its optimiser, which also trains `others`. Build it once the module is on its device."""

    def __init__(
        self, module: nn.Module, settings: Settings, lr: float, decay: float, ranks: Ranks, others: Iterable[Any] = ()
    ):
        self.module, self.settings, self.lr, self.device = module, settings, lr, device_of(module)
        # Convolutions run faster channels-last, and their outputs follow their weights' layout.
        module.to(memory_format=torch.channels_last)
        self.parameters = [p for p in (*module.parameters(), *others) if p.requires_grad]
        self.optimizer = _optimizer(self.parameters, settings, lr, decay, self.device)
        self._run: Callable[..., Any] = ranks.synchronised(module)
        if settings.torch_compile:
            if not hasattr(torch, "compile"):
                raise DaermError("torch_compile needs torch 2.0 or later. Upgrade torch, or turn the setting off.")
            self._run = torch.compile(self._run)

    def forward(self, *inputs: Any) -> Any:
        with precision(self.settings, self.device):
            return self._run(*inputs)

    def backward(self, loss: Tensor) -> None:
        self.optimizer.zero_grad(set_to_none=True)
        loss.backward()

    def descend(self, step: int, total: int | None) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * rate_factor(self.settings, step, total)
        self.optimizer.step()

    def state(self) -> dict[str, Tensor]:
        """The optimiser's moments, by parameter number and name."""
        entries = self.optimizer.state_dict()["state"].items()
        return {f"{i}.{name}": v for i, entry in entries for name, v in entry.items() if v is not None}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            number, name = key.split(".")
            parameter = self.parameters[int(number)]
            # Fused kernels pair elements by memory order, so a moment must be laid out like its parameter.
            same_shape = value.shape == parameter.shape
            state.setdefault(int(number), {})[name] = torch.empty_like(parameter).copy_(value) if same_shape else value
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})


def precision(settings: Settings, device: torch.device) -> Any:
    """The context in which networks run."""
    return torch.autocast(device.type, dtype=torch.bfloat16) if settings.bf16 else contextlib.nullcontext()


def rate_factor(settings: Settings, step: int, total: int | None) -> float:
    """The share of the full learning rate at `step` of `total`."""
    if total is None:
        return 1.0
    warmup = int(settings.warmup_frac * total)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / (total - warmup)
    factors = {"constant": 1.0, "cosine": (1 + math.cos(math.pi * done)) / 2, "step": 0.1 ** int(3 * done)}
    return factors[settings.lr_schedule]


def _optimizer(
    parameters: Iterable[Tensor], settings: Settings, lr: float, weight_decay: float, device: torch.device
) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr, momentum=settings.momentum, weight_decay=weight_decay)
    fused: dict[str, Any] = {"fused": True} if _has_fused_adam(device.type) else {}
    return torch.optim.Adam(parameters, lr, weight_decay=weight_decay, **fused)


@functools.cache
def _has_fused_adam(device_type: str) -> bool:
    probe = torch.zeros(1, device=device_type, requires_grad=True)
    probe.grad = torch.zeros_like(probe)
    try:
        torch.optim.Adam([probe], fused=True).step()
    except (TypeError, RuntimeError):
        return False
    return True
