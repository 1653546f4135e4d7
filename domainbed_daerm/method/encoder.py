"""The embedding Φ, and everything that phase 1 leaves for the main phase."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..core.devices import at_least_float32
from ..core.seeding import seeded
from ..data.feeding.feed import Feed
from ..networks.choice import is_pretrained, width_of
from ..networks.fast.forward import release_recordings
from ..networks.stepper import precision
from ..settings.declared import Settings
from .prototypes import Prototype

_SKETCH_SIZE = 64
_REDRAW_NOISE = 0.1  # beside a sketch, the most variance that a redraw adds to Φ, against that between domains


class _RawInputs(nn.Sequential):
    """Stands in for a backbone: a vector as it is, or an image averaged down to 14x14."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        sides = [min(side, 14) for side in shape[1:]]
        super().__init__(*([nn.AdaptiveAvgPool2d((sides[0], sides[1]))] if sides else []), nn.Flatten())
        self.n_outputs = shape[0] * math.prod(sides)


class _Sketch(nn.Sequential):
    """A fixed projection of the inputs. A Φ that was trained from scratch keeps only what tells the training domains
    apart, and so may put a new domain beside the wrong ones. This keeps similar domains close.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        raw = _RawInputs(shape)
        with seeded(0):
            projection = nn.Linear(raw.n_outputs, min(raw.n_outputs, _SKETCH_SIZE), bias=False)
            nn.init.orthogonal_(projection.weight)
        super().__init__(raw, projection.requires_grad_(False))
        self.size = projection.out_features


class DomainEncoder(nn.Module):
    """Φ, the training domains' prototypes, and the standardisation that they fix. `width` is `size` with a sketch's."""

    prototypes: Tensor  # (training domains, width), by position among the training domains
    centre: Tensor
    scale: Tensor
    points: Tensor  # (training domains, proto_points, width): single inputs' standardised embeddings, if redrawn
    counts: Tensor
    stand_in: Tensor  # the position of the training domain whose prototype new domains get in place of their own

    def __init__(
        self, backbone: Callable[[Settings], nn.Module], shape: tuple[int, ...], domains: int, settings: Settings
    ):
        super().__init__()
        # Dropout is one of the searched settings, and all draws of a sweep are to share one Φ.
        self.settings = dataclasses.replace(settings, resnet_dropout=0.0, mlp_dropout=0.0)
        self._backbone, self._shape = backbone, shape
        self.embedding, self.size = self.build(seed=0)
        self.embedding.eval()
        is_sketched = settings.proto_sketch > 0 and settings.proto_source in ("prototype", "random")
        self.sketch = _Sketch(shape) if is_sketched else None
        self.width = self.size + (self.sketch.size if self.sketch else 0)
        stored_points = settings.proto_points * (settings.proto_redraw > 0)
        self.register_buffer("prototypes", torch.zeros(domains, self.width))
        self.register_buffer("centre", torch.zeros(self.width))
        self.register_buffer("scale", torch.ones(self.width if self.sketch else ()))
        self.register_buffer("points", torch.zeros(domains, stored_points, self.width))
        self.register_buffer("counts", torch.zeros(domains, dtype=torch.long))
        if settings.proto_source == "random":
            self.register_buffer("stand_in", torch.zeros((), dtype=torch.long))

    def build(self, seed: int) -> tuple[nn.Sequential, int]:
        """A new Φ, a backbone and a projection, and the size of its output."""
        with seeded(seed):
            if self.settings.proto_source == "mean":  # the pooled features themselves
                backbone = self._backbone(self.settings)
                return nn.Sequential(backbone), width_of(backbone)
            raw = self.settings.proto_on_inputs and not is_pretrained(self._shape, self.settings.backbone)
            backbone = _RawInputs(self._shape) if raw else self._backbone(self.settings)
            size = self.settings.proto_dim or max(width_of(backbone) // 4, 1)
            projection = nn.Linear(width_of(backbone), size)
            if self.settings.proto_steps == 0:
                nn.init.orthogonal_(projection.weight)  # never trained, so let it keep distances
            return nn.Sequential(backbone, projection), size

    def train(self, mode: bool = True) -> "DomainEncoder":
        return self  # Φ stays in eval mode, whatever the caller does to the whole algorithm

    @contextmanager
    def learning(self) -> Iterator[nn.Module]:
        self.embedding.train()
        try:
            yield self.embedding
        finally:
            release_recordings(self.embedding.eval())

    @torch.no_grad()
    def embed(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Φ of each batch. Between uses, Φ takes no GPU memory."""
        self.embedding.to(self.centre.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        try:
            for x in batches:
                with precision(self.settings, self.centre.device):
                    embedded = at_least_float32(self.embedding(x := x.to(self.centre)))
                yield torch.cat([embedded, self.sketch(x)], 1) if self.sketch else embedded
        finally:
            release_recordings(self.embedding.cpu())

    def embed_domains(self, feed: Feed) -> list[Tensor]:
        """Φ of `proto_points` inputs of each training domain."""
        positions = feed.progress(range(len(feed.sources)), "Prototypes", leave=False)
        return [torch.cat([*feed.support(p, self.settings.proto_points).through(self.embed)]) for p in positions]

    def set_prototypes(self, embedded: Sequence[Tensor]) -> None:
        """Fix the training prototypes and the standardisation, from each training domain's embeddings."""
        means = torch.stack([Prototype.of([points]).mean for points in embedded])
        self.prototypes.copy_(means)
        if self.settings.spread is not None:
            self.centre.copy_(means.mean(0))
            if self.sketch is None:
                self.scale.fill_(self.settings.spread * self._inverse_spread(means, embedded))
            else:
                embedded, weight = self._steadied(means, embedded), self.settings.proto_sketch
                spread = self.settings.spread * (self.width / (self.size + weight**2 * self.sketch.size)) ** 0.5
                for part, share in ((slice(self.size), 1), (slice(self.size, None), weight)):
                    columns = [points[:, part] for points in embedded]
                    self.scale[part] = share * spread * self._inverse_spread(means[:, part], columns)
        for position, points in enumerate(embedded):
            self.counts[position] = len(points)
            if self.settings.proto_redraw:
                self.points[position, : len(points)] = self.standardise(points)

    def _steadied(self, means: Tensor, embedded: Sequence[Tensor]) -> list[Tensor]:
        """Drawn towards their means in Φ's columns, so that a faint difference between domains survives a redraw."""
        own, kept = slice(self.size), torch.ones_like(means[0])
        noise = torch.stack([points[:, own].var(0, unbiased=False).mean() for points in embedded]).mean()
        allowed = _REDRAW_NOISE * self.settings.proto_redraw * means[:, own].var(0, unbiased=False).mean()
        kept[own] = (allowed / noise).sqrt() if noise > allowed else 1
        return [torch.lerp(mean.to(points), points, kept.to(points)) for mean, points in zip(means, embedded)]

    def _inverse_spread(self, means: Tensor, embedded: Sequence[Tensor]) -> float:
        variance = (means - means.mean(0)).square().mean()
        if self.settings.proto_redraw and len(means) > 1:
            # Training sees redrawn prototypes. Where domains are alike, their noise is most of the spread.
            noise = torch.stack([points.var(0, unbiased=False).mean() for points in embedded]).mean()
            variance += noise / self.settings.proto_redraw
        # With no spread, as with one domain, training cannot learn what a prototype means: it stays zero.
        return 1 / spread if (spread := float(variance.sqrt())) > 1e-6 * means.abs().max() else 0

    def standardise(self, prototype: Tensor) -> Tensor:
        return (prototype.to(self.centre) - self.centre) * self.scale

    def for_step(self, positions: Tensor, redraw: Tensor) -> Tensor:
        """These training domains' standardised prototypes, rebuilt from a few points if `redraw` has any."""
        if redraw.numel() == 0:
            return self.standardise(self.prototypes[positions])
        return self.points[positions[:, None], (redraw * self.counts[positions, None]).long()].mean(1)
