"""A table's columns, and how its raw rows become a network's inputs."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .inputs import Inputs
from .limits import Limits, UsualColumns

# The columns of a table of features. A row is held as one float for each of them.


@dataclass(frozen=True)
class Columns:
    """What each value of a table's row stands for. A missing cell is NaN.

    Parameters
    ----------
    names
        The features, in the order of a row's values.
    categories
        For each column of text, its categories. A cell's value is its category's place in that list.
    roles
        The names of the columns that held the `label`, the `domain` and the `subject`, where those had names.
    na_values
        The option of this name with which the table was read.
    percentages
        The columns that were written with a percent sign. It is None in a model that does not say.
    unused
        The columns that never varied in a model's training, and have no effect.
    """

    names: list[str]
    categories: dict[str, list[str]] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    na_values: str | None = None
    percentages: list[str] | None = None
    unused: list[str] = field(default_factory=list)

    @property
    def number_places(self) -> list[int]:
        """The places of the columns of numbers."""
        return [place for place, name in enumerate(self.names) if name not in self.categories]


# Gives skewed and heavy-tailed columns about the shape of a normal distribution.
#
# A standardised column z becomes `gain · asinh((z - pivot) / width) + level`, which is Johnson's S_U transform (1949).
# That is linear near the pivot and logarithmic far from it. So it spreads out counts and concentrations, and tames a
# wild cell. Unlike a rank, it needs only four numbers for each column, and tells apart values beyond the training
# range.

_LEVELS = (np.arange(64) + 0.5) / 64  # of the quantiles by which a column's shape is judged
_WIDTHS = (3, 1, 0.3, 0.1, 0.03, 0.01)  # in deviations, from nearly linear to nearly logarithmic
_LEAST_GAIN = 1e-3  # in correlation, for which a stronger transform is preferred to a milder one
_LIMIT = 5.0  # of the results, in deviations


@dataclass(frozen=True)
class Straightening:
    """The four numbers of each column."""

    pivots: list[float]
    widths: list[float]
    gains: list[float]
    levels: list[float]

    @classmethod
    def of(cls, standardised: np.ndarray) -> "Straightening":
        """For each column, the transform whose quantiles correlate best with those of a normal distribution.

        Parameters
        ----------
        standardised : array of shape (rows, columns)
            Training rows, with no missing cell.
        """
        quantiles = np.sort(standardised, axis=0)[(_LEVELS * len(standardised)).astype(int)].astype(np.float64)
        normal = torch.special.ndtri(torch.from_numpy(_LEVELS)).numpy()
        median = quantiles[len(quantiles) // 2]

        best = np.full(len(median), -np.inf)
        pivots = np.zeros_like(median)
        widths = np.ones_like(median)
        for width, pivot in itertools.product(_WIDTHS, (median, quantiles[0], quantiles[-1])):
            bent = np.arcsinh((quantiles - pivot) / width)
            correlation = normal @ bent / len(normal) / np.maximum(bent.std(0), 1e-9)
            is_better = correlation > best + _LEAST_GAIN
            best[is_better] = correlation[is_better]
            pivots[is_better] = pivot[is_better]
            widths[is_better] = width

        bent = np.arcsinh((standardised - pivots) / widths)
        gains = 1 / np.maximum(bent.std(0), 1e-3)
        levels = -gains * bent.mean(0)
        return cls(*(numbers.round(6).tolist() for numbers in (pivots, widths, gains, levels)))

    def centred(self) -> tuple["Straightening", np.ndarray]:
        """The same transform for columns whose 0 has been moved to where it gives 0, and how far that is."""
        origins = np.array(self.pivots) + self.widths * np.sinh(-np.array(self.levels) / self.gains)
        return dataclasses.replace(self, pivots=(self.pivots - origins).round(6).tolist()), origins


class StraighteningLayer(nn.Module):
    """A `Straightening` as a module on standardised numbers."""

    pivots: Tensor
    widths: Tensor
    gains: Tensor
    levels: Tensor

    def __init__(self, straightening: Straightening) -> None:
        super().__init__()
        for name, numbers in vars(straightening).items():
            self.register_buffer(name, torch.tensor(numbers, dtype=torch.float32))

    def forward(self, z: Tensor) -> Tensor:
        """Columns that have mean 0 and deviation 1 on the training rows."""
        scaled = (z - self.pivots) / self.widths
        # This is asinh, for which torch's own kernel is several times slower on a CPU.
        bent = scaled.sign() * (scaled.abs() + (scaled.square() + 1).sqrt()).log()
        return torch.addcmul(self.levels, self.gains, bent).clamp(-_LIMIT, _LIMIT)


# From vectors in their own units to a network's inputs: fill missing cells, standardise, and expand categories.


@dataclass(frozen=True)
class ColumnTransform:
    """What was fitted to the columns of the training rows. Model files store this.

    Parameters
    ----------
    means
        That of each column of numbers, on the straightened scale if there is one. It stands in for a missing cell.
    deviations
        Their standard deviations, or None if the numbers keep their scale.
    columns
        Those of a table, with only the categories that the training rows have. An array has none.
    straightening
        What is done to the standardised numbers for the table network, or None if nothing is.
    usual
        What a site's numbers are held against, or None if all are believed.
    """

    means: list[float]
    deviations: list[float] | None
    columns: Columns | None
    straightening: Straightening | None = None
    usual: UsualColumns | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> "ColumnTransform | None":
        """The inverse of `as_json`. None stays None."""
        if stored is None:
            return None
        columns = Columns(**stored["columns"]) if stored["columns"] else None
        straightening = Straightening(**stored["straightening"]) if stored.get("straightening") else None
        usual = UsualColumns.from_json(stored["usual"]) if stored.get("usual") else None
        return cls(stored["means"], stored["deviations"], columns, straightening, usual)

    @functools.cached_property
    def number_places(self) -> np.ndarray:
        """Where the numbers are in a raw row."""
        return np.array(self.columns.number_places if self.columns else range(len(self.means)), dtype=np.int64)

    def numbers_of(self, x: Tensor) -> np.ndarray:
        """The numbers of these raw rows."""
        rows = x.detach().float().cpu().numpy()
        return rows if rows.shape[1] == len(self.number_places) else rows[:, self.number_places]

    def number_names(self, numbers: np.ndarray) -> list[str]:
        """What messages call some of the columns of numbers. Those of an array are counted from 0."""
        places = self.number_places[numbers].tolist()
        return [self.columns.names[place] if self.columns else f"x[:, {place}]" for place in places]

    @property
    def raw_shape(self) -> tuple[int]:
        """The shape of one row before the transform."""
        return (len(self.columns.names if self.columns else self.means),)

    @property
    def network_shape(self) -> tuple[int]:
        """The shape of one row after it: the numbers, and then an indicator for each category."""
        categories = self.columns.categories.values() if self.columns else ()
        return (len(self.means) + sum(map(len, categories)),)

    def described(self) -> dict[str, Any]:
        """What an export takes, for a reader who does not have this package."""
        steps = ["give float32 values in their own units, as in training; the model does any scaling itself"]
        if self.columns is None:
            return {"steps": steps}
        missing = (
            f"a missing cell, for the values {self.columns.na_values}," if self.columns.na_values else "a missing cell,"
        )
        steps += [
            "give one value for each of `columns`, in that order",
            "for a column in `categories`, give the place of the cell's text in its list, counted from 0",
            f"give NaN for {missing} and for a category that is not listed",
        ]
        return {"steps": steps, "columns": self.columns.names, "categories": self.columns.categories}


class ColumnLayer(nn.Module):
    """A `ColumnTransform` as a module from raw rows to the network's inputs.

    Parameters
    ----------
    transform
    coded_as
        The columns by which the rows number their categories, if those are not the transform's own.
    """

    number_places: Tensor
    category_places: Tensor
    category_codes: Tensor
    means: Tensor
    factors: Tensor | None
    lows: Tensor
    highs: Tensor

    def __init__(self, transform: ColumnTransform, coded_as: Columns | None = None) -> None:
        super().__init__()
        columns = transform.columns
        indicators = list(_indicators(columns, coded_as or columns)) if columns else []
        self.register_buffer("number_places", torch.tensor(transform.number_places))
        self.register_buffer("category_places", torch.tensor([place for place, _ in indicators], dtype=torch.int64))
        self.register_buffer("category_codes", torch.tensor([code for _, code in indicators], dtype=torch.float32))
        self.register_buffer("means", torch.tensor(transform.means, dtype=torch.float32))
        self.register_buffer("factors", _factors(transform.deviations))
        self.straighten = StraighteningLayer(transform.straightening) if transform.straightening else None
        self.register_buffer("lows", torch.full_like(self.means, -torch.inf))
        self.register_buffer("highs", torch.full_like(self.means, torch.inf))
        if transform.usual:
            self._believe(transform.usual.limits)

    def at_site(self, limits: Limits) -> "ColumnLayer":
        """The layer for a site with these limits. It shares its other numbers with this one."""
        layer = copy.copy(self)
        layer._buffers = dict(self._buffers)
        layer._believe(limits)
        return layer

    def _believe(self, limits: Limits) -> None:
        self.lows = torch.tensor(limits.lows).to(self.means)
        self.highs = torch.tensor(limits.highs).to(self.means)

    def forward(self, x: Tensor) -> Tensor:
        """The network's inputs."""
        return self.straightened(self.standardised(x))

    def straightened(self, standardised: Tensor) -> Tensor:
        """The second half of `forward`. It leaves the categories' indicators as they are."""
        if self.straighten is None:
            return standardised
        count = len(self.number_places)
        if count == standardised.shape[1]:
            return self.straighten(standardised)
        return torch.cat([self.straighten(standardised[:, :count]), standardised[:, count:]], dim=1)

    def standardised(self, x: Tensor) -> Tensor:
        """The first half, after which a wrong scale still shows. An unknown category sets no indicator."""
        x = x.to(self.means.dtype)
        has_categories = len(self.number_places) < x.shape[1]
        numbers = x.index_select(1, self.number_places) if has_categories else x
        is_believed = (numbers >= self.lows) & (numbers <= self.highs)  # NaN is neither
        numbers = torch.where(is_believed, numbers, self.means)
        if self.factors is not None:
            numbers = (numbers - self.means) * self.factors
        if not has_categories:
            return numbers
        indicators = x.index_select(1, self.category_places) == self.category_codes
        return torch.cat([numbers, indicators.to(numbers.dtype)], dim=1)


