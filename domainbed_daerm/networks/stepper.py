"""One gradient step, the same in both phases and under both drivers."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.devices import device_of
from ..core.errors import DaermError
from ..core.ranks import current_ranks
from ..settings.declared import Settings


class Stepper:
    """A module with its optimiser and its learning-rate schedule. Build it once the module is on its device.

    Parameters
    ----------
    module : torch.nn.Module
    settings : Settings
        They choose the optimiser, the schedule and the precision.
    lr, weight_decay : float
    shrinkage : float
        Each step takes this share of each weight away, times the learning rate (Loshchilov and Hutter, 2019).
    total_steps : int or None
        The length of the schedule. Without it, the learning rate is constant.
    added : iterable of Parameter
        Further parameters to train, which lie outside `module`.
    own_optimizers : sequence of Optimizer
        Optimisers that the caller steps itself. Their parameters are left out of `added`, and their state is saved.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: Settings,
        *,
        lr: float,
        weight_decay: float,
        shrinkage: float = 0.0,
        total_steps: int | None,
        added: Iterable[nn.Parameter] = (),
        own_optimizers: Sequence[Optimizer] = (),
    ) -> None:
        self.module = module
        self.settings = settings
        self.lr = lr
        self.shrinkage = shrinkage
        self.total_steps = total_steps
        self.own_optimizers = own_optimizers
        self.device = device_of(module)
        # Convolutions run faster channels-last, and their outputs follow the layout of their weights.
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

        claimed = {id(parameter) for optimizer in own_optimizers for parameter in _parameters_of(optimizer)}
        unclaimed = [parameter for parameter in added if id(parameter) not in claimed]
        self.parameters = [parameter for parameter in (*module.parameters(), *unclaimed) if parameter.requires_grad]
        self.optimizer = _make_optimizer(self.parameters, settings, lr, weight_decay, self.device)

        self._run: Callable[..., Any] = current_ranks().synchronised(module)
        if settings.torch_compile:
            if not hasattr(torch, "compile"):
                raise DaermError("torch_compile needs torch 2.0 or later. Upgrade torch, or turn the setting off.")
            self._run = torch.compile(self._run)

    def forward(self, *inputs: Any) -> Any:
        """The module's outputs, in the job's precision."""
        with precision(self.settings, self.device):
            return self._run(*inputs)

    def backward(self, loss: Tensor) -> None:
        """Replace the gradients by those of `loss`."""
        for optimizer in (self.optimizer, *self.own_optimizers):
            optimizer.zero_grad(set_to_none=True)
        loss.backward()

    def descend(self, step: int) -> None:
        """Update the parameters, at the learning rate of this step."""
        lr = self.lr * rate_factor(self.settings, step, self.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if self.shrinkage:
            torch._foreach_mul_([parameter.data for parameter in self.parameters], 1 - lr * self.shrinkage)
        self.optimizer.step()

    def state(self) -> dict[str, Tensor]:
        """The moments of all optimisers, for a checkpoint. A name is like "3.exp_avg", for the parameter number 3."""
        tensors = {}
        for prefix, optimizer in self._optimizers_by_prefix().items():
            for number, moments in optimizer.state_dict()["state"].items():
                for name, value in moments.items():
                    if value is not None:
                        tensors[f"{prefix}{number}.{name}"] = torch.as_tensor(value)
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Load what `state` gave."""
        for prefix, optimizer in self._optimizers_by_prefix().items():
            state: dict[int, dict[str, Tensor]] = {}
            for number, parameter in enumerate(_parameters_of(optimizer)):
                start = f"{prefix}{number}."
                moments = {name.removeprefix(start): value for name, value in tensors.items() if name.startswith(start)}
                if moments:
                    state[number] = {name: _laid_out_like(parameter, value) for name, value in moments.items()}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})

    def _optimizers_by_prefix(self) -> dict[str, Optimizer]:
        own = {f"own{number}.": optimizer for number, optimizer in enumerate(self.own_optimizers)}
        return {"": self.optimizer, **own}


def precision(settings: Settings, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """The context in which networks run."""
    if settings.bf16:
        return torch.autocast(device.type, dtype=torch.bfloat16)
    return contextlib.nullcontext()


def rate_factor(settings: Settings, step: int, total: int | None) -> float:
    """The share of the full learning rate at `step` of `total`."""
    if total is None:
        return 1.0
    warmup_steps = int(settings.warmup_frac * total)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    done = (step - warmup_steps) / (total - warmup_steps)
    if settings.lr_schedule == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    if settings.lr_schedule == "step":
        return 0.1 ** int(3 * done)
    return 1.0


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _laid_out_like(parameter: Tensor, moment: Tensor) -> Tensor:
    """Fused kernels pair elements by their order in memory, which for a convolution is not the checkpoint's."""
    if moment.shape != parameter.shape:
        return moment
    return torch.empty_like(parameter).copy_(moment)


def _make_optimizer(
    parameters: Iterable[Tensor],
    settings: Settings,
    lr: float,
    weight_decay: float,
    device: torch.device,
) -> Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr, momentum=settings.momentum, weight_decay=weight_decay)
    if _has_fused_adam(device.type):
        return torch.optim.Adam(parameters, lr, weight_decay=weight_decay, fused=True)
    return torch.optim.Adam(parameters, lr, weight_decay=weight_decay)


@functools.cache
def _has_fused_adam(device_type: str) -> bool:
    probe = torch.zeros(1, device=device_type, requires_grad=True)
    probe.grad = torch.zeros_like(probe)
    try:
        torch.optim.Adam([probe], fused=True).step()
    except (TypeError, RuntimeError):
        return False
    return True
