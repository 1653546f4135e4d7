"""Batch norm over the rows of all processes.

A process's share holds only some of the domains, so its own statistics would normalise each domain
differently in training, and fit none of them afterwards. Torch's SyncBatchNorm runs only on GPUs.
"""

import functools

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .devices import at_least_float32
from .errors import DaermError
from .ranks import Ranks


def share_statistics(module: nn.Module, ranks: Ranks) -> None:
    """Make the batch norms of `module` that are not frozen act as they would in one process."""
    for layer in module.modules():
        if isinstance(layer, _BatchNorm) and layer.training:
            if type(layer).forward is not _BatchNorm.forward or layer.momentum is None:
                raise DaermError(
                    f"This backbone's {type(layer).__name__} cannot share its statistics between processes. "
                    "Set freeze_bn to true, or use one process."
                )
            layer.forward = functools.partial(_forward, layer, layer.momentum, ranks)  # type: ignore[method-assign]


def _forward(layer: _BatchNorm, momentum: float, ranks: Ranks, input: Tensor) -> Tensor:
    if not layer.training:
        return _BatchNorm.forward(layer, input)
    x = at_least_float32(input).reshape(len(input), layer.num_features, -1)  # rows, channels, places
    mean = ranks.mean(x.mean(2))
    x = x - mean[:, None]
    variance = ranks.mean(x.square().mean(2))
    count = ranks.total(x.new_full((), len(x) * x.shape[2]))
    if layer.running_mean is not None and layer.running_var is not None and layer.num_batches_tracked is not None:
        layer.running_mean.lerp_(mean.detach(), momentum)
        layer.running_var.lerp_(variance.detach() * count / (count - 1), momentum)
        layer.num_batches_tracked += 1
    scale = torch.rsqrt(variance + layer.eps)[:, None]
    x = torch.addcmul(layer.bias[:, None], x, layer.weight[:, None] * scale) if layer.affine else x * scale
    return x.reshape(input.shape).to(input.dtype)
