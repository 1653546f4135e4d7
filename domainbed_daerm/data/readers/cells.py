"""One column of a table, as numbers, as categories, or as the names of labels or domains."""

import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...core.errors import DaermError, few, option, warn
from ...settings.reading import Reading
from ..images import EXTENSIONS
from ..names import BLANKS, BLANKS_AMONG_NUMBERS, in_one_case, likeness, numbered, ordered, spelt_as_in, tidy
from ..text import from_cell

# Numbers as spreadsheets write them: with either decimal mark, grouped digits, a unit or a bound.

_SPACES = "[ '\u2019\u00a0\u202f\u2009]"  # and apostrophes, which group digits in Switzerland
_CURRENCY = "[$€£¥₹]"
_BOUND = re.compile(r"^(?:[<>]=?|[≤≥])\s*|(?<=\d)\+$")  # as for an age above 89, or a value below what can be detected
_DECORATED = re.compile(
    rf"(?P<sign>[+-]?)(?P<before>{_CURRENCY}?)\s*(?P<inner_sign>-?)(?P<digits>.*?)\s*(?P<after>{_CURRENCY}|%|)",
    re.DOTALL,
)


def _spelling(decimal_mark: str, group_mark: str) -> re.Pattern[str]:
    # Groups have three digits, but in India those before the last have two.
    grouped = rf"[1-9]\d{{0,2}}(?:(?:{group_mark}|{_SPACES})\d{{2,3}})*(?:{group_mark}|{_SPACES})\d{{3}}"
    return re.compile(
        rf"(?=.?\d)(?P<whole>\d*|{grouped})(?:{decimal_mark}(?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?", re.ASCII
    )


_SPELLINGS = {".": _spelling(r"\.", ","), ",": _spelling(",", r"\.")}


class Number(NamedTuple):
    """A cell's value under each decimal mark with which it can be read, and its currency or percent sign.

    If it `is_bound`, as `> 89` and `90+` are, its value is that bound.
    """

    by_mark: dict[str, float]
    unit: str = ""
    is_bound: bool = False

    @property
    def is_ambiguous(self) -> bool:
        """Whether its value depends on the decimal mark, as that of `1,234` does."""
        return len(set(self.by_mark.values())) > 1


def number_in(cell: str) -> Number | None:
    """The number that the text of a cell spells, if it does."""
    cell, bounds = _BOUND.subn("", cell.strip().replace("\u2212", "-"))
    if cell.startswith("(") and cell.endswith(")"):  # Accountants write a negative number so.
        cell = f"-{cell[1:-1]}"
    parts = _DECORATED.fullmatch(cell)
    assert parts is not None  # Every part of that pattern may be empty.
    sign = "-" if "-" in (parts["sign"], parts["inner_sign"]) else ""
    divisor = 100 if parts["after"] == "%" else 1

    by_mark = {}
    for mark, spelling in _SPELLINGS.items():
        match = spelling.fullmatch(parts["digits"])
        if match:
            whole = re.sub(r"\D", "", match["whole"])
            by_mark[mark] = float(f"{sign}0{whole}.{match['fraction'] or 0}{match['exponent'] or ''}") / divisor
    return Number(by_mark, parts["before"] + parts["after"], bounds > 0) if by_mark else None


def marks_shown(numbers: Iterable[Number | None]) -> set[str]:
    """The decimal marks of those numbers that can be read in only one way."""
    return {mark for number in numbers if number and len(number.by_mark) == 1 for mark in number.by_mark}


# The cells of a column.

