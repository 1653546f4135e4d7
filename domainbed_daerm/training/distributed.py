"""Training under torchrun.

Every process plans the same global batch and runs its share of the rows. Their outputs are gathered,
and every process computes the same whole loss. So the number of processes does not change the result.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..method.errors import DaermError
from ..method.networks import device_of
from ..method.ranks import Ranks
from ..processes import end_with_parent
from .batch_norm import share_statistics

T = TypeVar("T")
# Long, because the others wait while the first process checks images. A dead process is noticed at once anyway.
_TIMEOUT = timedelta(hours=2)


class Team(Ranks):
    """A single process, on `device`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process alone, and give its JSON-like result to all."""
        return work()


class DistributedTeam(Team):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def on_first(self, work: Callable[[], T]) -> T:
        payload = list(json.dumps(work()).encode()) if self.rank == 0 else []
        length = int(self.total(torch.tensor(len(payload), device=self.device)))
        message = torch.tensor(payload or [0] * length, dtype=torch.uint8, device=self.device)
        dist.broadcast(message, 0)
        return json.loads(bytes(message.tolist()))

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
        device = device_of(module)
        return nn.parallel.DistributedDataParallel(module, device_ids=[device] if device.type == "cuda" else None)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, rows: int, team: Team) -> Tensor:
        ctx.share, ctx.size = team.share(rows), team.size
        # Shares may be unequal, which all_gather does not take. Adding zeros is exact.
        whole = part.new_zeros(rows, *part.shape[1:])
        whole[ctx.share] = part
        return team.total(whole)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        # Each process holds one term of the gradient's sum, but DistributedDataParallel takes their mean.
        return upstream[ctx.share] * ctx.size, None, None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, team: Team) -> Tensor:
        ctx.team = team
        return team.total(part)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.team.total(upstream), None  # every process used the sum on rows of its own


def choose_device(name: str | None) -> torch.device:
    if name not in (None, "cpu", "cuda"):
        raise DaermError(f"--device must be cpu or cuda, not {name!r}. Choose a GPU with CUDA_VISIBLE_DEVICES.")
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    number = int(os.environ.get("LOCAL_RANK", 0))
    if number >= torch.cuda.device_count():
        raise DaermError(
            f"GPU {number} is needed, but torch sees {torch.cuda.device_count()}. Use fewer processes, or --device cpu."
        )
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


@contextmanager
def team_for(device_name: str | None) -> Iterator[Team]:
    device = choose_device(device_name)
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield Team(device)
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        end_with_parent(os.getppid())
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    yield DistributedTeam(device)
    # Not after an error: it would wait for processes that are waiting for this one.
    dist.barrier()
    dist.destroy_process_group()
