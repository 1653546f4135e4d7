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

# Long, because the others wait while the first process checks images. A dead process is noticed at once anyway.
_TIMEOUT = timedelta(hours=2)


class DistributedRanks(Ranks):
    def __init__(self, device: torch.device) -> None:
        self.device, self.rank, self.size = device, dist.get_rank(), dist.get_world_size()

    def on_first(self, work: Callable[[], T]) -> T:
        result: list[Any] = [work() if self.rank == 0 else None]
        dist.broadcast_object_list(result)
        return result[0]

    def gather(self, part: Tensor, rows: int) -> Tensor:
        return _Gather.apply(part, rows, self)

    def total(self, part: Tensor) -> Tensor:
        summed = part.to(self.device, copy=True)
        dist.all_reduce(summed)
        return summed.to(part.device)

    def mean(self, part: Tensor) -> Tensor:
        summed = _Total.apply(torch.cat([part.sum(0), part.new_full((1,), len(part))]), self)
        return summed[:-1] / summed[-1]

    def synchronised(self, module: nn.Module) -> nn.Module:
        share_statistics(module, self)
        return nn.parallel.DistributedDataParallel(module, [self.device] if self.device.type == "cuda" else None)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, rows: int, ranks: Ranks) -> Tensor:
        ctx.share, ctx.size = ranks.share(rows), ranks.size
        # Shares may be unequal, which all_gather does not take. Adding zeros is exact.
        whole = part.new_zeros(rows, *part.shape[1:])
        whole[ctx.share] = part
        return ranks.total(whole)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        # Each process holds one term of the gradient's sum, but DistributedDataParallel takes their mean.
        return upstream[ctx.share] * ctx.size, None, None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.total(part)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.total(upstream), None  # every process used the sum on rows of its own


@contextmanager
def joined_ranks(device: torch.device) -> Iterator[Ranks]:
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield ALONE
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        end_with_parent(os.getppid())
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    yield DistributedRanks(device)
    # Not after an error: it would wait for processes that are waiting for this one.
    dist.barrier()
    dist.destroy_process_group()
