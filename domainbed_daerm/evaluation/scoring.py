"""Adapting to a site and scoring it, with the metrics."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..core.ranks import current_ranks
from ..data.dataset import Domain
from ..data.feed import Support

# The metrics of one set of predictions, which are tallied a batch at a time.

_TOP = 5


class Scores:
    """Tallies predictions on their device, so that the host need not wait for each batch.

    A row with several labels is right if any of them is predicted, and counts for each of its classes.

    Parameters
    ----------
    classes : int
        The number of classes in the data. It may exceed the model's; the rows of further classes count as wrong.
    keeps_probabilities : bool
        Whether to keep every row's probabilities, which `auroc` needs.
    """

    def __init__(self, classes: int, keeps_probabilities: bool = False) -> None:
        self.classes = classes
        self.keeps_probabilities = keeps_probabilities
        # Each sum moves to the predictions' device when the first batch is added.
        self._totals = torch.zeros(5, dtype=torch.float64)  # rows, right, right in the top 5, rows with a loss, loss
        self._by_class = torch.zeros(2, classes, dtype=torch.float64)  # rows, right
        self._kept = [torch.zeros(0, 2, classes)]  # for each row and class: the log odds, and whether it is a label

    def add(self, logits: Tensor, labels: Tensor) -> None:
        """Tally a batch. `labels` has the shape (rows,), or (rows, k) padded with -1."""
        labels = labels.to(logits.device).view(len(labels), -1)
        is_label = (labels[:, :, None] == torch.arange(self.classes, device=logits.device)).any(1)  # (rows, classes)
        # Of equal logits, argmax takes the one that DomainBed takes.
        is_right = is_label.gather(1, logits.argmax(1, keepdim=True))[:, 0]
        top = logits.topk(min(_TOP, logits.shape[1])).indices
        is_in_top = is_label.gather(1, top).any(1) | is_right

        log_probabilities = logits.double().log_softmax(1)
        is_known_label = is_label[:, : logits.shape[1]]
        known_labels = is_known_label.sum(1)
        losses = -log_probabilities.masked_fill(~is_known_label, 0).sum(1) / known_labels.clamp(min=1)

        by_row = [torch.ones_like(is_right), is_right, is_in_top, known_labels > 0, losses]
        self._totals = self._totals.to(logits.device) + torch.stack([part.double() for part in by_row]).sum(1)
        by_class = torch.stack([is_label.sum(0), (is_label & is_right[:, None]).sum(0)])
        self._by_class = self._by_class.to(logits.device) + by_class
        if self.keeps_probabilities:
            self._kept.append(torch.stack([_log_odds(log_probabilities, self.classes), is_label.float()], 1).cpu())

    def combine(self) -> None:
        """Add the rows that the other processes have tallied. Every process must call this, after its last batch."""
        ranks = current_ranks()
        self._totals = ranks.total(self._totals).cpu()
        self._by_class = ranks.total(self._by_class).cpu()
        if self.keeps_probabilities:
            own = torch.cat(self._kept)
            own_count = torch.zeros(ranks.size, dtype=torch.long)
            own_count[ranks.rank] = len(own)
            counts = ranks.total(own_count)
            start = int(counts[: ranks.rank].sum())
            rows = own.new_zeros(int(counts.sum()), *own.shape[1:])
            rows[start : start + len(own)] = own
            self._kept = [ranks.total(rows)]

    @classmethod
    def pooled(cls, parts: list["Scores"]) -> "Scores":
        """The scores of the rows of all parts together."""
        whole = cls(parts[0].classes, parts[0].keeps_probabilities)
        for part in parts:
            whole._totals = whole._totals + part._totals
            whole._by_class = whole._by_class + part._by_class
            whole._kept += part._kept
        return whole

    @property
    def count(self) -> int:
        """The number of rows."""
        return int(self._totals[0])

    @property
    def accuracy(self) -> float:
        """The share of rows whose most likely class is right."""
        return float(self._totals[1] / self._totals[0])

    @property
    def top5(self) -> float:
        """The share of rows with a right class among their five most likely."""
        return float(self._totals[2] / self._totals[0])

    @property
    def log_loss(self) -> float:
        """The mean of -ln p(label), over the rows whose class the model has."""
        return float(self._totals[4] / self._totals[3])

    @property
    def class_counts(self) -> np.ndarray:
        """The number of rows of each class."""
        return self._by_class[0].long().numpy()

    @property
    def class_accuracies(self) -> np.ndarray:
        """The accuracy on each class, which is its recall. It is NaN for a class without rows."""
        return (self._by_class[1] / self._by_class[0]).numpy()

    @property
    def balanced(self) -> float:
        """The mean recall of the classes that are present."""
        return float(np.nanmean(self.class_accuracies))

    @property
    def auroc(self) -> float:
        """The area under the ROC curve of each present class against the rest, averaged. With one class it is NaN."""
        log_odds, is_label = torch.cat(self._kept).numpy().transpose(1, 2, 0)
        areas = [_area(scores, labels == 1) for scores, labels in zip(log_odds, is_label) if 0 < labels.mean() < 1]
        return float(np.mean(areas)) if areas else math.nan

    @property
    def imbalance(self) -> float:
        """How many times as many rows the commonest class has as the rarest one that is present."""
        counts = self.class_counts
        return float(counts.max() / counts[counts > 0].min())

    def value(self, metric: str) -> float:
        """The metric of this name: one that `--metric` takes, "top5" or "log_loss"."""
        return getattr(self, metric)


def mean_over_sites(sites: Sequence[Scores], metric: str) -> float:
    """One metric of several sites, in which each site has the same weight.

    Where every site has every class, this is the mean of the sites' values. A site with one class has no AUROC, and is
    left out of that mean. For the balanced accuracy, each class's recall is averaged over the sites that have the
    class. Otherwise a model that never finds a rare class would score 100% on all sites that lack it.
    """
    if metric == "balanced":
        recalls = np.ma.masked_invalid([site.class_accuracies for site in sites])  # (sites, classes)
        return float(recalls.mean(axis=0).mean())
    values = [site.value(metric) for site in sites]
    defined = [value for value in values if not math.isnan(value)]
    return float(np.mean(defined)) if defined else math.nan


def validation_score(sites: Sequence[Scores], metric: str) -> float:
    """The metric of several sites by which a checkpoint is selected. But for the AUROC, it is `mean_over_sites`.

    The AUROC of a site with one row of its rarer class can swing from 0 to 1 on that row, and would decide the choice
    alone. So each site's AUROC is weighted by its number of rows outside its commonest class.
    """
    if metric != "auroc":
        return mean_over_sites(sites, metric)
    defined = [site for site in sites if not math.isnan(site.auroc)]
    if not defined:
        return math.nan
    weights = [site.class_counts.sum() - site.class_counts.max() for site in defined]
    return float(np.average([site.auroc for site in defined], weights=weights))


def _log_odds(log_probabilities: Tensor, classes: int) -> Tensor:
    """ln(p / (1 - p)) ranks rows as p does, but does not round to a tie near 1. It is 0 for the classes it lacks."""
    log_rest = torch.log1p(-log_probabilities.exp())
    # For the most likely class, 1 - p would cancel. The sum of the others does not.
    most_likely = log_probabilities.argmax(1, keepdim=True)
    others = log_probabilities.scatter(1, most_likely, -math.inf).logsumexp(1, keepdim=True)
    log_odds = log_probabilities - log_rest.scatter(1, most_likely, others)
    return torch.nn.functional.pad(log_odds.float(), (0, classes - log_odds.shape[1]))


def _area(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """The chance that a positive row scores above a negative one, where a tie counts half."""
    negatives = np.sort(scores[~is_positive])
    below = np.searchsorted(negatives, scores[is_positive], side="left")
    below_or_equal = np.searchsorted(negatives, scores[is_positive], side="right")
    return float((below + below_or_equal).mean() / (2 * len(negatives)))


# Adapt to a site and score it. Training, `evaluate`, `consistency` and the benchmarks all do that here.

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
    """Pair the batches of a domain's inputs, which come in order and may have any size, with their labels."""
    labels = torch.from_numpy(domain.labels.astype(np.int64))
    start = 0
    for x in batches:
        yield x, labels[start : start + len(x)]
        start += len(x)
