"""A domain's prototype: the mean embedding of its inputs, and how sure that mean is."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.errors import DaermError


@dataclass(frozen=True)
class Prototype:
    """μ = (1/n) Σ Φ(x) over n inputs of one domain (equation 4 of the paper).

    Attributes
    ----------
    mean : Tensor of shape (width,)
        μ.
    count : int
        n.
    variance : float
        An estimate of σ² = E‖Φ(x) - μ‖². It is infinite for one input.
    """

    mean: Tensor
    count: int
    variance: float

    @classmethod
    def of(cls, batches: Iterable[Tensor]) -> "Prototype":
        """The prototype of these batches of embeddings, in constant memory (by Chan et al.'s pairwise update)."""
        count = 0
        mean = torch.zeros((), dtype=torch.float64)
        scatter = 0.0  # Σ ‖Φ(x) - mean‖²
        for batch in batches:
            points = batch.detach().cpu().double()
            if len(points) == 0:
                continue
            batch_mean = points.mean(0)
            gap = batch_mean - mean
            batch_share = len(points) / (count + len(points))
            scatter += float((points - batch_mean).square().sum() + gap.square().sum() * count * batch_share)
            mean = mean + gap * batch_share
            count += len(points)
        if count == 0:
            raise DaermError("A prototype needs at least one input, and there are none. Give some of the domain's.")
        if not mean.isfinite().all():
            raise DaermError("A prototype is not finite. Check the domain's inputs for NaN or infinity.")
        variance = scatter / (count - 1) if count > 1 else math.inf
        return cls(mean, count, variance)

    def radius(self, delta: float = 0.05) -> float:
        """How far the domain's true prototype may lie from `mean`: sqrt(8σ² (ln(1/δ) + 1/4) / n).

        This is the vector Bernstein bound behind the paper's Theorem 1, with σ² estimated from the inputs.
        It is proved for radii below σ²/B, where B bounds ‖Φ(x) - μ‖.

        Parameters
        ----------
        delta : float
            δ, the probability with which the bound may fail.
        """
        if not 0 < delta < 1:
            raise DaermError(f"delta is a probability of failure, between 0 and 1; got {delta}.")
        return math.sqrt(8 * self.variance * (math.log(1 / delta) + 0.25) / self.count)

    def is_far_from(self, known: Tensor) -> bool:
        """Whether it lies, beyond its error, further from all `known` prototypes than any does from its neighbour."""
        known = known.cpu().double()
        # Each one's nearest is itself, so the second nearest is its neighbour.
        two_nearest = torch.cdist(known, known).topk(min(2, len(known)), largest=False).values
        widest_gap = two_nearest[:, -1].max()
        distance = (known - self.mean).norm(dim=1).min()
        return bool(distance > widest_gap + self.radius())
