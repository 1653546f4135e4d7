"""The loop of main steps, by which `daerm train` trains its model, and both drivers train a rehearsal's networks."""

from collections.abc import Iterator

from ..data.feeding.feed import Feed
from .algorithms.base import Algorithm
from .losses import Losses
from .steps import Sampler


def main_steps(algorithm: Algorithm, feed: Feed, total_steps: int) -> Iterator[Losses]:
    """Train an algorithm that has started, from the step that it has reached, and give each step's losses.

    Parameters
    ----------
    algorithm : Algorithm
    feed : Feed
        The training domains, with their labels.
    total_steps : int
    """
    seed = algorithm.status.seed
    sampler = Sampler(list(feed.labels), algorithm.settings, seed)
    algorithm.train()
    for batch in feed.steps(sampler, range(algorithm.status.steps, total_steps)):
        with batch.seeded(seed, algorithm.status.steps):
            losses = algorithm.step(batch)
        yield losses
