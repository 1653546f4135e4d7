"""The main phase's plans. Each follows from the seed and its step, so a resumed run draws the same."""

import numpy as np

from ..data.plans import Plan
from ..data.splits import balanced_chances
from ..method.steps import draw_step
from ..settings.declared import Settings


class Sampler:
    """Draws `batch_size` inputs from each domain of a step, with replacement as DomainBed does."""

    def __init__(self, labels: list[np.ndarray], settings: Settings, seed: int) -> None:
        self.sizes, self.settings, self.seed = [len(domain) for domain in labels], settings, seed
        self.chances = [balanced_chances(domain) if settings.class_balanced else None for domain in labels]

    def __call__(self, step: int) -> Plan:
        rng, size, count = np.random.default_rng([self.seed, step, 1]), self.settings.batch_size, len(self.sizes)
        chosen = np.sort(rng.choice(count, min(self.settings.domains_per_step or count, count), replace=False))
        indices = [rng.choice(self.sizes[d], size, p=self.chances[d]) for d in chosen]
        return draw_step(chosen, np.full(len(chosen), size), self.settings, self.seed, step).reading(indices, rng)
