"""The main phase's batches. Each follows from the seed and its step, so a resumed run draws the same."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.domains import Domain
from ..data.splits import balanced_chances
from ..method.blending import Blend
from ..method.planning import Plan
from ..method.ranks import Ranks
from ..method.sampling import Rows
from ..method.settings import Settings


@dataclass(frozen=True)
class Batch:
    """`blend(x)` is this process's share of the rows. `labels` cover all of them."""

    x: Tensor
    blend: Blend
    labels: Tensor
    plan: Plan


class Batches:
    """Draws `batch_size` inputs from each domain of a step, with replacement as DomainBed does."""

    def __init__(self, domains: list[Domain], settings: Settings, seed: int, ranks: Ranks) -> None:
        self.domains, self.settings, self.seed, self.ranks = domains, settings, seed, ranks
        self.per_step = min(settings.domains_per_step or len(domains), len(domains))
        self.chances = [balanced_chances(d.labels) if settings.class_balanced else None for d in domains]

    def __call__(self, step: int) -> Batch:
        rng, size = np.random.default_rng([self.seed, step, 1]), self.settings.batch_size
        chosen = np.sort(rng.choice(len(self.domains), self.per_step, replace=False))
        indices = [rng.choice(len(self.domains[d]), size, p=self.chances[d]) for d in chosen]
        labels = np.concatenate([self.domains[d].labels[rows] for d, rows in zip(chosen, indices)])
        plan = Plan.draw(chosen, np.full(len(chosen), size), self.settings, self.seed, step)
        needed, blend = plan.blend.part(self.ranks.share(len(labels)))
        x = Rows.of(chosen, indices, rng)[needed].read([domain.inputs for domain in self.domains])
        return Batch(x, blend, torch.from_numpy(labels).long(), plan)
