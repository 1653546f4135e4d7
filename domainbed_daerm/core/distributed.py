"""Training under torchrun.

Every process plans the same global batch and runs its share of the rows. Their outputs are gathered,
and every process computes the same whole loss. So the number of processes does not change the result.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .batch_norm import share_statistics
from .processes import end_with_parent
from .ranks import ALONE, Ranks, T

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
def joined_ranks(device: torch.device) -> Iterator[Ranks]:
    """Join the other processes for this block, if torchrun started any. Otherwise this process works alone."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield ALONE
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        end_with_parent(os.getppid())
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT)
    yield DistributedRanks(device)
    # This is skipped after an error, when it would wait for processes that are waiting for this one.
    dist.barrier()
    dist.destroy_process_group()
