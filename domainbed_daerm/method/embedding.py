"""The embedding Φ, and everything that phase 1 leaves for the main phase."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from .errors import DaermError
from .networks import device_of, width_of
from .optimisation import at_least_float32, precision
from .progress import progress
from .prototypes import Prototype
from .ranks import Ranks
from .sampling import Inputs, in_batches, seeded
from .settings import Settings, is_small

# Raise this whenever the same data and settings would give another Φ, so that cached ones go unused.
_RECIPE = 1
_PHASE_ONE_SETTINGS = (
    *("proto_steps", "proto_domains", "proto_batch_size", "proto_support_frac", "proto_lr", "proto_weight_decay"),
    *("proto_points", "proto_mixup", "bf16", "torch_compile", "optimizer", "momentum", "lr_schedule", "warmup_frac"),
)


class _RawInputs(nn.Sequential):
    """Stands in for a backbone: a vector as it is, or an image averaged down to 14x14."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        sides = [min(side, 14) for side in shape[1:]]
        super().__init__(*([nn.AdaptiveAvgPool2d((sides[0], sides[1]))] if sides else []), nn.Flatten())
        self.n_outputs = shape[0] * math.prod(sides)


class DomainEncoder(nn.Module):
    """Φ, the training domains' prototypes, and the standardisation that turns a prototype into a code."""

    prototypes: Tensor  # (training domains, size), by position among the training domains
    centre: Tensor
    scale: Tensor
    points: Tensor  # (training domains, proto_points, size): the codes of single inputs, if redrawn
    counts: Tensor

    def __init__(
        self, backbone: Callable[[Settings], nn.Module], shape: tuple[int, ...], domains: int, settings: Settings
    ):
        super().__init__()
        # Dropout is one of the searched settings, and all draws of a sweep are to share one Φ.
        self.settings = dataclasses.replace(settings, resnet_dropout=0.0, mlp_dropout=0.0)
        self._backbone, self._shape = backbone, shape
        self.embedding, self.size = self._build(seed=0)
        self.embedding.eval()
        self.register_buffer("prototypes", torch.zeros(domains, self.size))
        self.register_buffer("centre", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer(
            "points", torch.zeros(domains, settings.proto_points * (settings.proto_redraw > 0), self.size)
        )
        self.register_buffer("counts", torch.zeros(domains, dtype=torch.long))

    def _build(self, seed: int) -> tuple[nn.Sequential, int]:
        with seeded(seed):
            from_scratch = is_small(self._shape) and self.settings.backbone is None
            raw = self.settings.proto_on_inputs and from_scratch
            backbone = _RawInputs(self._shape) if raw else self._backbone(self.settings)
            size = self.settings.proto_dim or max(width_of(backbone) // 4, 1)
            projection = nn.Linear(width_of(backbone), size)
            if self.settings.proto_steps == 0:
                nn.init.orthogonal_(projection.weight)  # never trained, so let it keep distances
            return nn.Sequential(backbone, projection), size

    def train(self, mode: bool = True) -> "DomainEncoder":
        return self  # Φ stays in eval mode, whatever the caller does to the whole algorithm

    def key(self, digests: Sequence[str]) -> str:
        """A hash of the training inputs, the settings of phase 1 and the backbone's first weights. It seeds phase 1."""
        settings = [getattr(self.settings, name) for name in _PHASE_ONE_SETTINGS]
        key = hashlib.sha256(json.dumps([_RECIPE, list(digests), settings, self.size]).encode())
        for tensor in self.embedding[0].state_dict().values():
            key.update(tensor.cpu().contiguous().numpy().tobytes())
        return key.hexdigest()

    def cache_key(self, key: str) -> str:
        """`key`, and all else that could tell a cached Φ from the one that this job would compute, even by rounding."""
        with self.learning():  # shows which batch norms are frozen
            layers = [(type(layer).__name__, layer.extra_repr(), layer.training) for layer in self.embedding.modules()]
        trained = [parameter.requires_grad for parameter in self.embedding.parameters()]
        unit = torch.cuda.get_device_name(self.centre.device) if self.centre.is_cuda else torch.get_num_threads()
        parts = [key, self.settings.backbone, layers, trained, torch.__version__, unit]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def reinitialise(self, seed: int) -> None:
        """Draw the untrained layers of Φ afresh."""
        self.embedding.load_state_dict(self._build(seed)[0].state_dict())

    @contextmanager
    def learning(self) -> Iterator[nn.Module]:
        self.embedding.train()
        try:
            yield self.embedding
        finally:
            self.embedding.eval()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Bring Φ to the classifier's device for a while. Between uses it takes no GPU memory."""
        self.embedding.to(self.centre.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        try:
            yield
        finally:
            self.embedding.cpu()

    @torch.no_grad()
    def embed(self, x: Tensor) -> Tensor:
        with precision(self.settings, device_of(self.embedding)):
            return at_least_float32(self.embedding(x.to(self.centre)))

    def embed_first(self, source: Inputs, ranks: Ranks, workers: int) -> Tensor:
        """Φ of the first `proto_points` inputs. Splits are shuffled, so these are a random sample."""
        count = min(len(source), self.settings.proto_points)
        if count == 0:
            raise DaermError("A domain has no inputs to build its prototype from. Raise --holdout_fraction.")
        mine = [self.embed(x) for x in in_batches(source, np.arange(count)[ranks.share(count)], workers)]
        return ranks.gather(torch.cat([self.centre.new_zeros(0, self.size), *mine]), count)

    def embed_domains(self, sources: Sequence[Inputs], ranks: Ranks, workers: int) -> list[Tensor]:
        with self.on_device():
            shown = progress(sources, "Prototypes", show=ranks.rank == 0, leave=False)
            return [self.embed_first(source, ranks, workers).cpu() for source in shown]

    def prototype(self, batches: Iterable[Tensor]) -> Prototype:
        with self.on_device():
            return Prototype.of(map(self.embed, batches))

    def remember(self, embedded: Sequence[Tensor]) -> None:
        """Fix the training prototypes and the standardisation, from each training domain's embeddings."""
        means = torch.stack([Prototype.of([points]).mean for points in embedded])
        self.prototypes.copy_(means)
        if self.settings.proto_standardize:
            variance = (means - means.mean(0)).square().mean()
            if self.settings.proto_redraw and len(means) > 1:
                # Training sees redrawn prototypes. Where domains are alike, their noise is most of the spread.
                noise = torch.stack([points.var(0, unbiased=False).mean() for points in embedded]).mean()
                variance += noise / self.settings.proto_redraw
            spread = variance.sqrt()
            self.centre.copy_(means.mean(0))
            # With no spread, as with one domain, training cannot learn what a code means: it stays zero.
            self.scale.fill_(self.settings.proto_scale / spread if spread > 1e-6 * means.abs().max() else 0)
        for position, points in enumerate(embedded):
            self.counts[position] = len(points)
            if self.settings.proto_redraw:
                self.points[position, : len(points)] = self.code(points)

    def code(self, prototype: Tensor) -> Tensor:
        return (prototype.to(self.centre) - self.centre) * self.scale

    def training_codes(self, domains: np.ndarray, redraw: np.ndarray) -> Tensor:
        """The codes of the training domains at these positions, rebuilt from a few points if `redraw` has any."""
        positions = torch.from_numpy(domains).to(self.counts)
        if redraw.size == 0:
            return self.code(self.prototypes[positions])
        picks = (torch.from_numpy(redraw).to(self.counts.device) * self.counts[positions, None]).long()
        return self.points[positions[:, None], picks].mean(1)
