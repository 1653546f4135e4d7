"""One column of a table, as numbers or as categories."""

import numbers
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...core.errors import DaermError, few, warn
from ...settings.reading import Reading
from ..images import EXTENSIONS
from ..names import BLANKS, BLANKS_AMONG_NUMBERS, INTEGER_AS_FLOAT, likeness, ordered, tidy
from .numbers import Number, marks_shown, number_in
from .text import from_cell

MOST_CATEGORIES = 1000  # Each one becomes an input of the network.
_SAMPLE = 2000  # distinct cells, from which a column is judged to be text before all of it is parsed
_GLANCE = 20  # The same, for the first rows of a file.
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
    """

    name: str
    where: Callable[[int], str]
    decimal_mark: str | None = None

    @classmethod
    def in_memory(cls) -> "Origin":
        """That of a DataFrame that the user gave."""
        return cls("The table", lambda row: f"row {row}")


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


class Cells:
    """The cells of the column `name` of a table from `origin`."""

    def __init__(self, cells: pd.Series, name: str, origin: Origin) -> None:
        self.cells = cells
        self.name = name
        self.origin = origin

    def read(self, reading: Reading) -> tuple[np.ndarray, list[str] | None]:
        """The column's values, and its categories if it holds text."""
        if self.cells.dtype.kind in "mMc":
            raise self._error(f"holds {self.cells.dtype} values. Turn them into numbers, or {self._dropping}.")
        if self._has_number_type():
            return self.as_numbers(), None
        places, distinct = self._factorized()
        is_declared_text = isinstance(self.cells.dtype, pd.CategoricalDtype)
        if not is_declared_text and self._share_of_numbers(places, distinct) > 0.5:
            try:
                return self.as_numbers(), None
            except _NotANumber as error:
                # Such as 1, 2 and 3+, which may well be meant as categories.
                reading.suspect(f"{error} Otherwise its values count as categories.")

        self._refuse_image_files(distinct)
        if len(distinct) > 10 * MOST_CATEGORIES:  # Then tidying them all would take long, and could not help.
            raise self._too_many_categories(len(distinct))
        names = [as_name(cell) for cell in distinct]
        categories = ordered(set(names) - MISSING_TEXT)
        if len(categories) > MOST_CATEGORIES:
            raise self._too_many_categories(len(categories))
        self._warn_of_lookalikes(categories)
        return _codes(names, categories)[places], categories

    def refuse_too_many_texts(self) -> None:
        """Stop if these cells, which are only the first of their column, already make too many categories."""
        places, distinct = self._factorized()
        if len(distinct) <= MOST_CATEGORIES or self._share_of_numbers(places, distinct[:_GLANCE]) > 0.5:
            return
        self._refuse_image_files(distinct)
        count = len({as_name(cell) for cell in distinct} - MISSING_TEXT)
        if count > MOST_CATEGORIES:
            raise self._too_many_categories(count)

    def as_numbers(self) -> np.ndarray:
        """The cells as numbers, with NaN for the missing ones. Any other text is an error."""
        if self._has_number_type():
            is_plain = isinstance(self.cells.dtype, np.dtype)
            return self.cells.to_numpy() if is_plain else self.cells.to_numpy(np.float64, na_value=np.nan)
        places, distinct = self._factorized()
        parsed = [_number_in(cell) for cell in distinct]

        def first_of(place: int) -> str:
            return f"{distinct[place]!r} ({self.origin.where(int(np.argmax(places == place)))})"

        if None in parsed:
            raise _NotANumber(
                f"The column {self.name!r} holds numbers, but also {first_of(parsed.index(None))}. "
                f"Write a number there, or nothing if it is missing, or {self._dropping}."
            )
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
            if number.by_mark:
                values[place] = number.by_mark.get(mark or ".", min(number.by_mark.values()))
        return values[places]

    def as_codes(self, categories: list[str]) -> np.ndarray:
        """Each cell's place among a model's `categories`. One that is not among them counts as missing."""
        places, distinct = self._factorized()
        names = [_spelt_as_in(categories, as_name(cell)) for cell in distinct]
        codes = _codes(names, categories)[places]
        unknown = set(names) - set(categories) - MISSING_TEXT
        if unknown:
            warn(
                f"The column {self.name!r} has the categories {few(unknown)}, which the model was not trained on, so "
                f"they count as missing. It knows {few(categories)}."
            )
        return codes

    def as_names(self) -> tuple[list[str], np.ndarray]:
        """The texts of the distinct cells, and each row's place among them. Two cells may have the same text."""
        places, distinct = self._factorized()
        names = [as_name(cell) for cell in distinct]
        if (places < 0).any():
            names.append("")
        return names, places % max(len(names), 1)

    def _has_number_type(self) -> bool:
        return self.cells.dtype.kind in "biuf"

    def _factorized(self) -> tuple[np.ndarray, list[object]]:
        """Each row's place among the distinct cells, or -1 for a missing value, and those cells."""
        try:
            places, distinct = pd.factorize(self.cells)
        except (TypeError, NotImplementedError) as error:
            raise self._error("holds lists or the like. Give each value a column of its own.") from error
        return places, distinct.tolist()

    @staticmethod
    def _share_of_numbers(places: np.ndarray, distinct: list[object]) -> float:
        """Among the cells that are not missing. It is 1 if all are missing."""
        counts = np.bincount(places[places >= 0], minlength=len(distinct))
        number_count = 0
        text_count = 0
        for cell, count in zip(distinct[:_SAMPLE], counts.tolist()):
            number = _number_in(cell)
            if number is None:
                text_count += count
            elif number.by_mark:
                number_count += count
        return number_count / (number_count + text_count) if text_count else 1.0

    def _refuse_image_files(self, distinct: list[object]) -> None:
        if distinct and all(os.path.splitext(str(cell))[1].lower() in EXTENSIONS for cell in distinct[:_GLANCE]):
            raise self._error(
                f"names images, such as {distinct[0]!r}. To train on those, give a CSV with --columns "
                f"path={shlex.quote(self.name)}. To train on the other columns, {self._dropping}."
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
        return f"leave the column out with --drop {shlex.quote(self.name)}"

    def _too_many_categories(self, count: int) -> DaermError:
        return self._error(
            f"has {count} different texts or more, and at most {MOST_CATEGORIES} can be categories. "
            f"Group them, or {self._dropping}."
        )

    def _error(self, predicate: str) -> DaermError:
        return DaermError(f"The column {self.name!r} {predicate}")


class _NotANumber(DaermError):
    """A column of numbers has a cell of text."""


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


def _spelt_as_in(categories: list[str], name: str) -> str:
    """`3` for `3.0`, which is how a column of whole numbers is saved once it has a missing cell."""
    match = INTEGER_AS_FLOAT.fullmatch(name)
    return match[1] if match and name not in categories and match[1] in categories else name


def _codes(names: list[str], categories: list[str]) -> np.ndarray:
    """The code of each name, and then NaN for the place -1, which is that of a missing value."""
    code_of = {category: code for code, category in enumerate(categories)}
    return np.array([*(code_of.get(name, np.nan) for name in names), np.nan], dtype=np.float32)
