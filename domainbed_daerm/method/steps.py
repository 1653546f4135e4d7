"""The random choices of a main step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.devices import upload
from ..core.ranks import ALONE
from ..data.feeding.plans import Batch, Plan
from ..data.splits import balanced_chances
from ..settings.declared import Settings
from .additions.blending import draw_blends

Minibatches = Sequence[tuple[Tensor, Tensor]]  # as DomainBed gives them: an (x, y) for each training domain


def draw_step(domains: np.ndarray, sizes: np.ndarray, settings: Settings, seed: int, step: int) -> Plan:
    """The plan of a step with one group of rows for each of `domains`. It does not yet say which inputs to read."""
    rng = np.random.default_rng([seed, step])
    partners, weights = draw_blends(len(domains), settings.virtual_domains, rng)
    redraw = rng.random((len(domains), settings.proto_redraw))
    matched = rng.random(len(domains)) < settings.matched_domains
    return Plan(domains, sizes, np.arange(len(domains)), partners, weights, redraw, matched)


def batch_from(minibatches: Minibatches, settings: Settings, seed: int, step: int) -> Batch:
    """The batch of a step whose inputs the caller has already drawn."""
    x = torch.cat([inputs for inputs, _ in minibatches])
    labels = torch.cat([labels for _, labels in minibatches])
    sizes = np.array([len(inputs) for inputs, _ in minibatches])
    plan = draw_step(np.arange(len(minibatches)), sizes, settings, seed, step)
    _, arrays = plan.lay_out(ALONE)
    return Batch.of(plan, ALONE, {**upload(arrays, x.device), "x": x, "labels": labels})


class Sampler:
    """Draws `batch_size` inputs from each domain of a step, with replacement as DomainBed does.

    A plan follows from the seed and the step's number, so a resumed run draws the same.
    """

    def __init__(self, labels_by_domain: list[np.ndarray], settings: Settings, seed: int) -> None:
        self.settings = settings
        self.seed = seed
        self.domain_sizes = [len(labels) for labels in labels_by_domain]
        self.chances = [balanced_chances(labels) if settings.class_balanced else None for labels in labels_by_domain]

    def __call__(self, step: int) -> Plan:
        rng = np.random.default_rng([self.seed, step, 1])
        available = len(self.domain_sizes)
        count = min(self.settings.domains_per_step or available, available)
        domains = np.sort(rng.choice(available, count, replace=False))
        batch_size = self.settings.batch_size
        indices = [rng.choice(self.domain_sizes[domain], batch_size, p=self.chances[domain]) for domain in domains]
        plan = draw_step(domains, np.full(count, batch_size), self.settings, self.seed, step)
        return plan.reading(indices, rng)
