"""Choosing a device, and moving data to it (`upload`) and from it (`read_back`) with as few waits as possible."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from .errors import DaermError, option

_ALIGNMENT = 64  # bytes; a tensor that starts at a multiple of this can have any type


def choose_device(name: str | None) -> torch.device:
    """The device for `name`: "cpu", "cuda", or None for a GPU if there is one. Each torchrun process gets its own."""
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    number = int(os.environ.get("LOCAL_RANK", 0))
    count = torch.cuda.device_count()
    if number >= count:
        raise DaermError(
            f"There is no GPU {number}, of {count} that torch sees. Use fewer processes, or {option('device', 'cpu')}."
        )
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    """In this block cuDNN gives the same result in every run, as in DomainBed."""
    cudnn = torch.backends.cudnn
    was_deterministic = cudnn.deterministic
    was_benchmarking = cudnn.benchmark
    cudnn.deterministic = True
    cudnn.benchmark = False
    try:
        yield
    finally:
        cudnn.deterministic = was_deterministic
        cudnn.benchmark = was_benchmarking


@contextmanager
def usual_modes() -> Iterator[None]:
    """In this block new tensors are float32 and can take part in training, whatever the caller has told torch."""
    callers_dtype = torch.get_default_dtype()
    has_gradients = torch.is_grad_enabled()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            yield
    finally:
        torch.set_default_dtype(callers_dtype)


def device_of(module: nn.Module) -> torch.device:
    """The device that holds the module's first parameter."""
    return next(module.parameters()).device


def at_least_float32(x: Tensor) -> Tensor:
    """`x` as float32, unless it is float64 already."""
    return x if x.dtype == torch.float64 else x.float()


def upload(arrays: Mapping[str, Tensor | np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Move all `arrays` to `device` in one copy. It starts from pinned memory, so the host does not wait for a GPU."""
    tensors = {name: torch.as_tensor(array) for name, array in arrays.items()}
    total_bytes = sum(_padded_bytes(tensor) for tensor in tensors.values())
    packed = torch.empty(total_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for name, view in _views_into(packed, tensors).items():
        view.copy_(tensors[name])
    return _views_into(packed.to(device, non_blocking=True), tensors)


def _padded_bytes(tensor: Tensor) -> int:
    size = tensor.numel() * tensor.element_size()
    return _ALIGNMENT * (size // _ALIGNMENT + 1)


def _views_into(packed: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Consecutive pieces of the bytes `packed`, with the types and shapes of `tensors`."""
    pieces = packed.split([_padded_bytes(tensor) for tensor in tensors.values()])
    views = {}
    for (name, tensor), piece in zip(tensors.items(), pieces):
        values = piece.view(tensor.dtype)[: tensor.numel()]
        views[name] = values.view(tensor.shape)
    return views


def read_back(steps: Sequence[Mapping[str, Tensor]], first_step: int, lr_name: str) -> list[dict[str, float]]:
    """Bring the logged values of several steps to the host in one wait, and stop training if one is not finite.

    Parameters
    ----------
    steps
        For each of some consecutive steps, its scalar tensors by name.
    first_step
        The number of the first of them, for the message.
    lr_name
        The setting that holds this phase's learning rate, for the message.

    Returns
    -------
    The same values as Python floats.
    """
    scalars = [value.detach().double().reshape(()) for values in steps for value in values.values()]
    numbers = iter(torch.stack(scalars).tolist() if scalars else [])
    logged = [{name: next(numbers) for name in values} for values in steps]
    for step, values in enumerate(logged, first_step):
        for value in values.values():
            if not math.isfinite(value):
                raise DaermError(
                    f"The loss is {value} at step {step}, so training stops. "
                    f"Check the inputs for NaN or infinity, or lower `{lr_name}`."
                )
    return logged
