"""The names of classes, domains and splits, as people write them."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.errors import DaermError, few
from ..core.progress import note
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


def numbered(
    texts: Sequence[str], places: np.ndarray, role: str, where: Callable[[int], str], reading: Reading
) -> tuple[list[str], np.ndarray]:
    """The names of the labels, domains or subjects, each in one spelling, and each row's number among them.

    Parameters
    ----------
    texts, places
        The texts of a column's distinct cells, and each row's place among them.
    role
        What the column holds.
    where
        Says for a row's number where the user can find that row.
    reading
    """
    counts = np.bincount(places, minlength=len(texts))
    _refuse_blanks(texts, places, role, where, reading)
    texts = _without_floats(texts, reading)
    if role == "subject":  # To take two for one only keeps more rows together.
        texts = [text.casefold() for text in texts]
    texts = in_one_case(texts, counts, f"{role}s", reading)
    names = ordered(texts)
    number_of = {name: number for number, name in enumerate(names)}
    return names, np.array([number_of[text] for text in texts], dtype=np.int64)[places]


def in_one_case(texts: Sequence[str], counts: np.ndarray, what: str, reading: Reading) -> list[str]:
    """The texts, with each name that is typed in several letter cases in its commonest spelling.

    Parameters
    ----------
    texts, counts
        Distinct cells, and how many rows have each.
    what
        What a message calls them, such as "labels".
    reading
        Where the case may carry meaning, this decides whether to stop, or to go on with both.
    """
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in zip(texts, counts.tolist()):
        spellings[_caseless(text)][text] += count
    twins = [sorted(own, key=lambda text: (-own[text], text)) for own in spellings.values() if len(own) > 1]
    if not twins or reading.keep_letter_cases:
        return list(texts)

    doubtful = [group for group in twins if _case_may_matter(group)]
    if doubtful:
        reading.suspect(
            f"Among the {what}, {few(doubtful[0])} differ only in their letter case, and may be one or several. "
            "If they are one, type them alike."
        )
    merged = [group for group in twins if not _case_may_matter(group)]
    if merged:
        others = f", and so are {len(merged) - 1} more" if len(merged) > 1 else ""
        note(f"Among the {what}, {few(merged[0][1:])} is read as {merged[0][0]!r}{others}.")
    commonest = {text: group[0] for group in merged for text in group}
    return [commonest.get(text, text) for text in texts]


def spelt_as_in(known: Sequence[str], names: Iterable[str]) -> list[str]:
    """Each name as the `known` one that it differs from only in letter case, or as `3.0` does from `3`."""
    exact = set(known)
    by_key = defaultdict(list)
    for name in known:
        by_key[_caseless(name)].append(name)

    def spelling_of(name: str) -> str:
        as_integer = INTEGER_AS_FLOAT.fullmatch(name)
        alike = by_key.get(as_integer[1] if as_integer else _caseless(name), [])
        return alike[0] if len(alike) == 1 and name not in exact else name

    return [spelling_of(name) for name in names]


def _caseless(name: str) -> str:
    return " ".join(name.casefold().split())


def _case_may_matter(spellings: Sequence[str]) -> bool:
    """It may in letters and genotypes, such as `a` and `A`, or `AaBb` and `aaBb`. It does not in words."""
    if len({"".join(text.split()) for text in spellings}) == 1:  # they differ only in their spaces
        return False
    letters = set(filter(str.isalpha, spellings[0].casefold()))
    irregular = [
        text for text in spellings if text not in (text.lower(), text.upper(), text.title(), text.capitalize())
    ]
    return len(letters) < 2 or len(irregular) > 1


def _without_floats(texts: Sequence[str], reading: Reading) -> Sequence[str]:
    """With integers in place of floats, if they have both `1` and `1.0`, as after a join in pandas."""
    matches = map(INTEGER_AS_FLOAT.fullmatch, texts)
    integers = [match[1] if match else text for match, text in zip(matches, texts)]
    # Unless some number is written in two ways, the names stay as the user has them.
    is_mixed = len(set(integers)) < len(set(texts))
    return integers if is_mixed and not reading.keep_number_spellings else texts


def _refuse_blanks(
    texts: Sequence[str], places: np.ndarray, role: str, where: Callable[[int], str], reading: Reading
) -> None:
    """Stop on missing values, which programs write as `nan` or the like, and which would become a class or domain."""
    real_names = set(texts) - BLANKS - BLANKS_AMONG_NUMBERS
    are_numbers = len(real_names) > 1 and all(_PLAIN_NUMBER.fullmatch(name) for name in real_names)
    blanks = set(texts) - real_names if are_numbers else BLANKS.intersection(texts)
    if not blanks:
        return
    rows = np.flatnonzero(np.array([text in blanks for text in texts])[places])
    first = texts[places[rows[0]]]
    written = f", but {first!r} or the like" if first else ""
    message = f"{len(rows)} rows have no {role}{written}; the first is {where(rows[0])}. Fill them in, or remove them."
    if "" in blanks:
        raise DaermError(message)
    reading.suspect(message)
