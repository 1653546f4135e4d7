"""A main step: its random choices, and the outputs from which its losses are computed."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..data.feeding.plans import Batch, Plan
from ..data.splits import balanced_chances
from ..settings.declared import Settings


def draw_step(domains: np.ndarray, sizes: np.ndarray, settings: Settings, seed: int, step: int) -> Plan:
    """One group per domain. With the chance `virtual_domains`, a group is blended with another."""
    rng, count = np.random.default_rng([seed, step]), len(domains)
    own, blended = np.arange(count), rng.random(count) < settings.virtual_domains * (count > 1)
    partners = np.where(blended, (own + rng.integers(1, max(count, 2), count)) % count, own)
    weights = np.where(blended, rng.random(count), 1.0)
    return Plan(domains, sizes, own, partners, weights, redraw=rng.random((count, settings.proto_redraw)))


class Sampler:
    """Draws `batch_size` inputs from each domain of a step, with replacement as DomainBed does.

    A plan follows from the seed and its step, so a resumed run draws the same.
    """

    def __init__(self, labels: list[np.ndarray], settings: Settings, seed: int) -> None:
        self.sizes, self.settings, self.seed = [len(domain) for domain in labels], settings, seed
        self.chances = [balanced_chances(domain) if settings.class_balanced else None for domain in labels]

    def __call__(self, step: int) -> Plan:
        rng, size, count = np.random.default_rng([self.seed, step, 1]), self.settings.batch_size, len(self.sizes)
        chosen = np.sort(rng.choice(count, min(self.settings.domains_per_step or count, count), replace=False))
        indices = [rng.choice(self.sizes[d], size, p=self.chances[d]) for d in chosen]
        return draw_step(chosen, np.full(len(chosen), size), self.settings, self.seed, step).reading(indices, rng)


@dataclass
class Outputs:
    """What the network made of a step's inputs. `logits` has all rows; `features` has a tensor for each domain."""

    batch: Batch
    _features: Tensor
    logits: Tensor

    @functools.cached_property
    def features(self) -> tuple[Tensor, ...]:
        return self.batch.whole(self._features).split(self.batch.sizes)

    def cross_entropy(self) -> Tensor:
        """A blended row is scored on both of its labels, by their weights."""
        batch = self.batch
        losses = label_loss(self.logits, batch.labels)
        if batch.is_blended:
            partner_losses = label_loss(self.logits, batch.labels[batch.partner_rows])
            losses = torch.lerp(partner_losses, losses, batch.row_weights.to(losses.dtype))
        return losses.mean()


def label_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's cross-entropy. Labels of shape (rows, k), padded with -1, are sets that share the target evenly."""
    if labels.dim() == 1:
        return nn.functional.cross_entropy(logits, labels, reduction="none")
    present = labels >= 0
    return -(logits.log_softmax(1).gather(1, labels.clamp(min=0)) * present).sum(1) / present.sum(1)
