"""Which cells of a site can be believed. One that lies outside its column's limits at that site counts as missing.

That one rule serves four faults. A wild cell lies far outside the training range. A code for "not measured" lies apart
from its column's other cells. A column in another unit, or one that never varied in training, has limits that let
nothing new pass. A site is judged by how the training sites differ from one another, so that a natural shift passes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_MOST_ROWS = 2000  # are enough for quantiles
FEWEST_CELLS = 10  # from fewer, nothing is concluded about a site's column
_TAIL = 0.005  # the share of the cells at each end that lies outside a column's bulk

_WILD_WIDTHS = 3  # a cell is wild if it lies so many times the training range beyond that range
_NORMAL_WIDTH = 8  # in spreads; a longer range has heavy tails, and may be left by so much more
_HEAVIEST_TAILS = 30
_ONE_SITES_RANGE = 3  # the range of all training sites is taken to be this many times that of one

_FOREIGN_SHIFT = 4  # of a site's median, in the spread within the training sites plus that between them
_FOREIGN_STRETCH = 5  # the factor by which a site's spread is larger or smaller than any training site's
_MOST_FOREIGN = 20  # with more such columns, or with most, it is the whole site that has shifted
_STANDING_OUT = 4  # a foreign column is so many times as odd as the columns of such a shift
_OUTERMOST = 2  # the site that is furthest from the middle one is taken to be twice as far as most

_NINES = (99, 777, 888, 999, 8888, 9999, 99999)  # These, and their negatives, are codes even if all sites have them.
_BIG_CODES = (*_NINES, *(-code for code in _NINES))
_USUAL_CODES = (*_BIG_CODES, -9, -8, -7, -2, -1, 0, 9)
_GAP = 1.5  # in spreads, between a code and the nearest other value
_FEWEST_STRAYS = 3  # cells,
_STRAY_SHARE = 0.05  # and this share of a site's, make a cluster of their own


@dataclass(frozen=True)
class Limits:
    """The lowest and the highest number that is believed in each column of one site.

    Attributes
    ----------
    lows, highs : array
    is_foreign : array
        The columns of which no cell is believed, since they are unlike the training sites'.
    is_empty : array
        Those that have no cell at this site, though they had some in training.
    has_shrunk : bool
        Whether most columns have collapsed towards zero, as when all inputs were divided by a hundred.
    """

    lows: np.ndarray
    highs: np.ndarray
    is_foreign: np.ndarray
    is_empty: np.ndarray
    has_shrunk: bool

    def rejects(self, numbers: np.ndarray) -> np.ndarray:
        """Whether each cell holds a number that is not believed."""
        return (numbers < self.lows) | (numbers > self.highs)

    def applied(self, numbers: np.ndarray) -> np.ndarray:
        """The numbers, with NaN for those that are not believed."""
        return np.where(self.rejects(numbers), np.nan, numbers)


@dataclass(frozen=True)
class UsualColumns:
    """What the training sites' columns of numbers were like. Model files store this.

    Attributes
    ----------
    medians, spreads
        Those of the middle site. A spread is a standard deviation that is taken from quantiles.
    shifts, stretches
        How far the sites' medians lie from that median, and by what factor their spreads differ from that spread.
    bulk_lows, bulk_highs
        Between these lie nearly all cells.
    lows, highs
        Beyond these a cell is wild, at a site that is like the training sites.
    """

    medians: np.ndarray
    spreads: np.ndarray
    shifts: np.ndarray
    stretches: np.ndarray
    bulk_lows: np.ndarray
    bulk_highs: np.ndarray
    lows: np.ndarray
    highs: np.ndarray

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UsualColumns) and self.as_json() == other.as_json()

    @classmethod
    def from_json(cls, stored: dict[str, list[float]]) -> "UsualColumns":
        """The inverse of `as_json`."""
        return cls(**{name: np.array(values, dtype=np.float32) for name, values in stored.items()})

    def as_json(self) -> dict[str, list[float]]:
        """Each number with the fewest digits that give the same float32."""
        names = [field.name for field in dataclasses.fields(self)]
        return {name: getattr(self, name).astype(str).astype(float).tolist() for name in names}

    @classmethod
    def of(cls, sites: Sequence[np.ndarray]) -> tuple["UsualColumns", list[Limits]]:
        """What is usual in these rows of each training site, and the limits of each.

        Each site is first held against the majority, so that its own faults do not become part of what is usual.
        """
        low_codes, high_codes = _big_codes_in(np.concatenate(sites))
        sites = [np.where((numbers <= low_codes) | (numbers >= high_codes), np.nan, numbers) for numbers in sites]
        majority = cls._of_majority([_Sorted(_without_columns_of_a_code(numbers)) for numbers in sites])
        found = [majority.limits_for(numbers) for numbers in sites]
        usual = cls._of_all([own.applied(numbers) for own, numbers in zip(found, sites)])

        limits = []
        for own in found:
            lows = np.fmax(own.lows, _just_above(low_codes))
            highs = np.fmin(own.highs, -_just_above(-high_codes))
            limits.append(dataclasses.replace(own, lows=lows, highs=highs, is_empty=own.is_empty & ~usual.never_varied))
        return usual, limits

    @classmethod
    def _of_majority(cls, sites: Sequence["_Sorted"]) -> "UsualColumns":
        medians = np.array([site.median for site in sites])
        spreads = np.array([site.spread for site in sites])
        median = _middle(medians)
        spread = _middle(spreads)
        lowest = _middle(np.array([site.lowest for site in sites]))
        highest = _middle(np.array([site.highest for site in sites]))
        margin = np.where(spread > 0, _ONE_SITES_RANGE * _margin(highest - lowest, spread), np.inf)
        return cls(
            medians=median,
            spreads=spread,
            shifts=_OUTERMOST * _middle(abs(medians - median)),
            stretches=_middle(_factor_between(spreads, spread)) ** _OUTERMOST,
            bulk_lows=-_middle(np.array([-site.quantile(_TAIL) for site in sites])),
            bulk_highs=_middle(np.array([site.quantile(1 - _TAIL) for site in sites])),
            lows=_or_else(lowest - margin, -np.inf),
            highs=_or_else(highest + margin, np.inf),
        )

    @classmethod
    def _of_all(cls, believed: Sequence[np.ndarray]) -> "UsualColumns":
        sites = [_Sorted(numbers) for numbers in believed]
        pooled = _Sorted(np.concatenate(believed))
        medians = np.array([site.median for site in sites])
        spreads = np.array([site.spread for site in sites])
        # Where every site is too small to judge, they count as one.
        median = _or_else(_middle(medians), pooled.median)
        spread = _or_else(_middle(spreads), pooled.spread)
        margin = _margin(pooled.highest - pooled.lowest, pooled.spread)
        usual = cls(
            medians=median,
            spreads=spread,
            shifts=np.fmax.reduce(abs(medians - median)),
            stretches=np.fmax.reduce(_factor_between(spreads, spread), initial=1),
            bulk_lows=pooled.quantile(_TAIL),
            bulk_highs=pooled.quantile(1 - _TAIL),
            lows=np.fmax(pooled.lowest - margin, _just_above(-_code_above(-pooled.highest, -pooled.lowest))),
            highs=np.fmin(pooled.highest + margin, -_just_above(-_code_above(pooled.lowest, pooled.highest))),
        )
        finite = {name: np.nan_to_num(values.astype(np.float32)) for name, values in vars(usual).items()}
        return dataclasses.replace(usual, **finite)  # JSON has no NaN

    @property
    def never_varied(self) -> np.ndarray:
        """Whether each column had one value in training, or none."""
        return self.lows == self.highs

    @functools.cached_property
    def limits(self) -> Limits:
        """Those of a site that is like the training sites."""
        unknown = np.full_like(self.medians, np.nan)[None]
        return dataclasses.replace(self._limits_for(unknown), is_empty=np.zeros(unknown.size, dtype=bool))

    def limits_for(self, numbers: np.ndarray) -> Limits:
        """The limits of the site that has these rows. With few rows, it is taken to be like the training sites."""
        return self._limits_for(numbers) if len(numbers) >= FEWEST_CELLS else self.limits

    @np.errstate(all="ignore")
    def _limits_for(self, numbers: np.ndarray) -> Limits:
        low_codes = self._first_strays(numbers, side=-1)
        high_codes = self._first_strays(numbers, side=1)
        site = _Sorted(np.where((numbers <= low_codes) | (numbers >= high_codes), np.nan, numbers))

        # The limits move and grow with the site.
        median = _or_else(site.median, self.medians)
        growth = np.where(site.spread > self.spreads, _or_else(_factor_between(site.spread, self.spreads), 1), 1)
        lows = np.fmin(self.lows, median - growth * (self.medians - self.lows))
        highs = np.fmax(self.highs, median + growth * (self.highs - self.medians))

        # A measurement that stays well above zero cannot be zero.
        stays_positive = (self.bulk_lows > _GAP * self.spreads) & (self.spreads > 0) & ~(site.quantile(0) <= 0)
        low_codes = np.fmax(low_codes, np.where(stays_positive, 0, np.nan).astype(np.float32))
        lows = np.fmax(lows, _just_above(low_codes))
        highs = np.fmin(highs, -_just_above(-high_codes))

        stretch = _factor_between(site.spread, self.spreads) / self.stretches
        is_near_zero = abs(site.median) < np.maximum(abs(self.medians), self.spreads) / _FOREIGN_STRETCH
        has_collapsed = self._is_dense & is_near_zero & (site.spread < self.spreads) & (stretch > _FOREIGN_STRETCH**2)
        is_foreign = self._is_foreign(site, stretch, has_collapsed)
        is_empty = np.isnan(numbers).all(0) & ~self.never_varied
        lows = np.where(is_foreign | self.never_varied, np.inf, lows)
        return Limits(lows, highs, is_foreign, is_empty, has_shrunk=2 * int(has_collapsed.sum()) > len(lows))

    @property
    def _is_dense(self) -> np.ndarray:
        """False for a count that is mostly zero, which may have any spread and any gaps at a site."""
        return self.medians - self.bulk_lows > self.spreads / 4

    def _first_strays(self, numbers: np.ndarray, side: int) -> np.ndarray:
        """In each column, where the cells begin that lie beyond the training cells and apart from the site's others.

        It is NaN where there are none. `side` is 1 for those above, and -1 for those below.
        """
        cells = side * numbers
        near_end, far_end = np.sort([side * self.bulk_lows, side * self.bulk_highs], axis=0)
        is_beyond = cells > far_end + _GAP * self.spreads
        is_inside = (cells >= near_end - _GAP * self.spreads) & ~is_beyond
        first = np.min(cells, axis=0, where=is_beyond, initial=np.inf)
        gap = first - np.max(cells, axis=0, where=is_inside, initial=-np.inf)
        is_apart = (self.spreads > 0) & np.isfinite(gap) & (gap > _GAP * self.spreads)
        is_no_count = (side < 0) | (first == np.fmax.reduce(cells))  # a 9 beside an 11 is a count
        is_code = is_apart & np.isin(side * first, _USUAL_CODES) & is_no_count

        # Other values must be many and far, as when a site changed its unit one day.
        strays = is_beyond.sum(0)
        others = is_inside.sum(0)
        are_many = (strays >= np.maximum(_STRAY_SHARE * others, _FEWEST_STRAYS)) & (strays < others)
        is_far = gap > far_end - near_end + _FOREIGN_SHIFT * self.shifts
        is_cluster = is_apart & self._is_dense & are_many & is_far
        is_a_class = is_cluster.sum() > min(len(gap) / 2, _MOST_FOREIGN)  # which stands apart in many columns
        return np.where(is_code | (is_cluster & ~is_a_class), side * first, np.nan)

    def _is_foreign(self, site: "_Sorted", stretch: np.ndarray, has_collapsed: np.ndarray) -> np.ndarray:
        shift = abs(site.median - self.medians) / (self.spreads + self.shifts)
        oddness = np.fmax(shift / _FOREIGN_SHIFT, np.log(stretch) / np.log(_FOREIGN_STRETCH))
        oddness[~(self.spreads > 0)] = np.nan

        # A site of one class may be narrow, but it lies where the training rows do.
        is_outside = (site.median < self.bulk_lows) | (site.median > self.bulk_highs)
        is_code = is_outside & (self.spreads > 0) & (site.spread == 0) & np.isin(site.median, _USUAL_CODES)
        oddness[is_code] = np.nan

        ranked = -np.sort(-oddness[~np.isnan(oddness)])
        of_whole_site = ranked[min(len(ranked) // 2, _MOST_FOREIGN)] if len(ranked) else 0
        return is_code | ((is_outside | has_collapsed) & (oddness > max(1, _STANDING_OUT * of_whole_site)))


class _Sorted:
    """Each column's extremes, and a sample of its cells in order, with the missing ones last."""

    def __init__(self, numbers: np.ndarray) -> None:
        self.lowest = np.fmin.reduce(numbers)
        self.highest = np.fmax.reduce(numbers)
        self.cells = np.sort(numbers[:: len(numbers) // _MOST_ROWS + 1], axis=0)
        self.counts = (~np.isnan(self.cells)).sum(0)
        self.median = self.quantile(0.5)
        self.spread = (self.quantile(0.9) - self.quantile(0.1)) / 2.56  # a normal distribution's is its deviation

    def quantile(self, level: float) -> np.ndarray:
        """NaN for a column with too few cells."""
        places = np.rint(level * (self.counts - 1)).astype(int)
        return np.where(self.counts >= FEWEST_CELLS, self.cells[places, np.arange(len(places))], np.nan)


@np.errstate(all="ignore")
def _margin(width: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """How far a cell may lie beyond a range of this width."""
    tails = np.fmin(np.maximum(width / (_NORMAL_WIDTH * spread), 1), _HEAVIEST_TAILS)
    return _WILD_WIDTHS * tails * width


def _big_codes_in(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the nearest of the `_BIG_CODES` that lie far below and far above its other cells, or NaN."""
    others = np.where(np.isin(numbers, _BIG_CODES), np.nan, numbers)
    lowest = np.fmin.reduce(others)
    highest = np.fmax.reduce(others)
    return -_code_above(-highest, -lowest), _code_above(lowest, highest)


def _code_above(lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """The first of the `_NINES` that lies far above each range, or NaN."""
    nines = np.array(_NINES, dtype=np.float32)[:, None]
    is_far = (nines - highest > np.maximum(highest - lowest, nines / 2)) & (highest > lowest)
    return np.fmin.reduce(np.where(is_far, nines, np.nan))


def _without_columns_of_a_code(numbers: np.ndarray) -> np.ndarray:
    """A site has no say in what is usual for a column that holds nothing but a code there."""
    lowest = np.fmin.reduce(numbers)
    return np.where((lowest == np.fmax.reduce(numbers)) & np.isin(lowest, _USUAL_CODES), np.nan, numbers)


def _just_above(values: np.ndarray) -> np.ndarray:
    """Not the very next float, since above zero that is one which some processors take for zero."""
    return values + np.maximum(abs(values) * np.float32(1e-6), np.finfo(np.float32).tiny)


def _middle(by_site: np.ndarray) -> np.ndarray:
    """Each column's median, without NaNs. Of two in the middle it takes one, and so sides with half of the sites."""
    places = (np.sum(~np.isnan(by_site), axis=0) - 1) // 2
    return np.sort(by_site, axis=0)[places, np.arange(len(places))]


@np.errstate(all="ignore")
def _factor_between(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The larger over the smaller, or NaN if that is zero."""
    smaller = np.minimum(first, second)
    return np.where(smaller > 0, np.maximum(first, second) / smaller, np.nan)


def _or_else(values: np.ndarray, fallback: np.ndarray | float) -> np.ndarray:
    return np.where(np.isnan(values), fallback, values)
