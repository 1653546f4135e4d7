"""The loss that the terms' weights minimise, and the weights that serve where nothing can be rehearsed.

    loss(w) = Σ_s share_s · (L_s(w) + HARM · max(0, L_s(w) - L_s(no adapting)))  +  pull · |w - w₀|²

Each s is a rehearsed support of a site that the network has not seen. L_s is the mean over its scored rows of
(1 - p^q) / q, where p is the probability of the true class. That is the log loss for q near 0, but it is bounded, so
a few hopeless rows cannot decide the weights (Zhang and Sabuncu, 2018).
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..data.feed import Support
from .site import SiteInputs
from .terms import GATES, TERMS, Views, strengths

SHARED_WEIGHTS_FILE = "shared_weights.json"  # benchmarks/shared_weights.py writes it
# How much each kind of rehearsal counts. See `rehearsal.rehearse_site`.
SHARES = {
    "whole": 10,
    "skewed": 1,
    "half": 1,
    "one": 1,
    "few": 2,
    "whole, for unknown rows": 1,
    "narrow, for all rows": 2,
    "narrow, for unknown rows": 2,
}
PULL = 0.1  # of one dataset's weights towards the shared ones
_HARM = 2
_Q = 0.3
_UNADAPTED_WEIGHT = 0.8  # a network is too sure of itself on a new site, and mending that alone is no gain to spend


@dataclass(frozen=True)
class Rehearsal:
    """One support, with rows to score.

    Attributes
    ----------
    kind : str
        A key of `SHARES`.
    values : Tensor of shape (rows, classes, terms)
    gates : Tensor of shape (gates,)
    labels : Tensor of shape (rows,)
    shares : Tensor of shape (rows,)
        How much each row counts. They add up to 1.
    """

    kind: str
    values: Tensor
    gates: Tensor
    labels: Tensor
    shares: Tensor


class Objective:
    """The loss without its pull, on the rehearsals of one dataset. Call it with weights of shape (terms, gates)."""

    def __init__(self, rehearsals: Sequence[Rehearsal]) -> None:
        values = torch.cat([rehearsal.values for rehearsal in rehearsals])
        self.values = values - values.mean(1, keepdim=True)
        self.gates = torch.stack([rehearsal.gates for rehearsal in rehearsals])
        self.labels = torch.cat([rehearsal.labels for rehearsal in rehearsals])
        self.row_shares = torch.cat([rehearsal.shares for rehearsal in rehearsals])
        self.owners = torch.repeat_interleave(torch.tensor([len(rehearsal.labels) for rehearsal in rehearsals]))
        counts = Counter(rehearsal.kind for rehearsal in rehearsals)
        shares = torch.tensor([SHARES[rehearsal.kind] / counts[rehearsal.kind] for rehearsal in rehearsals])
        self.shares = shares / shares.sum()
        self.unadapted_losses = self._losses(unadapted_weights())

    def __call__(self, weights: Tensor) -> Tensor:
        losses = self._losses(weights)
        return self.shares @ (losses + _HARM * (losses - self.unadapted_losses).relu())

    def logits(self, weights: Tensor) -> Tensor:
        """Those of all scored rows."""
        return (self.values * strengths(weights, self.gates)[self.owners, None]).sum(2)

    def _losses(self, weights: Tensor) -> Tensor:
        surprise = cross_entropy(self.logits(weights), self.labels, reduction="none")
        bounded = (1 - (-_Q * surprise).exp()) / _Q
        return torch.zeros(len(self.shares)).index_add(0, self.owners, self.row_shares * bounded)


@torch.enable_grad()
def minimised(loss: Callable[[Tensor], Tensor], start: Tensor, pull: float | Tensor, rounds: int = 25) -> Tensor:
    """The parameters with the least `loss(parameters) + pull · |parameters - start|²`, by L-BFGS."""
    parameters = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([parameters], max_iter=rounds, line_search_fn="strong_wolfe")

    def value_with_gradient() -> Tensor:
        optimizer.zero_grad()
        value = loss(parameters) + (pull * (parameters - start).square()).sum()
        value.backward()
        return value

    optimizer.step(value_with_gradient)
    return parameters.detach()


def unadapted_weights() -> Tensor:
    """The weights that correct nothing."""
    weights = torch.zeros(len(TERMS), len(GATES))
    weights[0, 0] = _UNADAPTED_WEIGHT
    return weights


def shared_weights(views: int) -> Tensor:
    """The weights that were fitted once, on all development sets together, for one view or for two."""
    by_term = _shared_tables()[str(views)]
    # A term that has been added since starts at 0, and `calibrate: auto` gives it a weight.
    return torch.tensor([[by_term.get(term, {}).get(gate, 0.0) for gate in GATES] for term in TERMS])


@functools.cache
def _shared_tables() -> dict[str, dict[str, dict[str, float]]]:
    return json.loads(resources.files(__package__).joinpath(SHARED_WEIGHTS_FILE).read_text())


# Rehearsing on a labelled site that the network has not seen: supports of every kind that a user may bring.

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


# The terms that a few labelled inputs of the site add.
#
# They are a logistic regression on the views' features, which starts from the logits that adapting without labels
# gives:
#
#     logits(x) = trust · adapted(x) + W · features(x) + b
#
# It minimises the log loss of the labelled inputs, with a pull of `trust` towards 1, and of W and b towards 0. So a few
# labels nudge the model, and many can overrule it.

# Each pull counts against the sum of the log losses. The features are centred, and their rows have a length of about 1.
_TRUST_PULL = 4.0
_WEIGHT_PULL = 0.15
_BIAS_PULL = 1.0


@torch.inference_mode(False)
@torch.autocast("cpu", enabled=False)
def with_labels(adapted: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """The matrix `adapted`, of shape (classes, width), after it has learnt from the labels.

    Parameters
    ----------
    adapted : Tensor
    features : Tensor of shape (inputs, width)
        As in `Views`: the labelled inputs come first, and the last column is 1.
    labels : Tensor
    """
    labels = labels.clone()  # a tensor from inference mode cannot take part in a gradient
    centre = features.mean(0)
    length = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
    points = (features[: len(labels)] - centre) / length
    points[:, -1] = 1
    adapted_logits = features[: len(labels)] @ adapted.T

    def loss(parameters: Tensor) -> Tensor:
        logits = parameters[0] * adapted_logits + points @ parameters[1:].view_as(adapted).T
        return cross_entropy(logits, labels, reduction="sum")

    pulls = torch.full_like(adapted, _WEIGHT_PULL)
    pulls[:, -1] = _BIAS_PULL
    start = torch.cat([torch.ones(1), torch.zeros(adapted.numel())])
    parameters = minimised(loss, start, torch.cat([torch.tensor([_TRUST_PULL]), pulls.flatten()]))

    # From the points back to the features.
    learnt = parameters[1:].view_as(adapted)
    weight = learnt[:, :-1] / length
    return parameters[0] * adapted + torch.column_stack([weight, learnt[:, -1] - weight @ centre[:-1]])
