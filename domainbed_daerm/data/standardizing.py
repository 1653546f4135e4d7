"""Decides whether vectors need standardising, and fits their `ColumnTransform` to the training rows."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from ..core.errors import DaermError, warn
from ..settings.declared import Settings
from ..settings.reading import warn_of_kept_reading
from .column_transform import ColumnLayer, ColumnTransform, TransformedInputs
from .columns import Columns
from .domains import Dataset, Domain
from .inputs import in_batches
from .straightening import Straightening

_MOST_VALUES = 10_000_000  # Means and deviations come from an even sample of about this many values,
_FEWEST_ROWS = 20_000  # or of this many rows if that is more.
_MOST_KEPT_VALUES = 20_000_000  # Data up to this size is transformed once, and not for each batch.

# The limits of a sound scale. DINOv2's features have a size of 2.4, and vectors of unit length about 0.03.
_LARGEST_SIZE = 8
_LARGEST_COLUMN = 30
_SMALLEST_SPREAD = 0.01
_LARGEST_OFFSET = 10  # in units of the spread
_LARGEST_RATIO = 20  # between the spreads of wide and narrow columns
_ODD_COLUMNS = 0.02  # Learnt features have a few dead or outsized columns, so this share is passed over at each end.


def standardized(dataset: Dataset, training: Sequence[Domain], settings: Settings) -> Dataset:
    """The dataset as the network is to see it. Images, and arrays that keep their scale, come back as they are.

    Parameters
    ----------
    dataset
        As it was read.
    training
        The rows to fit to. No other row has any effect on the result's `transform`.
    settings
        `standardize` and `table_network` decide.
    """
    if len(dataset.input_shape) != 1:
        if settings.standardize:
            warn("`standardize` is for vectors, so these images keep their scale.")
        return dataset
    transform = _fitted(dataset, training, settings)
    if transform is None:
        return dataset
    if transform.network_shape == (0,):
        raise DaermError("Every feature is missing in the training domains. Fill some in, or hold out others.")
    return transformed(dataset, transform)


def transformed(dataset: Dataset, transform: ColumnTransform) -> Dataset:
    """The dataset as it was read, with its rows passed through a transform that was fitted to some of them."""
    names = dataset.columns.names if dataset.columns else None
    fitted_names = transform.columns.names if transform.columns else None
    if names != fitted_names or dataset.input_shape != transform.raw_shape:
        raise DaermError("This data has other columns than the model was trained on. Give the data of its run.")
    layer = ColumnLayer(transform, coded_as=dataset.columns)
    is_small = dataset.size * transform.network_shape[0] <= _MOST_KEPT_VALUES
    domains = [
        dataclasses.replace(raw, inputs=TransformedInputs(raw.inputs, layer, is_small)) for raw in dataset.domains
    ]
    return dataclasses.replace(dataset, domains=domains, input_shape=transform.network_shape, transform=transform)


def described_transform(transform: ColumnTransform) -> str:
    """A sentence for a job's log."""
    if transform.deviations is None:
        return "The numbers keep their scale; the setting `standardize` changes that."
    if transform.straightening:
        return "The numbers are standardised and straightened on the training domains; see the setting `standardize`."
    return "The numbers are standardised by the training domains' means and deviations; see the setting `standardize`."


def _fitted(dataset: Dataset, training: Sequence[Domain], settings: Settings) -> ColumnTransform | None:
    columns = dataset.columns
    standardize = settings.standardize
    straightens = settings.table_network and standardize is None
    if straightens:
        standardize = True
    comes_from_images = dataset.preprocessing is not None
    if columns is None and (standardize is False or (standardize is None and comes_from_images)):
        return None

    numbers = _sample(training, dataset.input_shape[0])
    if columns is not None and columns.categories:
        numbers = numbers[:, columns.number_places]
    means, deviations = _moments(numbers)
    if standardize is None:
        standardize = needs_standardizing(numbers, means, deviations)
        if standardize and dataset.reading.keep_scale:
            warn_of_kept_reading("These vectors are on a scale that trains badly, and `standardize` is not set.")
            standardize = False
    if columns is None and not standardize:
        return None
    known_columns = _with_known_categories(columns, training) if columns else None
    straightening = None
    if straightens:
        scores = np.nan_to_num((numbers - means) / np.where(deviations > 0, deviations, np.inf))
        straightening = Straightening.of(scores)
    return ColumnTransform(_rounded(means), _rounded(deviations) if standardize else None, known_columns, straightening)


def _sample(training: Sequence[Domain], width: int) -> np.ndarray:
    most_rows = max(_MOST_VALUES // width, _FEWEST_ROWS)
    stride = sum(map(len, training)) // most_rows + 1
    return np.concatenate([domain.inputs.load(np.arange(0, len(domain), stride)).numpy() for domain in training])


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


def _blocks(domains: Sequence[Domain]) -> Iterator[np.ndarray]:
    for domain in domains:
        for rows in in_batches(np.arange(len(domain)), 16_384):
            yield domain.inputs.load(rows).numpy()


def _rounded(values: np.ndarray) -> list[float]:
    """With the nine digits that tell any two float32 values apart, since a DomainBed job writes them in each record."""
    return [float(f"{value:.9g}") for value in values]
