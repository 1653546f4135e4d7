"""Adapt to a site and score it. Training, `evaluate`, `consistency` and the benchmarks all do that here."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..data.domains import Domain
from ..data.feeding.support import Support
from ..data.inputs import BATCH
from .metrics import Scores

Predict = Callable[[Tensor], Tensor]  # from a batch of inputs to their logits
Adapt = Callable[[Support], Predict]
LabelledBatches = Iterable[tuple[Tensor, Tensor]]
Name = TypeVar("Name", bound=Hashable)


@dataclass(frozen=True)
class Site:
    """One domain as it is scored. Only `support` reaches a method, so no label can."""

    support: Support
    splits: Mapping[str, LabelledBatches]  # each is read once, in this order


@torch.no_grad()
def score_site(
    methods: Mapping[Name, Adapt],
    site: Site,
    classes: int,
    *,
    with_auroc: bool = False,
) -> dict[Name, dict[str, Scores]]:
    """Adapt each method to the site's support once, and score it on each of the site's splits.

    Parameters
    ----------
    methods : mapping
        Each value takes a support and gives the function that predicts, as `Algorithm.adapt` does.
    site : Site
    classes : int
        The number of classes in the data.
    with_auroc : bool
        Whether the scores are to have `auroc`, for which they keep every row's probabilities.

    Returns
    -------
    dict
        The scores by method, and then by split.
    """
    predictors = {name: adapt(site.support) for name, adapt in methods.items()}
    scores = {name: {split: Scores(classes, with_auroc) for split in site.splits} for name in methods}
    for split, batches in site.splits.items():
        for x, labels in batches:
            for name, predict in predictors.items():
                scores[name][split].add(predict(x), labels)
        for name in methods:
            scores[name][split].combine()
    return scores


def with_labels(batches: Iterable[Tensor], domain: Domain) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair the batches of a domain's inputs, which have the usual size, with their labels."""
    labels = torch.from_numpy(domain.labels.astype(np.int64))
    return zip(batches, labels.split(BATCH))
