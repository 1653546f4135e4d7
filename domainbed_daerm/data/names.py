"""The names of classes, domains and splits, as people write them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ..settings.reading import FirstReading, Reading

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
WHOLE = 3  # a folder or list that repeats the others, as VLCS's `full` does
_SPLIT_WORDS = dict.fromkeys(["train", "training", "trn"], TRAIN) | dict.fromkeys(["test", "testing", "tst"], TEST)
_SPLIT_WORDS |= dict.fromkeys(["val", "valid", "validate", "validation", "validating", "crossval", "dev"], VAL)
_SPLIT_WORDS |= {"eval": TEST, "evaluation": TEST, "holdout": TEST, "full": WHOLE, "all": WHOLE, "trainval": WHOLE}
_BLANKS = {"", "nan", "NaN", "NAN", "<NA>", "#N/A", "N/A", "n/a", "NULL", "#VALUE!", "#REF!"}
_BLANKS_AMONG_NUMBERS = {"NA", "na", "None", "none", "null", "?", "-", "."}  # among words, these may be real names
_PLAIN_NUMBER, _ZERO_FRACTION = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?"), re.compile(r"(-?\d+)(\.0+|,00?)")


def tidy(name: str) -> str:
    """One spelling for a name: macOS stores accents decomposed, other systems do not."""
    return unicodedata.normalize("NFC", name.strip())


def ordered(names: Iterable[str]) -> list[str]:
    """The distinct names in the order that numbers them: by value if all are integers, else as text."""
    distinct = sorted(set(names))
    return sorted(distinct, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in distinct) else distinct


def split_in(name: str) -> tuple[int | None, str]:
    """The split that a name like `Training Set` or `clipart_test` speaks of, and the rest of the name."""
    for match in reversed(list(re.finditer(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))):
        if (word := re.sub(r"(?<=...)(set|data)$", "", match[0].lower())) in _SPLIT_WORDS:
            return _SPLIT_WORDS[word], (name[: match.start()].rstrip("_-. ") + name[match.end() :]).strip("_-. ")
    return None, name


def likeness(name: str) -> str:
    """Equal for names that differ only in case, separators or the way a number is written."""
    if re.fullmatch(r"[+-]?\d{1,15}([.,]\d+)?([eE][+-]?\d+)?", name):
        return repr(float(name.replace(",", ".")))
    return re.sub(r"[\s_\u200b\ufeff-]", "", name.casefold()) or name


def respellings(names: Iterable[str], reading: Reading) -> dict[str, str]:
    """Where a table has both 1 and 1.0, as after a join in pandas, the integers that its floats stand for."""
    distinct = set(names)
    whole = {name: match[1] for name in distinct if (match := _ZERO_FRACTION.fullmatch(name))}
    mixed = distinct & set(whole.values()) or len(set(whole.values())) < len(whole)
    return whole if mixed and not isinstance(reading, FirstReading) else {}


def refuse_blanks(column: Sequence[str], role: str, where: Callable[[int], str], reading: Reading) -> None:
    """Programs write a missing value as `nan` or the like, which would become a class or a domain."""
    counts = Counter(column)
    real = counts.keys() - _BLANKS - _BLANKS_AMONG_NUMBERS
    among_numbers = len(real) > 1 and all(map(_PLAIN_NUMBER.fullmatch, real))
    if blanks := counts.keys() - real if among_numbers else counts.keys() & _BLANKS:
        first = next(row for row, name in enumerate(column) if name in blanks)
        reading.suspect(
            f"{sum(counts[name] for name in blanks)} rows have no {role}, but {column[first]!r} or the like; "
            f"the first is {where(first)}. Fill them in, or remove them."
        )
