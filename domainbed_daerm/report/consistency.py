"""The paper's consistency experiment (its Table 2): accuracy against the number of prototype points."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..method.errors import DaermError
from ..method.progress import progress
from ..method.prototypes import Prototype
from ..method.sampling import Inputs, in_batches
from ..model import Model

POINTS = (1, 2, 5, 10, 20, 50, 100, 250, 500, 1000, 2000)


@dataclass(frozen=True)
class HeldOut:
    """`support` builds prototypes. `scored` yields (inputs, labels) that are not in it."""

    name: str
    support: Inputs
    scored: Iterable[tuple[Tensor, Tensor]]


@torch.no_grad()
def consistency(model: Model, domains: list[HeldOut], repeats: int) -> pd.DataFrame:
    """By domain and size: mean `accuracy` in percent over random supports, its `spread`, and the error `radius`."""
    encoder, network = model.encoder, model.network
    if encoder is None:
        raise DaermError(f"{model.algorithm} has no prototypes. Give a run of DAERM, DAMMD, DACORAL or DAERMPlus.")
    backbone, device, rng, rows = network.featurizer, encoder.centre.device, np.random.default_rng(0), []
    network.featurizer = nn.Identity()  # each backbone runs once; only the layers after them run per support
    try:
        for domain in progress(domains, "Domains"):
            available = np.arange(min(len(domain.support), POINTS[-1]))
            with encoder.on_device():
                embedded = torch.cat([encoder.embed(x) for x in in_batches(domain.support, available, 0)])
            features, labels = map(torch.cat, zip(*((backbone(x.to(device)), y.to(device)) for x, y in domain.scored)))
            for size in [*(size for size in POINTS if size < len(embedded)), len(embedded)]:
                supports = (rng.choice(len(embedded), size, replace=False) for _ in range(repeats))
                prototypes = [Prototype.of([embedded[support]]) for support in supports]
                guesses = (network(features, encoder.code(p.mean))[1].argmax(1, keepdim=True) for p in prototypes)
                scores = [
                    100 * (guess == labels.view(len(labels), -1)).any(1).double().mean().item() for guess in guesses
                ]
                rows.append(
                    (domain.name, size, np.mean(scores), np.std(scores), np.mean([p.radius() for p in prototypes]))
                )
    finally:
        network.featurizer = backbone
    return pd.DataFrame(rows, columns=["domain", "points", "accuracy", "spread", "radius"])
