"""LT-ImageNet(N, K, A, f), as section 4.2 of Dubey et al. builds it, from any labelled collection."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.errors import DaermError
from ..names import ordered


@dataclass(frozen=True)
class PaperLongTail:
    """A domain picks `head_classes`. In each split it draws `images[split]` of each, and `tail_fraction` as many of
    every other class, from that split's pool. Domains draw independently, so they share images; pools never do.
    """

    domains: int = 50  # to train on. The `held_out` validation domains follow them, and then the test domains.
    head_classes: int = 100
    images: tuple[int, int, int] = (350, 50, 300)
    tail_fraction: float = 0.1
    held_out: tuple[int, int] = (10, 10)
    seed: int = 0

    def draw(self, labels: Sequence[str]) -> Iterator[tuple[int, int, np.ndarray]]:
        """(domain, split, row numbers in `labels`)."""
        classes, rng = ordered(labels), np.random.RandomState(self.seed)  # the generator whose stream never changes
        if self.head_classes > len(classes) or not 0 <= self.tail_fraction <= 1:
            raise DaermError(f"--head_classes must be at most the {len(classes)} classes, and --tail_fraction 0 to 1.")
        pools, seen = self._pools(labels, classes, rng), np.zeros(len(classes), dtype=bool)
        for domain in range(self.domains + sum(self.held_out)):
            allowed = np.arange(len(classes)) if domain < self.domains else np.flatnonzero(seen)
            # Seeded by its place among its kind, so that another N leaves the other domains as they are.
            place = (0, domain) if domain < self.domains else (1, domain - self.domains)
            own = np.random.RandomState([self.seed, *place])
            head = own.choice(allowed, self.head_classes, replace=False)
            for split, many in enumerate(self.images):
                counts = np.zeros(len(classes), dtype=int)
                counts[allowed], counts[head] = int(many * self.tail_fraction + 0.5), many
                if domain < self.domains and split == 0:
                    seen |= counts > 0
                drawn = [own.choice(pool[split], count, replace=False) for pool, count in zip(pools, counts)]
                yield domain, split, np.concatenate(drawn)

    def _pools(self, labels: Sequence[str], classes: list[str], rng: np.random.RandomState) -> list[list[np.ndarray]]:
        """Each class's rows, divided once in the proportions of `images`."""
        number = {name: i for i, name in enumerate(classes)}
        numbered = np.array([number[label] for label in labels])
        members = np.split(np.argsort(numbered, kind="stable"), np.cumsum(np.bincount(numbered))[:-1])
        needed = np.cumsum(self.images)
        for name, rows in zip(classes, members):
            if len(rows) < needed[-1]:
                raise DaermError(
                    f"Class {name!r} has {len(rows)} images, and its three pools need {needed[-1]}. "
                    "Lower --head_images, --val_images or --test_images, or leave such classes out."
                )
        return [np.split(rng.permutation(rows), needed[:2] * len(rows) // needed[-1]) for rows in members]
