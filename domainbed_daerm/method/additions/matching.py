"""Matched domains (`matched_domains`): one network is trained on both views in which the `Calibrator` sees a site.

In a main step, each domain comes either with its prototype and its columns matched, or with neither.
"""

import dataclasses

import torch
from torch import Tensor

from ...adapters.columns import matching
from ...data.feeding.plans import Batch


def with_matched_domains(batch: Batch, column_moments: Tensor) -> Batch:
    """The batch, in which the groups of rows that were drawn for it have each been matched by their own moments."""
    groups = list(batch.whole(batch.x).split(batch.sizes))
    for number in batch.matched_groups:
        scale, shift = matching(groups[number], column_moments)
        groups[number] = torch.addcmul(shift, groups[number], scale)
    x = torch.cat(groups)
    return dataclasses.replace(batch, x=x[batch.ranks.share(len(x))], has_prototype=batch.matched.bool())