def _indicators(known: Columns, coded_as: Columns) -> Iterator[tuple[int, int]]:
    """For each known category, the place of its column and the value that stands for it."""
    for place, name in enumerate(known.names):
        code_of = {category: code for code, category in enumerate(coded_as.categories.get(name, []))}
        for category in known.categories.get(name, []):
            yield place, code_of.get(category, -1)


def _factors(deviations: Sequence[float] | None) -> Tensor | None:
    """A column that never varied in training is set to 0, since its weights have learnt nothing."""
    if deviations is None:
        return None
    return torch.tensor([1 / deviation if deviation else 0.0 for deviation in deviations], dtype=torch.float32)


class TransformedInputs(Inputs):
    """Raw rows that pass through a `ColumnLayer`: all `at_once`, or else a batch at a time, which saves memory."""

    def __init__(self, raw: Inputs, layer: ColumnLayer, at_once: bool) -> None:
        self.raw = raw
        self.rows = np.arange(len(raw))
        self.layer = layer
        self._ready = layer(raw.load(self.rows)) if at_once else None

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        """The network's inputs at `indices`."""
        if self._ready is not None:
            return self._ready.index_select(0, torch.from_numpy(self.rows[indices]))
        return self.layer(self.raw.load(self.rows[indices]))


def as_read(inputs: Inputs) -> Inputs:
    """The same rows, without any transform."""
    return inputs.raw.take(inputs.rows) if isinstance(inputs, TransformedInputs) else inputs


def as_json(transform: ColumnTransform | None) -> dict[str, Any] | None:
    """The transform as a model file stores it."""
    if transform is None:
        return None
    return dataclasses.asdict(transform) | {"usual": transform.usual.as_json() if transform.usual else None}
