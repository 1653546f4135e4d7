"""Rebuilding the training prototypes from a few points in every step (`proto_redraw`).

A prototype that comes from a small support, or from one that lacks some classes, is then noise that the network knows.
Without redraws it would look like a far domain.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# Beside a sketch, a redraw may add this much variance to Φ's columns, as a share of their variance between domains.
_MOST_NOISE = 0.1


class Redraws(nn.Module):
    """Keeps the standardised embeddings of single inputs of each training domain."""

    points: Tensor  # (domains, most points, width)
    counts: Tensor  # (domains,): how many of its points each domain fills

    def __init__(self, domains: int, most_points: int, width: int) -> None:
        super().__init__()
        self.register_buffer("points", torch.zeros(domains, most_points, width))
        self.register_buffer("counts", torch.zeros(domains, dtype=torch.long))

    def keep(self, points_by_domain: Sequence[Tensor]) -> None:
        """Store each training domain's points."""
        for position, points in enumerate(points_by_domain):
            self.points[position, : len(points)] = points
            self.counts[position] = len(points)

    def forward(self, positions: Tensor, draws: Tensor) -> Tensor:
        """For each of these domains, the mean of the points that its `draws`, numbers from 0 to 1, pick."""
        picked = (draws * self.counts[positions, None]).long()
        return self.points[positions[:, None], picked].mean(1)


def variance_within(points_by_domain: Sequence[Tensor]) -> Tensor:
    """The variance of single points around their domain's mean, averaged over columns and domains."""
    return torch.stack([points.var(0, unbiased=False).mean() for points in points_by_domain]).mean()


def with_less_noise(points_by_domain: Sequence[Tensor], means: Tensor, columns: slice, redrawn: int) -> list[Tensor]:
    """Shrink each embedding towards its domain's mean, in these columns.

    Otherwise the noise of a prototype of `redrawn` points would hide small differences between domains.
    """
    noise = variance_within([points[:, columns] for points in points_by_domain])
    variance_between = means[:, columns].var(0, unbiased=False).mean()
    allowed_noise = _MOST_NOISE * redrawn * variance_between
    kept = torch.ones_like(means[0])
    if noise > allowed_noise:
        kept[columns] = (allowed_noise / noise).sqrt()
    return [torch.lerp(mean.to(points), points, kept.to(points)) for mean, points in zip(means, points_by_domain)]
