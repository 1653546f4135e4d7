"""What was read, in a few lines or in full."""

import numpy as np

from ..domains import Dataset, Domain
from ..names import SPLITS

_MOST_SHOWN = 12


def summary(dataset: Dataset, full: bool = False) -> str:
    """The domains, classes and splits. With `full`, no list is cut short, and each domain's classes are counted."""
    layout = f", laid out as {dataset.reading.layout}" if dataset.reading.layout else ""
    domains = [f"{env}={domain.name} ({len(domain)})" for env, domain in enumerate(dataset.domains)]
    lines = [
        f"Read {dataset.size} inputs of shape {dataset.input_shape}{layout}.",
        f"  {len(domains)} domains: {_joined(domains, full)}",
        f"  {len(dataset.classes)} classes: {_joined(dataset.classes, full)}",
        f"  splits: {_split_sizes(dataset.domains) or 'drawn at random'}",
    ]
    if full:
        for domain in dataset.domains:
            lines += _lines_about(domain, dataset.classes)
    return "\n".join(lines)


def _joined(items: list[str], full: bool) -> str:
    if not full and len(items) > _MOST_SHOWN:
        items = [*items[:_MOST_SHOWN], f"and {len(items) - _MOST_SHOWN} more"]
    return ", ".join(items)


def _split_sizes(domains: list[Domain]) -> str:
    """Such as `train 80, test 20`, or nothing if the data fixes no splits."""
    counts = np.zeros(len(SPLITS), dtype=int)
    for domain in domains:
        if domain.splits is not None:
            counts += np.bincount(domain.splits, minlength=len(SPLITS))
    return ", ".join(f"{name} {count}" for name, count in zip(SPLITS, counts) if count)


def _lines_about(domain: Domain, classes: list[str]) -> list[str]:
    heading = f"{domain.name}: {len(domain)} inputs"
    if domain.splits is not None:
        heading += f" ({_split_sizes([domain])})"
    counts = domain.class_counts(len(classes))
    present = [f"{name}: {count}" for name, count in zip(classes, counts) if count]
    absent = [name for name, count in zip(classes, counts) if not count]
    lines = ["", heading, "  " + ", ".join(present)]
    if absent:
        lines.append("  lacks " + ", ".join(absent))
    return lines
