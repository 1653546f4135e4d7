"""A domain's prototype: the mean embedding of its inputs, and how sure that mean is."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.errors import DaermError


@dataclass(frozen=True)
class Prototype:
    """`mean` of `count` embeddings. `variance` estimates σ² = E‖Φ(x) - μ‖², and is infinite for one point."""

    mean: Tensor
    count: int
    variance: float

    @classmethod
    def of(cls, batches: Iterable[Tensor]) -> "Prototype":
        """Accumulate batches of embeddings in constant memory (Chan et al.'s pairwise update)."""
        count, mean, scatter = 0, torch.zeros((), dtype=torch.float64), 0.0
        for batch in batches:
            points = batch.detach().cpu().double()
            if len(points) == 0:
                continue
            gap, share = points.mean(0) - mean, len(points) / (count + len(points))
            scatter += float((points - points.mean(0)).square().sum() + gap.square().sum() * count * share)
            mean, count = mean + gap * share, count + len(points)
        if count == 0:
            raise DaermError("A prototype needs at least one input, and there are none. Give some of the domain's.")
        if not mean.isfinite().all():
            raise DaermError("A prototype is not finite. Check the domain's inputs for NaN or infinity.")
        return cls(mean, count, scatter / (count - 1) if count > 1 else math.inf)

    def radius(self, delta: float = 0.05) -> float:
        """With probability 1 - δ the true prototype lies within sqrt(8σ²(ln(1/δ) + 1/4) / n) of `mean`.

        This is the vector Bernstein bound behind the paper's Theorem 1, with σ² estimated from the points.
        It is proved for radii below σ²/B, where B bounds ‖Φ(x) - μ‖.
        """
        if not 0 < delta < 1:
            raise DaermError(f"delta is a probability of failure, between 0 and 1; got {delta}.")
        return math.sqrt(8 * self.variance * (math.log(1 / delta) + 0.25) / self.count)

    def is_far_from(self, known: Tensor) -> bool:
        """Whether it lies, beyond its error, further from all `known` than any of them from its neighbour."""
        known = known.cpu().double()
        widest_gap = torch.cdist(known, known).topk(min(2, len(known)), largest=False).values[:, -1].max()
        return bool((known - self.mean).norm(dim=1).min() > widest_gap + self.radius())
