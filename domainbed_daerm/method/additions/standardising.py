"""Centring and scaling prototypes by those of the training domains (`proto_standardize`, `proto_scale`).

The prototypes of a Φ that is trained from scratch are so small that the classifier would not notice them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...settings.declared import Settings
from .redraws import variance_within, with_less_noise


class Standardiser(nn.Module):
    """`(prototype - centre) * scale`. With the paper's settings the centre stays 0 and the scale 1.

    Parameters
    ----------
    embedding_size, sketch_size : int
        A prototype has Φ's columns, and then those of any sketch. Each part gets a scale of its own.
    settings : Settings
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, embedding_size: int, sketch_size: int, settings: Settings) -> None:
        super().__init__()
        self.embedding_size = embedding_size
        self.sketch_size = sketch_size
        self.settings = settings
        width = embedding_size + sketch_size
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width if sketch_size else ()))

    def forward(self, prototypes: Tensor) -> Tensor:
        """The prototypes as the network takes them."""
        return (prototypes.to(self.centre) - self.centre) * self.scale

    def fit(self, means: Tensor, points_by_domain: Sequence[Tensor]) -> list[Tensor]:
        """Fix the centre and the scale, and give the standardised points from which prototypes may be redrawn.

        Parameters
        ----------
        means : Tensor of shape (domains, width)
            The training domains' prototypes.
        points_by_domain : sequence of Tensor of shape (points, width)
            The embedded inputs whose means those are.
        """
        spread = self.settings.spread
        if spread is not None:
            self.centre.copy_(means.mean(0))
            if self.sketch_size:
                points_by_domain = self._fit_two_scales(spread, means, points_by_domain)
            else:
                self.scale.fill_(spread * self._inverse_spread(means, points_by_domain))
        return [self(points) for points in points_by_domain]

    def _fit_two_scales(self, spread: float, means: Tensor, points_by_domain: Sequence[Tensor]) -> list[Tensor]:
        """The sketch's columns get `proto_sketch` times the spread of Φ's, and all together get `spread`."""
        embedding_columns = slice(self.embedding_size)
        sketch_columns = slice(self.embedding_size, None)
        sketch_weight = self.settings.proto_sketch
        shrunk = with_less_noise(points_by_domain, means, embedding_columns, self.settings.proto_redraw)
        weighted_width = self.embedding_size + sketch_weight**2 * self.sketch_size
        unit_spread = spread * (len(self.centre) / weighted_width) ** 0.5
        for columns, weight in ((embedding_columns, 1), (sketch_columns, sketch_weight)):
            own_points = [points[:, columns] for points in shrunk]
            self.scale[columns] = weight * unit_spread * self._inverse_spread(means[:, columns], own_points)
        return shrunk

    def _inverse_spread(self, means: Tensor, points_by_domain: Sequence[Tensor]) -> float:
        variance = (means - means.mean(0)).square().mean()
        if self.settings.proto_redraw and len(means) > 1:
            # Training sees redrawn prototypes. Where the domains are alike, their noise is most of the spread.
            variance += variance_within(points_by_domain) / self.settings.proto_redraw
        spread = float(variance.sqrt())
        if spread <= 1e-6 * means.abs().max():
            # With no spread, as with one domain, training cannot learn what a prototype means. It stays zero.
            return 0
        return 1 / spread
