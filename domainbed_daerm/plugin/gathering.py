"""Gathers a batch of small inputs in one indexing operation, where DomainBed's loaders would fetch each in turn.

DomainBed's own loader still draws the batches, but it is given the rows' numbers as its dataset. So it uses the same
random numbers and picks the same rows as it does without this.
"""

from typing import Any

import torch
from torch import Tensor

from .environments import unsplit


class Gatherer:
    """The inputs and labels of a split whose domain is held in memory.

    Parameters
    ----------
    inputs, labels
        Those of the whole domain.
    keys
        For each row of the split, its row in the domain.
    """

    def __init__(self, inputs: Tensor, labels: Tensor, keys: Tensor) -> None:
        self._inputs = inputs
        self._labels = labels
        self._keys = keys

    def __call__(self, row_numbers: Tensor) -> list[Tensor]:
        """The batch that a DataLoader makes of these rows of the split."""
        keys = self._keys[row_numbers]
        return [self._inputs[keys], self._labels[keys]]


def gatherer_for(split: Any) -> Gatherer | None:
    """None unless `split` is one of DomainBed's splits, and gives just the ready-made items of one of our domains."""
    view, keys = unsplit(split)
    inputs = getattr(view, "daerm_inputs", None)
    if inputs is None:
        return None
    # A fork's split, or a user's wrapper, may change the items on their way.
    for row, key in enumerate(keys.tolist()):
        item = split[row]
        if len(item) != 2 or item[0] is not view.rows[key] or item[1] != view.labels[key]:
            return None
    return Gatherer(inputs, torch.tensor(view.labels), torch.from_numpy(keys))
