"""The random choices of a main step, made from a seed and the step's number."""

from dataclasses import dataclass

import numpy as np

from .blending import Blend
from .settings import Settings


@dataclass(frozen=True)
class Plan:
    """One main step. Group g has `sizes[g]` rows from the training domain at position `domains[g]`.

    It is blended with group `partners[g]`, and keeps `weights[g]` of itself. `redraw[g]` picks, as
    fractions of the domain's stored points, those that stand in for its prototype.
    """

    domains: np.ndarray
    sizes: np.ndarray
    partners: np.ndarray
    weights: np.ndarray
    redraw: np.ndarray
    blend: Blend

    @classmethod
    def draw(cls, domains: np.ndarray, sizes: np.ndarray, settings: Settings, seed: int, step: int) -> "Plan":
        rng, count = np.random.default_rng([seed, step]), len(domains)
        own = np.arange(count)
        blended = rng.random(count) < settings.virtual_domains * (count > 1)
        partners = np.where(blended, (own + rng.integers(1, max(count, 2), count)) % count, own)
        weights = np.where(blended, rng.random(count), 1.0)
        redraw = rng.random((count, settings.proto_redraw))
        return cls(domains, sizes, partners, weights, redraw, Blend.of_groups(sizes, own, partners, weights))
