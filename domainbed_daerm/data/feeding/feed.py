"""The Feed: the host packs bytes, one upload takes them across, and the device makes them into inputs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.devices import upload
from ...core.errors import DaermError
from ...core.prefetch import prefetch
from ...core.progress import progress
from ...core.ranks import ALONE, Ranks
from ..inputs import Inputs, in_batches
from .plans import Batch, Plan
from .support import Frozen, Support

Part = tuple[int, np.ndarray, np.ndarray | None]  # a source, indices in it, and any seeds of their augmentation


@dataclass(frozen=True)
class Feed:
    """Batches on `device` from `sources`, which share one preprocessing. `labels` go by source, if there are any."""

    sources: Sequence[Inputs]
    device: torch.device
    workers: int = 0
    ranks: Ranks = ALONE
    labels: Sequence[np.ndarray] = ()

    def steps(self, draw: Callable[[int], Plan], numbers: Sequence[int]) -> Iterator[Batch]:
        for plan, arrays in prefetch(functools.partial(self._load_step, draw), numbers, self._workers):
            yield Batch.of(plan, self.ranks, self._uploaded(arrays))

    def scan(self, parts: Sequence[tuple[int, np.ndarray]]) -> Iterator[dict[str, Tensor]]:
        """`x`, not augmented, and any `labels`, for each (source, indices)."""
        return self.stream(functools.partial(_plain_part, parts), range(len(parts)))

    def stream(self, draw: Callable[[int], Part], numbers: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        return map(self._uploaded, prefetch(functools.partial(self._load_part, draw), numbers, self._workers))

    def support(self, source: int, limit: int, position: int | None = None) -> Support:
        """The first `limit` inputs of a source. Splits are shuffled, so these are a random sample."""
        if len(self.sources[source]) == 0:
            raise DaermError("A domain has no inputs to build its prototype from. Raise --holdout_fraction.")
        return _FedSupport(self, source, np.arange(len(self.sources[source]))[:limit], position)

    def some(self, total: int) -> Iterator[Tensor]:
        """About `total` inputs, evenly from all sources, and not augmented."""
        each = -(-total // len(self.sources))
        firsts = [np.arange(len(source))[:each] for source in self.sources]
        return (
            batch["x"] for batch in self.scan([(s, part) for s, own in enumerate(firsts) for part in in_batches(own)])
        )

    def digests(self) -> list[str]:
        return self.ranks.on_first(lambda: [source.digest() for source in self.sources])

    def progress(self, items: Iterable[Any], label: str, **options: Any) -> Any:
        return progress(items, label, show=self.ranks.rank == 0, **options)

    @property
    def _workers(self) -> int:
        return self.sources[0].useful_workers(self.workers)

    def _load_step(self, draw: Callable[[int], Plan], number: int) -> tuple[Plan, dict[str, Any]]:
        plan = draw(number)
        needed, arrays = plan.lay_out(self.ranks)
        if len(arrays["row_weights"]) < self.ranks.size:
            raise DaermError(
                f"A step has fewer inputs than the {self.ranks.size} processes. "
                "Raise batch_size and proto_batch_size, or use fewer processes."
            )
        domains = np.repeat(plan.domains, plan.sizes)
        runs = np.split(needed, np.flatnonzero(np.diff(domains[needed])) + 1)
        packs = [self.sources[domains[run[0]]].pack(plan.indices[run], plan.seeds[run]) for run in runs]
        arrays |= {name: torch.cat([pack[name] for pack in packs]) for name in packs[0]}
        if self.labels:
            by_domain = zip(plan.domains, np.split(plan.indices, np.cumsum(plan.sizes)))
            arrays["labels"] = np.concatenate([self.labels[d][rows] for d, rows in by_domain], dtype=np.int64)
        return plan, arrays

    def _load_part(self, draw: Callable[[int], Part], number: int) -> dict[str, Any]:
        source, indices, seeds = draw(number)
        labels = {"labels": self.labels[source][indices]} if self.labels else {}
        return self.sources[source].pack(indices, seeds) | labels

    def _uploaded(self, arrays: dict[str, Any]) -> dict[str, Tensor]:
        tensors = upload(arrays, self.device)
        return {name: t for name, t in tensors.items() if name != "drawn"} | {"x": self.sources[0].unpack(tensors)}


def _plain_part(parts: Sequence[tuple[int, np.ndarray]], number: int) -> Part:
    return *parts[number], None


@dataclass
class _FedSupport(Support):
    feed: Feed
    source: int
    indices: np.ndarray
    position: int | None
    _outputs: dict[Frozen, Tensor] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Tensor]:
        return self._read(self.indices)

    def sample(self, limit: int) -> Support:
        return self  # it is one already

    def through(self, network: Frozen) -> Iterable[Tensor]:
        if network not in self._outputs:  # every evaluation asks again
            count = len(self.indices)
            ranks = self.feed.ranks if count >= self.feed.ranks.size else ALONE
            mine = torch.cat(list(network(self._read(self.indices[ranks.share(count)]))))
            self._outputs[network] = ranks.gather(mine, count).cpu()
        return [self._outputs[network]]

    def _read(self, indices: np.ndarray) -> Iterator[Tensor]:
        return (batch["x"] for batch in self.feed.scan([(self.source, part) for part in in_batches(indices)]))
