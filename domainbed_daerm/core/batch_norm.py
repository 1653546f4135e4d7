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
        if not isinstance(layer, _BatchNorm) or not layer.training:
            continue
        # A subclass may do more in `forward`, such as apply an activation, which replacing it would lose.
        has_own_forward = type(layer).forward is not _BatchNorm.forward
        if has_own_forward or layer.momentum is None:
            raise DaermError(
                f"This backbone's {type(layer).__name__} cannot share its statistics between processes. "
                "Set freeze_bn to true, or use one process."
            )
        layer.forward = functools.partial(_forward, layer, layer.momentum, ranks)  # type: ignore[method-assign]


def _forward(layer: _BatchNorm, momentum: float, ranks: Ranks, input: Tensor) -> Tensor:
    """y = weight * (x - mean) / sqrt(variance + eps) + bias, with the mean and variance of the whole batch."""
    if not layer.training:
        return _BatchNorm.forward(layer, input)

    x = at_least_float32(input).reshape(len(input), layer.num_features, -1)  # (rows, channels, pixels)
    rows, _, pixels = x.shape
    mean = ranks.mean(x.mean(2))
    centred = x - mean[:, None]
    variance = ranks.mean(centred.square().mean(2))
    count = ranks.total(x.new_full((), rows * pixels))

    if layer.running_mean is not None and layer.running_var is not None and layer.num_batches_tracked is not None:
        unbiased_variance = variance.detach() * count / (count - 1)
        layer.running_mean.lerp_(mean.detach(), momentum)
        layer.running_var.lerp_(unbiased_variance, momentum)
        layer.num_batches_tracked += 1

    scale = torch.rsqrt(variance + layer.eps)[:, None]
    if layer.affine:
        normalised = torch.addcmul(layer.bias[:, None], centred, layer.weight[:, None] * scale)
    else:
        normalised = centred * scale
    return normalised.reshape(input.shape).to(input.dtype)
