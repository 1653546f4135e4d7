"""LT-ImageNet(N, K, A, f), as section 4.2 of Dubey et al. builds it, from any labelled collection."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.errors import DaermError, option
from ..names import TRAIN
from .longtail import rows_by_class


@dataclass(frozen=True)
class PaperLongTail:
    """The paper's long-tailed domains.

    Each class's images are divided once into a pool for each of the splits train, val and test. The domains draw from
    the pools independently, so two domains may share an image, but two splits never do.

    Parameters
    ----------
    domains
        The number of training domains, N. The validation domains follow them, and then the test domains.
    head_classes
        The number of frequent classes that each domain picks, K.
    images
        How many images a domain draws of each head class, in each split. The first is the paper's A.
    tail_fraction
        It draws this share as many of every other class, f.
    held_out
        The numbers of validation and test domains.
    seed
        Seeds the pools and the draws.
    """

    domains: int = 50
    head_classes: int = 100
    images: tuple[int, int, int] = (350, 50, 300)
    tail_fraction: float = 0.1
    held_out: tuple[int, int] = (10, 10)
    seed: int = 0

    def draw(self, labels: Sequence[str]) -> Iterator[tuple[int, int, np.ndarray]]:
        """(domain, split, row numbers in `labels`), for each split of each domain."""
        members = rows_by_class(labels)
        classes = len(members)
        if self.head_classes > classes or not 0 <= self.tail_fraction <= 1:
            raise DaermError(
                f"{option('head_classes')} must be at most the {classes} classes, and {option('tail_fraction')} 0 to 1."
            )
        pools = self._pools(members)

        is_trained_class = np.zeros(classes, dtype=bool)
        for domain in range(self.domains + sum(self.held_out)):
            is_training_domain = domain < self.domains
            # A held-out domain has only classes that some training domain has.
            allowed = np.arange(classes) if is_training_domain else np.flatnonzero(is_trained_class)
            rng = self._generator_for(domain)
            head = rng.choice(allowed, self.head_classes, replace=False)
            for split, head_images in enumerate(self.images):
                counts = np.zeros(classes, dtype=int)
                counts[allowed] = int(head_images * self.tail_fraction + 0.5)
                counts[head] = head_images
                if is_training_domain and split == TRAIN:
                    is_trained_class |= counts > 0
                drawn = [rng.choice(pool[split], count, replace=False) for pool, count in zip(pools, counts)]
                yield domain, split, np.concatenate(drawn)

    def _generator_for(self, domain: int) -> np.random.RandomState:
        """Seeded by the domain's place among its kind, so that another N leaves the other domains as they are."""
        if domain < self.domains:
            return np.random.RandomState([self.seed, 0, domain])
        return np.random.RandomState([self.seed, 1, domain - self.domains])

    def _pools(self, members: dict[str, np.ndarray]) -> list[list[np.ndarray]]:
        """Each class's rows, divided into three in the proportions of `images`."""
        rng = np.random.RandomState(self.seed)  # NumPy never changes the stream of this generator.
        needed = sum(self.images)
        pools = []
        for name, rows in members.items():
            if len(rows) < needed:
                raise DaermError(
                    f"Class {name!r} has {len(rows)} images, and its three pools need {needed}. "
                    f"Lower {option('head_images')}, {option('val_images')} or {option('test_images')}, "
                    f"or leave such classes out."
                )
            boundaries = np.cumsum(self.images[:2]) * len(rows) // needed
            pools.append(np.split(rng.permutation(rows), boundaries))
        return pools
