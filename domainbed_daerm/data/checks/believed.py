"""Says which cells and columns of a site count as missing, since its `Limits` do not believe them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...core.errors import few, warn
from ..column_transform import ColumnTransform
from ..limits import Limits

_MOST_CELLS = 3
_MOST_COLUMNS = 20
_MOST_SITES = 5


def column_doubts(transform: ColumnTransform, limits: Limits, numbers: np.ndarray) -> list[str]:
    """Sentences on whole columns. `numbers` are those of some rows of the site."""
    assert transform.usual is not None
    doubts = []
    foreign = np.flatnonzero(limits.is_foreign)
    if len(foreign):
        first = foreign[0]
        doubts.append(
            f"The columns {few(transform.number_names(foreign), _MOST_COLUMNS)} count as missing, since they lie far "
            f"from the training sites': the first is about {np.nanmedian(numbers[:, first]):.3g}, against "
            f"{transform.usual.medians[first]:.3g}. Check their units, and for a code that means missing."
        )
    if limits.is_empty.any():
        doubts.append(f"The columns {few(transform.number_names(np.flatnonzero(limits.is_empty)))} are empty.")
    return doubts


def cell_doubts(
    transform: ColumnTransform, limits: Limits, numbers: np.ndarray, where: Callable[[int], str] | None = None
) -> list[str]:
    """A sentence on single cells, if there are any. `where` says for a row's number where the user can find it."""
    assert transform.usual is not None
    is_wild = limits.rejects(numbers) & ~(limits.is_foreign | transform.usual.never_varied)
    places = np.flatnonzero(is_wild.any(0))
    if len(places) == 0:
        return []
    names = transform.number_names(places)
    examples = []
    for name, place in zip(names[:_MOST_CELLS], places):
        row = int(is_wild[:, place].argmax())
        examples.append(f"{numbers[row, place]:.6g} in {name!r}" + (f" ({where(row)})" if where else ""))
    others = f", and some in {few(names[_MOST_CELLS:], _MOST_COLUMNS)}" if len(names) > _MOST_CELLS else ""
    return [
        f"Cells that lie far from the rest of their column count as missing ({is_wild.sum()} in all): "
        f"{', '.join(examples)}{others}."
    ]


def warn_by_site(doubts: Mapping[str | None, Sequence[str]]) -> None:
    """Warn of the doubts about each site, or about the first few of many. The one unnamed site is None."""
    sites = [site for site, own in doubts.items() if own]
    for site in sites[:_MOST_SITES]:
        for doubt in doubts[site]:
            warn(doubt if site is None else f"Site {site!r}: {doubt}")
    if len(sites) > _MOST_SITES:
        warn(f"There are such doubts about the sites {few([str(site) for site in sites[_MOST_SITES:]])} too.")
