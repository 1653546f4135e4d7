"""The paper's consistency experiment: accuracy against the number of prototype points."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..core.devices import device_of
from ..core.errors import DaermError
from ..core.progress import progress
from ..data.feeding.feed import Feed
from ..data.feeding.support import Frozen, Support
from ..data.inputs import Inputs
from ..method.predictor import Predictor
from ..model import Model

POINTS = (1, 2, 5, 10, 20, 50, 100, 250, 500, 1000, 2000)


@dataclass(frozen=True)
class HeldOut:
    """`support` builds prototypes. `scored` yields (inputs, labels) that are not in it."""

    name: str
    support: Inputs
    scored: Iterable[tuple[Tensor, Tensor]]


@dataclass
class Sample(Support):
    """Some `rows` of a pool, which goes through each network only once."""

    pool: Support
    rows: np.ndarray

    def __iter__(self) -> Iterator[Tensor]:
        return iter(torch.cat([*self.pool])[self.rows].split(64))

    def through(self, network: Frozen) -> Iterable[Tensor]:
        return [torch.cat([*self.pool.through(network)])[self.rows]]


@torch.no_grad()
def consistency(model: Model, domains: list[HeldOut], repeats: int) -> pd.DataFrame:
    """By domain and size: mean `accuracy` in percent over random supports, its `spread`, and the error `radius`."""
    device, rng, rows = device_of(model), np.random.default_rng(0), []
    calibration = model.trained.calibration
    most = POINTS[-1] if calibration is None else model.trained.settings.proto_points
    moves_backbone = calibration is not None and bool(calibration.reference.any())
    for domain in progress(domains, "Domains"):
        pool, count = Feed([domain.support], device).support(0, most), min(len(domain.support), most)
        whole = model.trained.adapt(pool)
        if whole.prototype is None:
            raise DaermError(f"{model.algorithm} has no prototypes. Give a run of an adaptive algorithm.")
        # Unless adapting changes the backbone, that runs once, and only the layers after it for each support.
        scored = [(x if moves_backbone else whole.network.featurizer(x.to(device)), y) for x, y in domain.scored]
        labels = torch.cat([y for _, y in scored]).to(device)

        def logits(p: Predictor, scored: list[tuple[Tensor, Tensor]] = scored) -> Tensor:
            return torch.cat(
                [p(x.to(device)) if moves_backbone else p.network.head(x, p.standardised)[1] for x, _ in scored]
            )

        for size in [*(size for size in POINTS if size < count), count]:
            samples = (Sample(pool, rng.choice(count, size, replace=False)) for _ in range(repeats))
            adapted = [model.trained.adapt(sample) for sample in samples]
            guesses = (logits(p).argmax(1, keepdim=True) for p in adapted)
            scores = [100 * (guess == labels.view(len(labels), -1)).any(1).double().mean().item() for guess in guesses]
            radius = np.mean([p.prototype.radius() for p in adapted if p.prototype])
            rows.append((domain.name, size, np.mean(scores), np.std(scores), radius))
    return pd.DataFrame(rows, columns=["domain", "points", "accuracy", "spread", "radius"])
