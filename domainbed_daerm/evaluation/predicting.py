"""Adapt to each site's unlabelled inputs, and classify them. `daerm predict` and `Model.predict` both do that here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..core.errors import DaermError, few
from ..core.progress import progress
from ..data.checks.believed import warn_by_site
from ..data.names import spelt_as_in
from ..data.sites import Unlabelled
from .site_model import SiteModel

RowsBySite = dict[str | None, np.ndarray]


@dataclass(frozen=True)
class Site:
    """A site's name, its rows among the inputs and among the support, and what has been found to look wrong."""

    name: str | None
    rows: np.ndarray
    support_rows: np.ndarray
    doubts: list[str] = field(default_factory=list)


class Predictions(NamedTuple):
    """Each input's class probabilities, and what adapting found at each site."""

    probabilities: np.ndarray
    summaries: dict[str | None, str]


def predictions_for(inputs: Unlabelled, support: Unlabelled, adapt: Callable[[Site], SiteModel]) -> Predictions:
    """Classify each input by the model as adapted to that input's site.

    Parameters
    ----------
    inputs, support
        What to classify, and what to adapt to. They may be the same.
    adapt
        Gives the model for a site.
    """
    rows_by_site = inputs.by_site()
    support_by_site = _supports_for(rows_by_site, support.by_site())
    sites = [Site(name, rows, support_by_site[name]) for name, rows in rows_by_site.items()]
    parts = []
    summaries = {}
    for site in progress(sites, "Sites", show=len(sites) > 1, leave=False):
        adapted = adapt(site)
        summaries[site.name] = adapted.summary
        parts.append(adapted.probabilities_of(inputs, site.rows, site.doubts.append))
    warn_by_site({site.name: site.doubts for site in sites})
    original_order = np.argsort(np.concatenate(list(rows_by_site.values())))
    return Predictions(np.concatenate(parts)[original_order], summaries)


def _supports_for(sites: RowsBySite, supports: RowsBySite) -> RowsBySite:
    """The rows of the support for each site. If both hold one site, only one of them needs to name it."""
    if len(sites) == len(supports) == 1 and None in {*sites, *supports}:
        return dict(zip(sites, supports.values()))
    supports = dict(zip(spelt_as_in([site for site in sites if site], map(str, supports)), supports.values()))
    lacking = {str(site) for site in sites if site not in supports}
    if lacking:
        raise DaermError(f"The support has no inputs of the sites {few(lacking)}. Name the same in both.")
    return supports
