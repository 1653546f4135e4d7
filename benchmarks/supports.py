"""The supports with which real_data.py tries each method: a good one, and the poor ones that users bring."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from domainbed_daerm.data.domains import Domain
from domainbed_daerm.data.feeding.support import Support
from domainbed_daerm.evaluation.scoring import Site

WHOLE = "whole"
TWO_CLASSES = "30 rows of two classes, inputs of all"
MOST_ROWS = 500
SKEW = 50


@dataclass(frozen=True)
class Condition:
    """A support, and the labelled inputs that are scored after adapting to it."""

    name: str
    support: Tensor
    x: Tensor
    labels: Tensor

    @property
    def site(self) -> Site:
        """As `score_site` takes it."""
        return Site(Support([self.support]), {"scored": [(self.x, self.labels)]})


def all_rows(domain: Domain) -> Tensor:
    """A domain's inputs as one tensor."""
    return domain.inputs.read(np.arange(len(domain)))


def conditions(scored: Domain, unlabelled: Domain, classes: int, rng: np.random.Generator) -> Iterator[Condition]:
    """Every condition for one test domain. Its `out` split gives the supports, and its `in` split is scored."""
    pool = all_rows(unlabelled)
    x = all_rows(scored)
    labels = x.new_tensor(scored.labels).long()
    whole = pool[:MOST_ROWS]
    yield Condition(WHOLE, whole, x, labels)

    # In these, the support and the scored inputs have the same unusual mix of classes.
    ranks = rng.permutation(classes)
    chance_of_each_class = {
        "fiftyfold skew": SKEW ** (-ranks / (classes - 1)),
        "half of the classes": ranks < classes // 2,
        "one class": np.arange(classes) == unlabelled.labels[0],
    }
    for name, chance in chance_of_each_class.items():
        in_support = rng.random(len(unlabelled)) < chance[unlabelled.labels]
        is_scored = rng.random(len(scored)) < chance[scored.labels]
        if in_support.any() and is_scored.any():
            yield Condition(name, pool[in_support][:MOST_ROWS], x[is_scored], labels[is_scored])

    # In these, only the support is poor.
    two_classes = rng.permutation(np.unique(unlabelled.labels))[:2]
    yield Condition(TWO_CLASSES, pool[np.isin(unlabelled.labels, two_classes)][:30], x, labels)
    yield Condition("32 rows", whole[:32], x, labels)
    yield Condition("7 rows", whole[:7], x, labels)
    yield Condition("7 rows, 30 times each", whole[:7].repeat(30, 1), x, labels)

    with_junk_cell = whole.clone()
    with_junk_cell[0, rng.integers(whole.shape[1])] = -999
    yield Condition("one cell of -999", with_junk_cell, x, labels)
    with_junk_rows = whole.clone()
    with_junk_rows[::100] = -999
    yield Condition("a junk row in a hundred", with_junk_rows, x, labels)
