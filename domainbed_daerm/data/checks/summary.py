"""What was read, in a few lines or in full."""

from collections.abc import Iterator

import numpy as np

from ..domains import Dataset
from ..names import SPLITS

_SHOWN = 12


def summary(dataset: Dataset, full: bool = False) -> str:
    def cut(items: list[str]) -> str:
        return ", ".join(
            items if full or len(items) <= _SHOWN else [*items[:_SHOWN], f"and {len(items) - _SHOWN} more"]
        )

    layout = f", laid out as {dataset.reading.layout}" if dataset.reading.layout else ""
    domains = [f"{env}={domain.name} ({len(domain)})" for env, domain in enumerate(dataset.domains)]
    splits = _splits([domain.splits for domain in dataset.domains]) if dataset.is_split else "drawn at random"
    lines = [
        f"Read {sum(map(len, dataset.domains))} inputs of shape {dataset.input_shape}{layout}.",
        f"  {len(domains)} domains: {cut(domains)}",
        f"  {len(dataset.classes)} classes: {cut(dataset.classes)}",
        f"  splits: {splits}",
    ]
    return "\n".join([*lines, *(_by_domain(dataset) if full else [])])


def _splits(columns: list) -> str:
    counts = np.bincount(np.concatenate(columns), minlength=len(SPLITS))
    return ", ".join(f"{name} {count}" for name, count in zip(SPLITS, counts) if count)


def _by_domain(dataset: Dataset) -> Iterator[str]:
    for domain in dataset.domains:
        counts = np.bincount(domain.labels[domain.labels >= 0], minlength=len(dataset.classes))
        yield f"\n{domain.name}: {len(domain)} inputs" + (f" ({_splits([domain.splits])})" if dataset.is_split else "")
        yield "  " + ", ".join(f"{name}: {count}" for name, count in zip(dataset.classes, counts) if count)
        if not counts.all():
            yield "  lacks " + ", ".join(name for name, count in zip(dataset.classes, counts) if not count)
