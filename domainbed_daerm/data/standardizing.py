"""Decides whether vectors need standardising, and fits their `ColumnTransform` to the training rows."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..core.errors import DaermError, few, warn
from ..settings.declared import Settings
from ..settings.reading import warn_of_kept_reading
from .columns import ColumnLayer, Columns, ColumnTransform, Straightening, TransformedInputs
from .dataset import Dataset, Domain
from .inputs import in_batches
from .limits import Limits, UsualColumns

_MOST_VALUES = 10_000_000  # Means and deviations come from an even sample of about this many values,
_FEWEST_ROWS = 20_000  # or of this many rows if that is more.
_JUDGED_ROWS = 5000  # of a domain show its limits
_MOST_KEPT_VALUES = 20_000_000  # Data up to this size is transformed once, and not for each batch.

# The limits of a sound scale. DINOv2's features have a size of 2.4, and vectors of unit length about 0.03.
_LARGEST_SIZE = 8
_LARGEST_COLUMN = 30
_SMALLEST_SPREAD = 0.01
_LARGEST_OFFSET = 10  # in units of the spread
_LARGEST_RATIO = 20  # between the spreads of wide and narrow columns
_ODD_COLUMNS = 0.02  # Learnt features have a few dead or outsized columns, so this share is passed over at each end.


def standardized(
    dataset: Dataset, training: Sequence[Domain], settings: Settings, supports: Sequence[Domain] = ()
) -> Dataset:
    """The dataset as the network is to see it. Images, and arrays that need nothing, come back as they are.

    Parameters
    ----------
    dataset
        As it was read.
    training
        The rows to fit to. No other row has any effect on the result's `transform`.
    settings
        `standardize`, `screen_columns` and `table_network` decide.
    supports
        For held-out domains, the rows by which their columns are judged. By default those are all their rows.
    """
    if len(dataset.input_shape) != 1:
        if settings.standardize:
            warn("`standardize` is for vectors, so these images keep their scale.")
        return dataset
    transform, training_limits = _fitted(dataset, training, settings)
    if transform is None:
        return dataset
    if transform.network_shape == (0,):
        raise DaermError("No feature varies in the training domains. Fill some in, or hold out others.")
    return transformed(dataset, transform, supports, training_limits)


def transformed(
    dataset: Dataset,
    transform: ColumnTransform,
    supports: Sequence[Domain] = (),
    known_limits: Mapping[str, Limits] | None = None,
) -> Dataset:
    """The dataset as it was read, with its rows passed through a transform that was fitted to some of them.

    A domain has its `known_limits`, or else those that its rows among the `supports` show, or else all its rows.
    """
    names = dataset.columns.names if dataset.columns else None
    fitted_names = transform.columns.names if transform.columns else None
    if names != fitted_names or dataset.input_shape != transform.raw_shape:
        raise DaermError("This data has other columns than the model was trained on. Give the data of its run.")
    shared_layer = ColumnLayer(transform, coded_as=dataset.columns)
    is_small = dataset.size * transform.network_shape[0] <= _MOST_KEPT_VALUES
    support_of = {support.name: support for support in supports}
    domains = []
    doubts: dict[str | None, list[str]] = {}
    for raw in dataset.domains:
        layer = shared_layer
        if transform.usual:
            rows = raw.inputs.load(np.arange(0, len(raw), len(raw) // _JUDGED_ROWS + 1))
            numbers = transform.numbers_of(rows)
            limits = (known_limits or {}).get(raw.name)
            if limits is None:
                support = support_of.get(raw.name, raw)
                stride = len(support) // _JUDGED_ROWS + 1
                limits = transform.usual.limits_for(_numbers(support, transform.number_places, stride))
            doubts[raw.name] = column_doubts(transform, limits, numbers) + cell_doubts(transform, limits, numbers)
            doubts[raw.name] += category_doubts(transform.columns, dataset.columns, rows.numpy())
            layer = shared_layer.at_site(limits)
        domains.append(dataclasses.replace(raw, inputs=TransformedInputs(raw.inputs, layer, is_small)))
    warn_by_site(doubts)
    return dataclasses.replace(dataset, domains=domains, input_shape=transform.network_shape, transform=transform)


def described_transform(transform: ColumnTransform) -> str:
    """A sentence for a job's log."""
    if transform.deviations is None:
        return "The numbers keep their scale; the setting `standardize` changes that."
    if transform.straightening:
        return "The numbers are standardised and straightened on the training domains; see the setting `standardize`."
    return "The numbers are standardised by the training domains' means and deviations; see the setting `standardize`."


