"""Deals a labelled collection into long-tailed domains that share no image. lt_imagenet.py has the paper's way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.errors import DaermError, option
from ..names import ordered


def rows_by_class(labels: Sequence[str]) -> dict[str, np.ndarray]:
    """Each class's row numbers in `labels`, with the classes in the order that numbers them."""
    rows: dict[str, list[int]] = {name: [] for name in ordered(labels)}
    for row, label in enumerate(labels):
        rows[label].append(row)
    return {name: np.array(own) for name, own in rows.items()}


@dataclass(frozen=True)
class LongTail:
    """Each domain takes `head_images` of each of its head classes, and `tail_images` of each tail class.

    `tail_classes` of the other classes form its tail, or all of them if that is None.
    """

    domains: int
    head_classes: int
    head_images: int
    tail_images: int
    tail_classes: int | None = None
    seed: int = 0

    def deal(self, labels: Sequence[str]) -> list[np.ndarray]:
        """For each domain, its row numbers in `labels`. No row is in two."""
        rng = np.random.RandomState(self.seed)  # NumPy never changes the stream of this generator.
        pools = rows_by_class(labels)
        counts = self._counts(len(pools), rng)
        shares_by_class = []
        for (name, pool), wanted in zip(pools.items(), counts.T):
            if wanted.sum() > len(pool):
                raise DaermError(
                    f"Class {name!r} has {len(pool)} images, and these domains need {wanted.sum()}. "
                    f"Lower {option('domains')}, {option('head_images')} or {option('tail_images')}."
                )
            drawn = rng.permutation(pool)[: wanted.sum()]
            shares_by_class.append(np.split(drawn, np.cumsum(wanted)[:-1]))
        return [np.concatenate(shares_of_domain) for shares_of_domain in zip(*shares_by_class)]

    def _counts(self, classes: int, rng: np.random.RandomState) -> np.ndarray:
        """How many images each domain takes of each class, with shape (domains, classes)."""
        tail_classes = classes - self.head_classes if self.tail_classes is None else self.tail_classes
        if self.head_classes + max(tail_classes, 0) > classes or self.head_images <= self.tail_images:
            raise DaermError(
                f"Head and tail must fit in {classes} classes, "
                f"and {option('head_images')} exceed {option('tail_images')}."
            )
        possible = math.comb(classes, self.head_classes)
        if self.domains > possible:
            raise DaermError(
                f"{classes} classes make only {possible} heads. "
                f"Lower {option('domains')} or change {option('head_classes')}."
            )

        counts = np.zeros((self.domains, classes), dtype=np.int64)
        heads: set[frozenset[int]] = set()
        for domain in range(self.domains):
            usage = counts.sum(0) / self.head_images
            head = self._new_head(usage, heads, rng)
            heads.add(head)
            counts[domain, list(head)] = self.head_images
            other_classes = np.flatnonzero(counts[domain] == 0)
            tail = rng.permutation(other_classes)[:tail_classes]
            counts[domain, tail] = self.tail_images
        return counts

    def _new_head(self, usage: np.ndarray, taken: set[frozenset[int]], rng: np.random.RandomState) -> frozenset[int]:
        """The classes that have been used least, so that they take turns, with enough noise to give a new head."""
        noise = 0.5
        while True:
            least_used_first = np.argsort(usage + noise * rng.rand(len(usage)))
            head = frozenset(least_used_first[: self.head_classes].tolist())
            if head not in taken:
                return head
            noise += 0.1