MOST_CATEGORIES = 1000  # Each one becomes an input of the network.
_SAMPLE = 2000  # distinct cells, from which a column is judged to be text before all of it is parsed
_FEW_CODES = 20
_DIGITS = re.compile(r"[0-9]+")
MISSING_TEXT = BLANKS | {"NA", "?"}
MISSING_NUMBER = {blank.lower() for blank in BLANKS | BLANKS_AMONG_NUMBERS} | {"#div/0!", "#num!", "\u2013", "\u2014"}
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class Origin:
    """Where a table comes from.

    Parameters
    ----------
    name
        What messages call it.
    where
        Says for a row's number where the user can find that row.
    decimal_mark
        The one that the table as a whole uses, if that is known.
    declares_types
        Whether its format says which columns are text, as parquet does and CSV does not.
    """

    name: str
    where: Callable[[int], str]
    decimal_mark: str | None = None
    declares_types: bool = False

    @classmethod
    def in_memory(cls) -> "Origin":
        """That of a DataFrame that the user gave."""
        return cls("The table", lambda row: f"row {row}")

    @classmethod
    def of_lines(cls, file: Path, lines: Sequence[int], decimal_mark: str | None = None) -> "Origin":
        """That of a text file, whose rows begin on these lines."""
        return cls(str(file), lambda row: f"{file}, line {lines[row]}", decimal_mark)


def as_name(cell: object) -> str:
    """The text of a cell that names something. It is empty for a missing value."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, str):
        return tidy(from_cell(cell.strip()))
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, (float, np.floating)) and float(cell).is_integer():
        return str(int(cell))
    return str(cell)


def texts_of(column: pd.Series) -> list[str]:
    """Each cell `as_name`."""
    texts, places = _distinct_texts(column)
    return np.array(texts, dtype=object)[places].tolist()


def numbered_column(column: pd.Series, role: str, origin: Origin, reading: Reading) -> tuple[list[str], np.ndarray]:
    """The distinct names in a column that plays this role, and each row's number among them."""
    return numbered(*_distinct_texts(column), role, origin.where, reading)


def _distinct_texts(column: pd.Series) -> tuple[list[str], np.ndarray]:
    """The texts of the distinct cells, and each row's place among them. Two cells may have the same text."""
    places, distinct = _factorized(column, str(column.name))
    texts = [as_name(cell) for cell in distinct]
    if (places < 0).any():
        texts.append("")
    return texts, places % max(len(texts), 1)


def _factorized(column: pd.Series, name: str) -> tuple[np.ndarray, list[object]]:
    """Each row's place among the distinct cells, or -1 for a missing value, and those cells."""
    try:
        places, distinct = pd.factorize(column)
    except (TypeError, NotImplementedError) as error:
        raise DaermError(
            f"The column {name!r} holds lists or the like. Give each value a column of its own."
        ) from error
    return places, distinct.tolist()


@dataclass(frozen=True)
class Feature:
    """A column as it was read.

    Parameters
    ----------
    values
        Numbers, or places among the `categories`. A missing cell is NaN.
    categories
        None for a column of numbers.
    is_declared
        Whether the table itself says that the column holds categories.
    is_percent
        Whether its numbers were written with a percent sign.
    doubt
        What is suspect about reading it so, as the rest of a sentence that begins with its name.
    """

    values: np.ndarray
    categories: list[str] | None = None
    is_declared: bool = False
    is_percent: bool = False
    doubt: str | None = None


