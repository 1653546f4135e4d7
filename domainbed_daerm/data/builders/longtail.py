"""Deals a labelled collection into long-tailed domains that share no image. lt_imagenet.py has the paper's way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.errors import DaermError
from ..names import ordered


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
        classes, rng = (ordered(labels), np.random.RandomState(self.seed))  # the generator whose stream never changes
        counts = self._counts(len(classes), rng)
        number = {name: i for i, name in enumerate(classes)}
        numbered = np.array([number[label] for label in labels])
        pools = np.split(np.argsort(numbered, kind="stable"), np.cumsum(np.bincount(numbered))[:-1])
        shares = []
        for name, pool, wanted in zip(classes, pools, counts.T):
            if wanted.sum() > len(pool):
                raise DaermError(
                    f"Class {name!r} has {len(pool)} images, and these domains need {wanted.sum()}. "
                    "Lower --domains, --head_images or --tail_images."
                )
            shares.append(np.split(rng.permutation(pool)[: wanted.sum()], np.cumsum(wanted)[:-1]))
        return [np.concatenate(parts) for parts in zip(*shares)]

    def _counts(self, classes: int, rng: np.random.RandomState) -> np.ndarray:
        """(domains, classes) image counts. No two domains have the same head, and the classes take turns."""
        tail = classes - self.head_classes if self.tail_classes is None else self.tail_classes
        if self.head_classes + max(tail, 0) > classes or self.head_images <= self.tail_images:
            raise DaermError(f"Head and tail must fit in {classes} classes, and --head_images exceed --tail_images.")
        if self.domains > (possible := math.comb(classes, self.head_classes)):
            raise DaermError(f"{classes} classes make only {possible} heads. Lower --domains or change --head_classes.")
        counts, heads = np.zeros((self.domains, classes), dtype=np.int64), set[frozenset[int]]()
        for row in counts:
            used, looseness = counts.sum(0) / self.head_images, 0.5
            while (
                head := frozenset(np.argsort(used + looseness * rng.rand(classes))[: self.head_classes].tolist())
            ) in heads:
                looseness += 0.1
            heads.add(head)
            row[list(head)] = self.head_images
            row[rng.permutation(np.flatnonzero(row == 0))[:tail]] = self.tail_images
        return counts