def _fitted(
    dataset: Dataset, training: Sequence[Domain], settings: Settings
) -> tuple[ColumnTransform | None, dict[str, Limits]]:
    """The transform, if there is to be one, and the limits of each training domain."""
    columns = dataset.columns
    standardize = settings.standardize
    straightens = settings.table_network and standardize is None
    if straightens:
        standardize = True
    comes_from_images = dataset.preprocessing is not None
    if columns is None and (standardize is False or (standardize is None and comes_from_images)):
        return None, {}

    places = np.array(columns.number_places if columns else range(dataset.input_shape[0]), dtype=np.int64)
    most_rows = max(_MOST_VALUES // dataset.input_shape[0], _FEWEST_ROWS)
    stride = sum(map(len, training)) // most_rows + 1
    sites = [_numbers(domain, places, stride) for domain in training]
    usual = None
    limits: list[Limits] = []
    if settings.screen_columns and not comes_from_images:
        usual, limits = UsualColumns.of(sites)
        sites = [own.applied(numbers) for own, numbers in zip(limits, sites)]
    numbers = np.concatenate(sites)

    means, deviations = _moments(numbers)
    if standardize is None:
        standardize = needs_standardizing(numbers, means, deviations)
        if standardize and dataset.reading.keep_scale:
            warn_of_kept_reading("These vectors are on a scale that trains badly, and `standardize` is not set.")
            standardize = False
    has_constant_column = usual is not None and usual.never_varied.any()
    if columns is None and not standardize and not has_constant_column:
        return None, {}
    if columns is not None:
        columns = _with_known_categories(columns, training)
        if usual is not None:
            columns = _without_constants(columns, places[usual.never_varied], training)
    straightening = None
    if straightens:
        scores = np.nan_to_num((numbers - means) / np.where(deviations > 0, deviations, np.inf))
        # The mean of a skewed column is no typical value, and so a poor stand-in for a missing cell.
        straightening, origins = Straightening.of(scores).centred()
        means = means + origins * deviations
    scales = _rounded(deviations) if standardize else None
    transform = ColumnTransform(_rounded(means), scales, columns, straightening, usual)
    return transform, {domain.name: own for domain, own in zip(training, limits)}


def _numbers(domain: Domain, places: np.ndarray, stride: int) -> np.ndarray:
    """The cells at these places of every `stride`th row."""
    rows = domain.inputs.load(np.arange(0, len(domain), stride)).numpy()
    return rows if rows.shape[1] == len(places) else rows[:, places]


def _moments(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation over the cells that are not missing, or 0 if all are."""
    is_present = ~np.isnan(numbers)
    counts = np.maximum(is_present.sum(0), 1)
    means = numbers.sum(0, dtype=np.float64, where=is_present) / counts
    squares = np.square(numbers - means).sum(0, where=is_present)
    return means, np.sqrt(squares / counts)


def needs_standardizing(numbers: np.ndarray, means: np.ndarray, deviations: np.ndarray) -> bool:
    """Whether the columns are too large, too small, too far from 0 or too unequal for the default learning rates."""
    varies = deviations > 0
    if not varies.any():
        return False
    column_sizes = np.hypot(means, deviations)  # root mean squares
    size = np.sqrt(np.mean(column_sizes**2))
    spread = np.sqrt(np.mean(deviations[varies] ** 2))
    if size > _LARGEST_SIZE or column_sizes.max() > _LARGEST_COLUMN:
        return True
    if spread < _SMALLEST_SPREAD or size > _LARGEST_OFFSET * spread:
        return True

    # A border pixel or a rare flag has a small deviation because it is mostly at rest, and not because of its unit.
    is_sparse = (numbers == np.fmin.reduce(numbers, axis=0)).mean(0) > 0.5
    dense_deviations = deviations[varies & ~is_sparse]
    if len(dense_deviations) == 0:
        return False
    wide = np.quantile(deviations[varies], 1 - _ODD_COLUMNS, method="higher")
    narrow = np.quantile(dense_deviations, _ODD_COLUMNS, method="lower")
    return bool(wide > _LARGEST_RATIO * narrow)


def _with_known_categories(columns: Columns, training: Sequence[Domain]) -> Columns:
    if not columns.categories:
        return columns
    places = {name: columns.names.index(name) for name in columns.categories}
    seen_codes: dict[str, set[float]] = {name: set() for name in places}
    for rows in _blocks(training):
        for name, place in places.items():
            codes = rows[:, place]
            seen_codes[name].update(np.unique(codes[~np.isnan(codes)]).tolist())
    known = {}
    for name, categories in columns.categories.items():
        known[name] = [category for code, category in enumerate(categories) if code in seen_codes[name]]
    return dataclasses.replace(columns, categories=known)


def _without_constants(columns: Columns, constant_places: np.ndarray, training: Sequence[Domain]) -> Columns:
    """With the columns that never varied marked as `unused`. An indicator that was always set would act as a bias."""
    single = [columns.names.index(name) for name, categories in columns.categories.items() if len(categories) == 1]
    is_constant = np.ones(len(single), dtype=bool)
    for rows in _blocks(training) if single else ():
        is_constant &= ~np.isnan(rows[:, single]).any(0)
    texts = [columns.names[place] for place, constant in zip(single, is_constant) if constant]
    texts += [name for name, categories in columns.categories.items() if not categories]
    unused = [*(columns.names[place] for place in constant_places.tolist()), *texts]
    return dataclasses.replace(columns, categories=columns.categories | {name: [] for name in texts}, unused=unused)


def _blocks(domains: Sequence[Domain]) -> Iterator[np.ndarray]:
    for domain in domains:
        for rows in in_batches(np.arange(len(domain)), 16_384):
            yield domain.inputs.load(rows).numpy()


def _rounded(values: np.ndarray) -> list[float]:
    """With the nine digits that tell any two float32 values apart, since a DomainBed job writes them in each record."""
    return [float(f"{value:.9g}") for value in values]


# Says which cells and columns of a site count as missing, since its `Limits` do not believe them.

_MOST_CELLS = 3
_MOST_COLUMNS = 20
_MOST_SITES = 5
_FEWEST_ROWS_TO_JUDGE = 10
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
    if known is None or coded_as is None or len(rows) < _FEWEST_ROWS_TO_JUDGE:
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
        if len(rows) >= _FEWEST_ROWS_TO_JUDGE:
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