class Cells:
    """The cells of the column `name` of a table from `origin`. Those that are among the `na_values` are missing."""

    def __init__(self, cells: pd.Series, name: str, origin: Origin, na_values: Collection[str] = ()) -> None:
        self.cells = _without(na_values, cells, name) if na_values else cells
        self.name = name
        self.origin = origin

    def read(self, reading: Reading) -> Feature:
        """The column as numbers or as categories, whichever it holds."""
        if self.cells.dtype.kind in "mMc":
            raise self._error(f"holds {self.cells.dtype} values. Turn them into numbers, or {self._dropping}.")
        if self.cells.dtype.kind in "biuf":
            return self.as_numbers()
        places, distinct = _factorized(self.cells, self.name)
        counts = np.bincount(places[places >= 0], minlength=len(distinct))
        is_declared = self._is_declared_text(distinct)
        doubt = None
        if not is_declared and _are_mostly_numbers(distinct, counts):
            try:
                return self.as_numbers()
            except _NotANumber as error:
                doubt = f"holds numbers, but also {error.cell}, so they would count as categories"

        self._refuse_image_files(distinct)
        if len(distinct) > 10 * MOST_CATEGORIES:  # Then tidying them all would take long, and could not help.
            raise self._too_many_categories(len(distinct))
        names = ["" if name in MISSING_TEXT else name for name in map(as_name, distinct)]
        names = in_one_case(names, counts, f"categories of {self.name!r}", reading)
        categories = ordered(set(names) - {""})
        if len(categories) > MOST_CATEGORIES:
            raise self._too_many_categories(len(categories))
        self._warn_of_lookalikes(categories)
        return Feature(_codes(names, categories)[places], categories, is_declared, doubt=doubt)

    def as_numbers(self) -> Feature:
        """The cells as numbers. Any other text is an error."""
        if self.cells.dtype.kind in "biuf":
            is_plain = isinstance(self.cells.dtype, np.dtype)
            return Feature(self.cells.to_numpy() if is_plain else self.cells.to_numpy(np.float64, na_value=np.nan))
        places, distinct = _factorized(self.cells, self.name)
        parsed = [_number_in(cell) for cell in distinct]

        def first_of(place: int) -> str:
            return f"{distinct[place]!r} ({self.origin.where(int(np.argmax(places == place)))})"

        if None in parsed:
            raise _NotANumber(self.name, first_of(parsed.index(None)))
        found = [number for number in parsed if number]
        units = {number.unit for number in found} - {""}
        if len(units) > 1:
            raise self._error(f"mixes the units {few(units)}. Convert it to one.")
        marks = marks_shown(found)
        mark = min(marks) if len(marks) == 1 else None if marks else self.origin.decimal_mark

        values = np.full(len(distinct) + 1, np.nan)  # The last entry is for the place -1, a missing value.
        for place, number in enumerate(found):
            if number.is_ambiguous and mark is None:
                raise self._error(
                    f"has {first_of(place)}, in which the mark may start the decimals or group the thousands. "
                    "Save the numbers without grouping, and with commas between cells and a decimal point."
                )
            if "%" in units and not number.unit and any(number.by_mark.values()):
                raise self._error(
                    f"has percentages, but also {first_of(place)}, which may be one or a fraction. "
                    "Write all its cells with the sign, or all without."
                )
            if number.by_mark:
                values[place] = number.by_mark.get(mark or ".", min(number.by_mark.values()))
        return Feature(values[places], is_percent="%" in units)

    def as_codes(self, categories: list[str]) -> np.ndarray:
        """Each cell's place among a model's `categories`. One that is not among them counts as missing."""
        places, distinct = _factorized(self.cells, self.name)
        names = spelt_as_in(categories, map(as_name, distinct))
        unknown = set(names) - set(categories) - MISSING_TEXT
        if unknown:
            warn(
                f"The column {self.name!r} has the categories {few(unknown)}, which the model was not trained on, so "
                f"they count as missing. It knows {few(categories)}."
            )
        return _codes(names, categories)[places]

    def _is_declared_text(self, distinct: list[object]) -> bool:
        """Digits that come as text are codes, since whatever read them would otherwise have made numbers of them."""
        if isinstance(self.cells.dtype, pd.CategoricalDtype):
            return True
        if not distinct or not all(isinstance(cell, str) and _DIGITS.fullmatch(cell) for cell in distinct):
            return False
        if self.origin.declares_types:
            return True
        # A DataFrame's measurements are text if a row that has since been left out had a `?`.
        is_in_memory = self.origin.name == Origin.in_memory().name
        return is_in_memory and (len(distinct) <= _FEW_CODES or any(re.match("0.", str(cell)) for cell in distinct))

    def _refuse_image_files(self, distinct: list[object]) -> None:
        if distinct and all(os.path.splitext(str(cell))[1].lower() in EXTENSIONS for cell in distinct[:_FEW_CODES]):
            raise self._error(
                f"names images, such as {distinct[0]!r}. To train on those, give a file with "
                f"{option('columns', 'path=' + self.name)}. To train on the other columns, {self._dropping}."
            )

    def _warn_of_lookalikes(self, categories: list[str]) -> None:
        first_spelling: dict[str, str] = {}
        for category in categories:
            other = first_spelling.setdefault(likeness(category), category)
            if other != category:
                warn(f"In the column {self.name!r}, {other!r} and {category!r} count as different categories.")
                return

    @property
    def _dropping(self) -> str:
        return f"leave the column out with {option('drop', self.name)}"

    def _too_many_categories(self, count: int) -> DaermError:
        advice = f"Group them, or {self._dropping}."
        if count < self.cells.count():
            advice += f" If it names a subject, such as a patient, pass {option('columns', 'subject=' + self.name)}."
        return self._error(f"has {count} different texts, and at most {MOST_CATEGORIES} can be categories. {advice}")

    def _error(self, predicate: str) -> DaermError:
        return DaermError(f"The column {self.name!r} {predicate}")


