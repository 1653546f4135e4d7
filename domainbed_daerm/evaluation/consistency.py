"""The paper's consistency experiment: accuracy against the number of prototype points."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..algorithm.predicting import BoundNetwork, Predictor
from ..core.devices import device_of
from ..core.errors import DaermError
from ..core.progress import progress
from ..data.feed import Feed, Frozen, Support
from ..data.inputs import BATCH, Inputs
from ..variants.erm import ERM
from .scoring import LabelledBatches, Predict, Site, score_site

POINTS = (1, 2, 5, 10, 20, 50, 100, 250, 500, 1000, 2000)


@dataclass(frozen=True)
class HeldOut:
    """A test domain. `scored` yields batches of inputs and labels that are not in `support`."""

    name: str
    support: Inputs
    scored: LabelledBatches


class Sample(Support):
    """Some rows of a larger support, which goes through Φ only once for all of its samples."""

    def __init__(self, pool: Support, rows: np.ndarray) -> None:
        self.pool = pool
        self.rows = rows
        self.position = None

    def __iter__(self) -> Iterator[Tensor]:
        return iter(torch.cat(list(self.pool))[self.rows].split(BATCH))

    def through(self, network: Frozen) -> Iterable[Tensor]:
        """See `Support.through`."""
        return [torch.cat(list(self.pool.through(network)))[self.rows]]


@torch.no_grad()
def consistency(algorithm: ERM, domains: list[HeldOut], repeats: int) -> pd.DataFrame:
    """Score each domain with `repeats` random supports of each size.

    Returns
    -------
    pandas.DataFrame
        For each `domain` and number of `points`: the mean `accuracy` in percent, its standard deviation `spread`, and
        the mean error `radius` of the prototypes. With 0 points, nothing is adapted. The whole pool is one support,
        and so has no spread.
    """
    rng = np.random.default_rng(0)
    rows = []
    for domain in progress(domains, "Domains"):
        experiment = _Experiment(algorithm, domain)
        rows.append((domain.name, 0, experiment.unadapted_accuracy, np.nan, np.nan))
        for size in [size for size in POINTS if size < experiment.pool_size]:
            trials = [experiment.run(rng.choice(experiment.pool_size, size, replace=False)) for _ in range(repeats)]
            accuracies, radii = np.array(trials).T
            rows.append((domain.name, size, accuracies.mean(), accuracies.std(), radii.mean()))
        accuracy, radius = experiment.run(np.arange(experiment.pool_size))
        rows.append((domain.name, experiment.pool_size, accuracy, np.nan, radius))
    return pd.DataFrame(rows, columns=["domain", "points", "accuracy", "spread", "radius"])


class _Experiment:
    def __init__(self, algorithm: ERM, domain: HeldOut) -> None:
        self.algorithm = algorithm
        self.device = device_of(algorithm.network)
        is_calibrated = algorithm.settings.calibrate != "none"
        most_points = algorithm.settings.proto_points if is_calibrated else POINTS[-1]
        self.pool = Feed([domain.support], self.device).support(0, most_points)
        self.pool_size = min(len(domain.support), most_points)
        if algorithm.condition(self.pool).code.prototype is None:
            raise DaermError(f"{algorithm.name} has no prototypes. Give a run of an adaptive algorithm.")
        # Unless adapting changes the backbone, that runs once, and only the layers after it run for each support.
        self.scores_features = _has_same_backbone(algorithm.adapt(self.pool), algorithm)
        self.scored = list(domain.scored)
        site = Site(self.pool, {"in": ((x.to(self.device), y) for x, y in self.scored)})
        scores = score_site({"unadapted": lambda _: algorithm.unadapted()}, site, algorithm.num_classes)
        self.unadapted_accuracy = 100 * scores["unadapted"]["in"].accuracy
        if self.scores_features:
            self.scored = [(algorithm.network.featurizer(x.to(self.device)), y) for x, y in self.scored]

    def run(self, rows: np.ndarray) -> tuple[float, float]:
        """The accuracy in percent and the prototype's error radius, with these rows of the pool as the support."""
        support = Sample(self.pool, rows)
        site = Site(support, {"in": ((x.to(self.device), y) for x, y in self.scored)})
        scores = score_site({"adapted": self._adapt}, site, self.algorithm.num_classes)
        prototype = self.algorithm.condition(support).code.prototype
        assert prototype is not None
        return 100 * scores["adapted"]["in"].accuracy, prototype.radius()

    def _adapt(self, support: Support) -> Predict:
        adapted = self.algorithm.adapt(support)
        if not self.scores_features:
            return adapted
        assert isinstance(adapted, Predictor) and isinstance(adapted.module, BoundNetwork)
        bound = adapted.module
        return lambda features: bound.network.after_backbone(features, bound.prototype)[1]


def _has_same_backbone(adapted: Predict, algorithm: ERM) -> bool:
    """Whether the inputs go straight into a backbone that has the very tensors of the trained one."""
    if not isinstance(adapted, Predictor) or not isinstance(adapted.module, BoundNetwork):
        return False
    own_tensors = adapted.module.network.featurizer.state_dict(keep_vars=True).values()
    trained_tensors = algorithm.network.featurizer.state_dict(keep_vars=True).values()
    return all(own is trained for own, trained in zip(own_tensors, trained_tensors))
