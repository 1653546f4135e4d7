"""The loss that the terms' weights minimise, and the weights that serve where nothing can be rehearsed.

    loss(w) = Σ_s share_s · (L_s(w) + HARM · max(0, L_s(w) - L_s(no adapting)))  +  pull · |w - w₀|²

Each s is a rehearsed support of a site that the network has not seen. L_s is the mean over its scored rows of
(1 - p^q) / q, where p is the probability of the true class. That is the log loss for q near 0, but it is bounded, so
a few hopeless rows cannot decide the weights (Zhang and Sabuncu, 2018).
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from .terms import GATES, TERMS, strengths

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
    return torch.tensor([[by_term[term][gate] for gate in GATES] for term in TERMS])


@functools.cache
def _shared_tables() -> dict[str, dict[str, dict[str, float]]]:
    return json.loads(resources.files(__package__).joinpath(SHARED_WEIGHTS_FILE).read_text())
