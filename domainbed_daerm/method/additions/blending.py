"""Virtual domains (`virtual_domains`): a main step blends the inputs, labels and prototypes of two domains alike.

Otherwise the network is trained only at the training domains' own prototypes, and never in the space between them.
`Batch.of` blends the inputs.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...data.feeding.plans import Batch


def draw_blends(domains: int, chance: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each domain's partner and its own share. One that is not blended is its own partner, with the share 1."""
    own = np.arange(domains)
    is_blended = rng.random(domains) < (chance if domains > 1 else 0)
    others = (own + rng.integers(1, max(domains, 2), domains)) % domains
    partners = np.where(is_blended, others, own)
    weights = np.where(is_blended, rng.random(domains), 1.0)
    return partners, weights


def blended_prototypes(prototypes: Tensor, batch: Batch) -> Tensor:
    """Each group's prototype, from those of the step's domains: w · μ(own) + (1 - w) · μ(partner)."""
    if not batch.is_blended:
        return prototypes
    weights = batch.weights.to(prototypes.dtype)[:, None]
    return torch.lerp(prototypes[batch.partners], prototypes, weights)


def blended_losses(loss_on: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    """Each row's loss: w · loss(own label) + (1 - w) · loss(partner's label)."""
    own_losses = loss_on(batch.labels)
    if not batch.is_blended:
        return own_losses
    partner_losses = loss_on(batch.labels[batch.partner_rows])
    return torch.lerp(partner_losses, own_losses, batch.row_weights.to(own_losses.dtype))


def main_labels(batch: Batch) -> Tensor:
    """Each row's label. A blended row has that of the input with the larger share."""
    if not batch.is_blended:
        return batch.labels
    own_rows = torch.arange(len(batch.labels), device=batch.labels.device)
    return batch.labels[torch.where(batch.row_weights >= 0.5, own_rows, batch.partner_rows)]
