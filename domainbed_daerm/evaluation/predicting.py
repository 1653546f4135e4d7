"""Adapt to each site's unlabelled inputs, and classify them. `daerm predict` and `Model.predict` both do that here."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..core.errors import DaermError, few
from ..data.inputs import Inputs
from ..data.sites import Unlabelled
from .scoring import Predict

RowsBySite = dict[str | None, np.ndarray]


@torch.no_grad()
def probabilities_of(
    inputs: Unlabelled,
    support: Unlabelled,
    adapt: Callable[[str | None, np.ndarray, np.ndarray], Predict],
    read: Callable[[Inputs, str], Iterator[Tensor]],
) -> np.ndarray:
    """Each input's class probabilities, by the model as adapted to that input's site.

    Parameters
    ----------
    inputs, support
        What to classify, and what to adapt to. They may be the same.
    adapt
        Takes the name of a site, its rows of `support` and its rows of `inputs`, and gives the function that predicts.
    read
        Gives inputs in batches, as `Model.read` does.
    """
    rows_by_site = inputs.by_site()
    support_by_site = _supports_for(rows_by_site, support.by_site())
    parts = []
    for site, rows in rows_by_site.items():
        predict = adapt(site, support_by_site[site], rows)
        parts += [predict(x).double().softmax(1).cpu() for x in read(inputs.inputs.take(rows), "Predicting")]
    original_order = np.argsort(np.concatenate(list(rows_by_site.values())))
    probabilities = torch.cat(parts).numpy()[original_order]
    if not np.isfinite(probabilities).all():
        raise DaermError("Some predictions are NaN. Check that the inputs are scaled as in training.")
    return probabilities


def _supports_for(sites: RowsBySite, supports: RowsBySite) -> RowsBySite:
    """The rows of the support for each site. If both hold one site, only one of them needs to name it."""
    if len(sites) == len(supports) == 1 and None in {*sites, *supports}:
        return dict(zip(sites, supports.values()))
    lacking = {str(site) for site in sites if site not in supports}
    if lacking:
        raise DaermError(f"The support has no inputs of the sites {few(lacking)}. Name the same in both.")
    return supports
