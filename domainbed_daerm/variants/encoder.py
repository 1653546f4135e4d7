"""Our changes to the prototypes: a sketch of the inputs beside Φ, a common scale, and redrawing them in each step."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..algorithm.encoder import Task
from ..core.seeding import seeded
from ..data.feed import Batch
from ..networks.choice import is_pretrained
from ..paper.daerm import PrototypeEncoder, means_of
from ..settings.declared import Settings

_MOST_COLUMNS = 64
_MOST_PIXELS_A_SIDE = 14
# Beside a sketch, a redraw may add this much variance to Φ's columns, as a share of their variance between domains.
_MOST_NOISE = 0.1


class DomainEncoder(PrototypeEncoder):
    """With the paper's settings there is no `sketch`, there are no `redraws`, and `standardiser` changes nothing."""

    takes_sketch = True
    takes_raw_inputs = True

    def __init__(self, make_backbone: Callable[[Settings], nn.Module], task: Task, settings: Settings) -> None:
        if (
            settings.proto_on_inputs
            and self.takes_raw_inputs
            and not is_pretrained(task.input_shape, settings.backbone)
        ):
            make_backbone = functools.partial(_raw_inputs, task.input_shape)
        super().__init__(make_backbone, task, settings)
        self.sketch = Sketch(task.input_shape) if self.takes_sketch and settings.proto_sketch > 0 else None
        sketch_size = self.sketch.size if self.sketch else 0
        self.width = self.size + sketch_size
        self.prototypes = torch.zeros(task.num_domains, self.width)
        self.standardiser = Standardiser(self.size, sketch_size, settings)
        self.redraws = Redraws(task.num_domains, settings.proto_points, self.width) if settings.proto_redraw else None

    def make_embedding(self) -> tuple[nn.Sequential, int]:
        """A Φ that is never trained keeps distances."""
        embedding, size = super().make_embedding()
        if self.settings.proto_steps == 0:
            nn.init.orthogonal_(embedding.get_parameter("1.weight"))
        return embedding, size

    def embedded(self, x: Tensor) -> Tensor:
        """Φ(x), and then any sketch of x."""
        embedded = super().embedded(x)
        return torch.cat([embedded, self.sketch(x)], 1) if self.sketch else embedded

    def set_prototypes(self, points_by_domain: Sequence[Tensor]) -> None:
        """This also fixes their scale, and the points from which they are redrawn."""
        super().set_prototypes(points_by_domain)
        standardised_points = self.standardiser.fit(means_of(points_by_domain), points_by_domain)
        if self.redraws is not None:
            self.redraws.keep(standardised_points)

    def as_input(self, prototypes: Tensor) -> Tensor:
        """The standardised prototypes."""
        return self.standardiser(prototypes)

    def for_step(self, batch: Batch) -> Tensor:
        """A blended group of rows gets w · μ(own) + (1 - w) · μ(partner).

        Otherwise the network would be trained only at the training domains' own prototypes, and never between them.
        """
        prototypes = super().for_step(batch) if self.redraws is None else self.redraws(batch.domains, batch.redraw)
        if batch.is_blended:
            prototypes = torch.lerp(prototypes[batch.partners], prototypes, batch.weights.to(prototypes.dtype)[:, None])
        if batch.has_prototype is None:
            return prototypes
        return torch.where(batch.has_prototype[:, None], prototypes, self.as_input(self.prototypes.mean(0)))


def _raw_inputs(shape: tuple[int, ...], settings: Settings) -> nn.Module:
    return RawInputs(shape)


class RawInputs(nn.Sequential):
    """Stands in for a backbone (`proto_on_inputs`): a vector as it is, or an image averaged down to 14x14."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        sides = [min(side, _MOST_PIXELS_A_SIDE) for side in shape[1:]]
        if sides:
            super().__init__(nn.AdaptiveAvgPool2d((sides[0], sides[1])), nn.Flatten())
        else:
            super().__init__(nn.Flatten())
        self.n_outputs = shape[0] * math.prod(sides)


class Sketch(nn.Sequential):
    """An orthogonal projection of the raw inputs onto `size` columns. It is the same in every job.

    A Φ that is trained from scratch keeps only what tells the training domains apart, and so may put a new domain
    beside the wrong ones. A fixed projection keeps similar domains close.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        raw = RawInputs(shape)
        size = min(raw.n_outputs, _MOST_COLUMNS)
        with seeded(0):
            projection = nn.Linear(raw.n_outputs, size, bias=False)
            nn.init.orthogonal_(projection.weight)
        super().__init__(raw, projection.requires_grad_(False))
        self.size = size


class Standardiser(nn.Module):
    """`(prototype - centre) * scale`. With the paper's settings the centre stays 0 and the scale 1.

    The prototypes of a Φ that is trained from scratch are so small that the classifier would not notice them.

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


class Redraws(nn.Module):
    """Keeps single standardised embeddings of each training domain, to rebuild its prototype from a few.

    A prototype that comes from a small support, or from one that lacks some classes, is then noise that the network
    knows. Without redraws it would look like a far domain.
    """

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
