"""Training under torchrun. All that knows of several processes is here; other code asks `current_ranks`.

Every process plans the same global batch and runs its share of the rows. Their outputs are gathered,
and every process computes the same whole loss. So the number of processes does not change the result.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .devices import at_least_float32
from .errors import DaermError
from .processes import end_with_parent

T = TypeVar("T")


class Ranks:
    """One process with every row. Under torchrun, `DistributedRanks` takes its place."""

    rank = 0  # this process's number
    size = 1  # the number of processes

    @property
    def is_first(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.rank == 0

    def share(self, rows: int) -> slice:
        """This process's part of `rows` rows. Parts are contiguous and in rank order."""
        start = rows * self.rank // self.size
        stop = rows * (self.rank + 1) // self.size
        return slice(start, stop)

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process alone, and give its result to all."""
        return work()

    def gather(self, part: Tensor, rows: int) -> Tensor:
        """All `rows` rows, from each process's share. Gradients flow back to this one's."""
        return part

    def total(self, part: Tensor) -> Tensor:
        """The sum over processes."""
        return part

    def mean(self, part: Tensor) -> Tensor:
        """The mean row of the whole batch, for each process to use on its own share. Gradients flow back."""
        return part.mean(0)

    def synchronised(self, module: nn.Module) -> nn.Module:
        """`module`, with its gradients and batch-norm statistics combined over processes."""
        return module


_ALONE = Ranks()
_current = ContextVar("ranks", default=_ALONE)


def current_ranks() -> Ranks:
    """The processes that share the present work. It is this one alone, but within `joined_ranks`."""
    return _current.get()


@contextmanager
def _working_as(ranks: Ranks) -> Iterator[None]:
    token = _current.set(ranks)
    try:
        yield
    finally:
        _current.reset(token)


# It is long because the others wait while the first process checks images. A dead process is noticed at once anyway.
_TIMEOUT = timedelta(hours=2)


class DistributedRanks(Ranks):
    """One of the processes that torchrun started. `Ranks` says what each method does."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process, and broadcast its result."""
        with _working_as(_ALONE):
            result: list[Any] = [work() if self.rank == 0 else None]
        dist.broadcast_object_list(result)
        return result[0]

    def gather(self, part: Tensor, rows: int) -> Tensor:
        """The shares of all processes, in rank order."""
        return _Gather.apply(part, rows, self)

    def total(self, part: Tensor) -> Tensor:
        """The sum over processes, on the device that `part` is on."""
        summed = part.to(self.device, copy=True)
        dist.all_reduce(summed)
        return summed.to(part.device)

    def mean(self, part: Tensor) -> Tensor:
        """The mean row over processes. The row count travels with the sums, so that one exchange is enough."""
        row_count = part.new_full((1,), len(part))
        sums_and_count = _Total.apply(torch.cat([part.sum(0), row_count]), self)
        return sums_and_count[:-1] / sums_and_count[-1]

    def synchronised(self, module: nn.Module) -> nn.Module:
        """`module` in DistributedDataParallel, with batch norms that see every process's rows."""
        share_statistics(module, self)
        device_ids = [self.device] if self.device.type == "cuda" else None
        return nn.parallel.DistributedDataParallel(module, device_ids)


class _Gather(torch.autograd.Function):
    """`Ranks.gather`, with a gradient."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, rows: int, ranks: Ranks) -> Tensor:
        ctx.share = ranks.share(rows)
        ctx.size = ranks.size
        # all_gather takes only equal shares. So each process fills its rows of a zero tensor, and the sum is exact.
        whole = part.new_zeros(rows, *part.shape[1:])
        whole[ctx.share] = part
        return ranks.total(whole)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        # Each process holds one term of the gradient's sum, but DistributedDataParallel takes their mean.
        return upstream[ctx.share] * ctx.size, None, None


class _Total(torch.autograd.Function):
    """`Ranks.total`, with a gradient."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.total(part)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        # Every process used the sum on rows of its own, so their gradients add up.
        return ctx.ranks.total(upstream), None


@contextmanager
def joined_ranks(device: torch.device) -> Iterator[None]:
    """Join the other processes for this block, if torchrun started any. Otherwise this process works alone."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        end_with_parent(os.getppid())
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT)
    with _working_as(DistributedRanks(device)):
        yield
    # This is skipped after an error, when it would wait for processes that are waiting for this one.
    dist.barrier()
    dist.destroy_process_group()


# Batch norm over the rows of all processes.
#
# A process's share holds only some of the domains, so its own statistics would normalise each domain
# differently in training, and fit none of them afterwards. Torch's SyncBatchNorm runs only on GPUs.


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