class _NotANumber(DaermError):
    """A column of numbers has a cell of text."""

    def __init__(self, column: str, cell: str = "") -> None:
        super().__init__(
            f"The column {column!r} holds numbers, but also {cell}. Write a number there, or say that it is missing "
            f"with {option('na_values')}."
        )
        self.cell = cell


def _without(na_values: Collection[str], cells: pd.Series, name: str) -> pd.Series:
    """A value stands for a text in any letter case, and for a number however that is written."""
    codes = np.array([min(number.by_mark.values()) for number in map(number_in, na_values) if number], np.float32)
    if cells.dtype.kind in "iuf":
        return cells.mask(np.isin(cells.to_numpy(np.float32, na_value=np.nan), codes))
    words = {value.casefold() for value in na_values}

    def is_missing(text: str) -> bool:
        number = number_in(text)
        return text.casefold() in words or (number is not None and np.float32(min(number.by_mark.values())) in codes)

    places, distinct = _factorized(cells, name)
    return cells.mask(np.array([*(is_missing(as_name(cell)) for cell in distinct), False])[places])


def _are_mostly_numbers(distinct: list[object], counts: np.ndarray) -> bool:
    """Among the cells that are not missing. Bounds such as `> 89` count as numbers only beside more plain ones."""
    parsed = [_number_in(cell) for cell in distinct[:_SAMPLE]]
    is_text = np.array([number is None for number in parsed], dtype=bool)
    is_bound = np.array([number is not None and number.is_bound for number in parsed], dtype=bool)
    is_plain = np.array([number is not None and bool(number.by_mark) for number in parsed], dtype=bool) & ~is_bound
    counts = counts[:_SAMPLE]
    has_few_texts = not is_text.any() or counts[is_plain].sum() > counts[is_text].sum()
    return has_few_texts and is_bound.sum() <= is_plain.sum()


def _number_in(cell: object) -> Number | None:
    """A missing cell is a number without any value."""
    if isinstance(cell, (numbers.Number, np.bool_)):
        return Number(dict.fromkeys(".,", float(cell)))  # type: ignore[arg-type]
    word = as_name(cell).lower()
    if word in MISSING_NUMBER:
        return Number({})
    if word in _TRUTH_VALUES:
        return Number(dict.fromkeys(".,", _TRUTH_VALUES[word]))
    return number_in(word)


def _codes(names: list[str], categories: list[str]) -> np.ndarray:
    """The code of each name, and then NaN for the place -1, which is that of a missing value."""
    code_of = {category: code for code, category in enumerate(categories)}
    return np.array([*(code_of.get(name, np.nan) for name in names), np.nan], dtype=np.float32)
