"""Numbers as spreadsheets write them: with either decimal mark, grouped digits, a unit or a bound."""

import re
from collections.abc import Iterable
from typing import NamedTuple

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
