"""Says which cells and columns of a site count as missing, since its `Limits` do not believe them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...core.errors import few, warn
from ..column_transform import ColumnTransform
from ..columns import Columns
from ..domains import Dataset
from ..limits import Limits

_MOST_CELLS = 3
_MOST_COLUMNS = 20
_MOST_SITES = 5
_FEWEST_ROWS = 10
_MOST_ROWS = 5000  # of a domain are looked at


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


def category_doubts(known: Columns | None, coded_as: Columns | None, rows: np.ndarray) -> list[str]:
    """Sentences on the columns of text that tell a model nothing in these raw rows of a site.

    The model has the `known` columns, and the rows number their categories as `coded_as` does.
    """
    if known is None or coded_as is None or len(rows) < _FEWEST_ROWS:
        return []
    doubts = []
    empty = []
    for name, own in _categories_in(coded_as, rows).items():
        unknown = own.difference(known.categories[name])
        if name in known.unused:
            continue
        if not own:
            empty.append(name)
        elif unknown:
            doubts.append(
                f"The categories {few(unknown)} of {name!r} count as missing, since no training site has them."
            )
    return doubts[:_MOST_CELLS] + ([f"The columns {few(empty)} are empty."] if empty else [])


def own_vocabularies(dataset: Dataset) -> list[str]:
    """Sentences on the columns for which one domain uses other words than the rest, as with 1 and 0 for yes and no."""
    if dataset.columns is None or not dataset.columns.categories or dataset.doubts:
        return []
    by_domain = {}
    for domain in dataset.domains:
        rows = domain.inputs.load(np.arange(0, len(domain), len(domain) // _MOST_ROWS + 1)).numpy()
        if len(rows) >= _FEWEST_ROWS:
            by_domain[domain.name] = _categories_in(dataset.columns, rows)
    sentences = []
    for name in dataset.columns.categories:
        users = Counter(category for own in by_domain.values() for category in own[name])
        apart = [
            site
            for site, own in by_domain.items()
            if len(own[name]) > 1 and all(users[text] == 1 for text in own[name])
        ]
        if apart and (max(users.values()) > 1 or len(by_domain) == 2):
            sentences.append(
                f"In the column {name!r}, the sites {few(apart)} share no category with the others: the first has "
                f"{few(by_domain[apart[0]][name])}. If they mean the same, write them alike."
            )
    return sentences[:_MOST_SITES]


def _categories_in(columns: Columns, rows: np.ndarray) -> dict[str, set[str]]:
    found = {}
    for place, name in enumerate(columns.names):
        if name in columns.categories:
            codes = np.unique(rows[:, place])
            found[name] = {columns.categories[name][int(code)] for code in codes[~np.isnan(codes)]}
    return found


def warn_by_site(doubts: Mapping[str | None, Sequence[str]]) -> None:
    """Warn of the doubts about each site, or about the first few of many. The one unnamed site is None."""
    sites = [site for site, own in doubts.items() if own]
    for site in sites[:_MOST_SITES]:
        for doubt in doubts[site]:
            warn(doubt if site is None else f"Site {site!r}: {doubt}")
    if len(sites) > _MOST_SITES:
        warn(f"There are such doubts about the sites {few([str(site) for site in sites[_MOST_SITES:]])} too.")
