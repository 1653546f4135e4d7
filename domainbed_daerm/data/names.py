"""The names of classes, domains and splits, as people write them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..settings.reading import SPLITS, Reading

# Splits are numbered by their place in SPLITS.
TRAIN = 0
VAL = 1
TEST = 2
WHOLE = 3  # a folder or list that repeats the others, as VLCS's `full` does

_WORDS_FOR = {
    TRAIN: ("train", "training", "trn"),
    VAL: ("val", "valid", "validate", "validation", "validating", "crossval", "dev"),
    TEST: ("test", "testing", "tst", "eval", "evaluation", "holdout"),
    WHOLE: ("full", "all", "trainval"),
}
_SPLIT_OF_WORD = {word: split for split, words in _WORDS_FOR.items() for word in words}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # It finds the words of snake_case, CamelCase and CAPITALS.
_WORD_ENDING = re.compile(r"(?<=...)(set|data)$")  # as in `trainset` and `testdata`
_SEPARATORS = "_-. "
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")  # Text that was copied from a terminal may hold these, unseen.

BLANKS = {"", "nan", "NaN", "NAN", "<NA>", "#N/A", "N/A", "n/a", "NULL", "#VALUE!", "#REF!"}
BLANKS_AMONG_NUMBERS = {"NA", "na", "None", "none", "null", "?", "-", "."}  # Among words, these may be real names.

_INTEGER = re.compile(r"-?[0-9]{1,18}")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")
_ANY_NUMBER = re.compile(r"[+-]?\d{1,15}([.,]\d+)?([eE][+-]?\d+)?")
INTEGER_AS_FLOAT = re.compile(r"(-?\d+)(\.0+|,00?)")


class SplitInName(NamedTuple):
    """The split that a name speaks of, if any, and the name without that word."""

    split: int | None
    rest: str


def tidy(name: str) -> str:
    """One spelling for a name: macOS stores accents decomposed, and other systems do not."""
    return unicodedata.normalize("NFC", name.strip())


def ordered(names: Iterable[str]) -> list[str]:
    """The distinct names in the order that numbers them: by value if all are integers, and otherwise as text."""
    distinct = sorted(set(names))
    if all(_INTEGER.fullmatch(name) for name in distinct):
        return sorted(distinct, key=int)
    return distinct


def split_in(name: str) -> SplitInName:
    """The split in a name like `Training Set` or `clipart_test`. Of several words for a split, the last counts."""
    for match in reversed(list(_WORD.finditer(name))):
        word = _WORD_ENDING.sub("", match[0].lower())
        if word in _SPLIT_OF_WORD:
            before = name[: match.start()].rstrip(_SEPARATORS)
            after = name[match.end() :]
            return SplitInName(_SPLIT_OF_WORD[word], (before + after).strip(_SEPARATORS))
    return SplitInName(None, name)


def split_named(name: str, codes: Mapping[str, str]) -> int | None:
    """The split that a cell or folder stands for: by the `codes` of --splits if it is one, or else by its words."""
    for code, split in codes.items():
        if likeness(tidy(code)) == likeness(name):
            return SPLITS.index(split)
    return split_in(name).split


def likeness(name: str) -> str:
    """A key that is equal for names that differ only in case, width, separators or the way a number is written."""
    name = _COLOUR_CODE.sub("", unicodedata.normalize("NFKC", name))
    if _ANY_NUMBER.fullmatch(name):
        return repr(float(name.replace(",", ".")))
    return re.sub(r"[\s_\u200b\ufeff-]", "", name.casefold()) or name


def respelt(column: list[str], reading: Reading) -> list[str]:
    """The column with integers in place of floats, if it has both `1` and `1.0`, as after a join in pandas."""
    if reading.keep_number_spellings:
        return column
    names = set(column)
    integer_of = {}
    for name in names:
        match = INTEGER_AS_FLOAT.fullmatch(name)
        if match:
            integer_of[name] = match[1]
    names_after = {integer_of.get(name, name) for name in names}
    if len(names_after) == len(names):  # No number is written in two ways, so the names stay as the user has them.
        return column
    return [integer_of.get(name, name) for name in column]


def refuse_blanks(column: Sequence[str], role: str, where: Callable[[int], str], reading: Reading) -> None:
    """Stop on missing values, which programs write as `nan` or the like, and which would become a class or domain.

    `role` is what the column holds, and `where` says for a row's number where the user can find that row.
    """
    counts = Counter(column)
    real_names = counts.keys() - BLANKS - BLANKS_AMONG_NUMBERS
    are_numbers = len(real_names) > 1 and all(_PLAIN_NUMBER.fullmatch(name) for name in real_names)
    blanks = counts.keys() - real_names if are_numbers else counts.keys() & BLANKS
    if not blanks:
        return
    blank_rows = sum(counts[name] for name in blanks)
    first = next(row for row, name in enumerate(column) if name in blanks)
    reading.suspect(
        f"{blank_rows} rows have no {role}, but {column[first]!r} or the like; "
        f"the first is {where(first)}. Fill them in, or remove them."
    )
