"""The Feed: workers read and augment bytes, one upload takes them across, and the device normalises them."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.devices import upload
from ..core.errors import DaermError
from ..core.prefetch import prefetch
from ..core.progress import progress
from ..core.ranks import ALONE, Ranks
from .inputs import Inputs, in_batches
from .plans import Batch, Plan
from .support import Frozen, Support


@dataclass(frozen=True)
class Feed:
    """Batches on `device` from `sources`, which share one preprocessing. `labels` go by source, if there are any."""

    sources: Sequence[Inputs]
    device: torch.device
    workers: int = 0
    ranks: Ranks = ALONE
    labels: Sequence[np.ndarray] = ()

    def steps(self, draw: Callable[[int], Plan], numbers: Sequence[int]) -> Iterator[Batch]:
        for plan, arrays in prefetch(functools.partial(self._load_step, draw), numbers, self.workers):
            yield Batch.of(plan, self.ranks, self._uploaded(arrays))

    def scan(self, parts: Sequence[tuple[int, np.ndarray]]) -> Iterator[dict[str, Tensor]]:
        """`x`, not augmented, and any `labels`, for each (source, indices)."""
        return map(self._uploaded, prefetch(self._load_part, parts, self.workers))

    def support(self, source: int, limit: int, position: int | None = None) -> Support:
        """The first `limit` inputs of a source. Splits are shuffled, so these are a random sample."""
        if len(self.sources[source]) == 0:
            raise DaermError("A domain has no inputs to build its prototype from. Raise --holdout_fraction.")
        return _FedSupport(self, source, np.arange(len(self.sources[source]))[:limit], position)

    def digests(self) -> list[str]:
        return self.ranks.on_first(lambda: [source.digest() for source in self.sources])

    def progress(self, items: Iterable[Any], label: str, **options: Any) -> Any:
        return progress(items, label, show=self.ranks.rank == 0, **options)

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
        arrays["x"] = torch.cat([self.sources[domains[r[0]]].load(plan.indices[r], plan.seeds[r]) for r in runs])
        if self.labels:
            by_domain = zip(plan.domains, np.split(plan.indices, np.cumsum(plan.sizes)))
            arrays["labels"] = np.concatenate([self.labels[d][rows] for d, rows in by_domain], dtype=np.int64)
        return plan, arrays

    def _load_part(self, part: tuple[int, np.ndarray]) -> dict[str, Any]:
        source, indices = part
        labels = {"labels": self.labels[source][indices]} if self.labels else {}
        return {"x": self.sources[source].load(indices), **labels}

    def _uploaded(self, arrays: dict[str, Any]) -> dict[str, Tensor]:
        tensors = upload(arrays, self.device)
        return tensors | {"x": self.sources[0].finish(tensors["x"])}


@dataclass
class _FedSupport(Support):
    feed: Feed
    source: int
    indices: np.ndarray
    position: int | None
    _outputs: dict[Frozen, Tensor] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Tensor]:
        return self._read(self.indices)

    def through(self, network: Frozen) -> Iterable[Tensor]:
        if network not in self._outputs:  # every evaluation asks again
            count = len(self.indices)
            ranks = self.feed.ranks if count >= self.feed.ranks.size else ALONE
            mine = torch.cat(list(network(self._read(self.indices[ranks.share(count)]))))
            self._outputs[network] = ranks.gather(mine, count).cpu()
        return [self._outputs[network]]

    def _read(self, indices: np.ndarray) -> Iterator[Tensor]:
        return (batch["x"] for batch in self.feed.scan([(self.source, part) for part in in_batches(indices)]))
