"""Rehearsing on a labelled site that the network has not seen: supports of every kind that a user may bring."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..data.feeding.support import Support
from .objective import Rehearsal
from .site import SiteInputs
from .terms import Views

_MOST_ROWS = 200  # of one support
_SCORED_ROWS = 100
_FEW_ROWS = (4, 12, 32)
_SKEW = 20  # the commonest class of a skewed support is this many times as likely to be kept as the rarest


@torch.no_grad()
def rehearse_site(
    views_of: Callable[[SiteInputs], Views],
    read: Callable[[np.ndarray], Tensor],
    labels: np.ndarray,
    rng: np.random.Generator,
    balanced: bool,
) -> Iterator[Rehearsal]:
    """One rehearsal of each kind in `objective.SHARES`.

    Parameters
    ----------
    views_of : callable
        Adapts the network to a support.
    read : callable
        Gives these rows of the site as one batch.
    labels : array
        The class of each of its rows.
    rng : numpy.random.Generator
    balanced : bool
        Whether every class is to count alike, and not every row.
    """
    rows_by_kind = _supports(labels, rng)
    everyone = rows_by_kind["whole"]
    all_inputs = [read(everyone)]
    narrow_kind = rng.choice(["half", "one"])

    def rehearsal(kind: str, views: Views, features: Tensor, rows: np.ndarray, logits_to_come: Tensor) -> Rehearsal:
        terms = views.terms(logits_to_come)
        truth = torch.as_tensor(labels[rows[:_SCORED_ROWS]]).long()
        shares = 1 / torch.bincount(truth)[truth] if balanced else torch.ones(len(truth))
        return Rehearsal(kind, terms.values(features[:_SCORED_ROWS]), terms.gates, truth, shares / shares.sum())

    for kind, rows in rows_by_kind.items():
        views = views_of(SiteInputs(Support([read(rows)]), to_come=None))
        unknown = views.logits[:0]
        if kind != "few":
            yield rehearsal(kind, views, views.features, rows, views.logits)
        if kind == "whole":
            yield rehearsal("whole, for unknown rows", views, views.features, rows, unknown)
        if kind == "few":
            yield rehearsal(kind, views, views.features_of(all_inputs), everyone, views.logits_of(all_inputs))
        if kind == narrow_kind:
            features = views.features_of(all_inputs)
            yield rehearsal("narrow, for all rows", views, features, everyone, views.logits_of(all_inputs))
            yield rehearsal("narrow, for unknown rows", views, features, everyone, unknown)


def _supports(labels: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The rows of each kind of support. None is empty, since each has the whole of one class."""
    rows = rng.permutation(len(labels))
    classes = rng.permutation(np.unique(labels))
    rank_of_class = np.zeros(classes.max() + 1)
    rank_of_class[classes] = np.arange(len(classes))
    ranks = rank_of_class[labels[rows]]
    supports = {
        "whole": rows,
        "skewed": rows[rng.random(len(rows)) < _SKEW ** (-ranks / max(len(classes) - 1, 1))],
        "half": rows[ranks < max(len(classes) // 2, 1)],
        "one": rows[ranks == 0],
        "few": rows[-rng.choice(_FEW_ROWS) :],
    }
    return {kind: kept[:_MOST_ROWS] for kind, kept in supports.items()}
