"""The columns `split` and `is_train`."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from ...core.errors import DaermError
from ..names import TRAIN, VAL, WHOLE, split_in

Column = Sequence[str] | None

# Rows that are not trained on select the model, so they are validation rows.
_SPLIT_OF_FLAG = {"1": TRAIN, "true": TRAIN, "yes": TRAIN, "0": VAL, "false": VAL, "no": VAL}


def splits_from(split: Column, is_train: Column, where: Callable[[int], str], is_sure: bool = True) -> list[int]:
    """TRAIN, VAL or TEST for each row, or an empty list if neither column says.

    Parameters
    ----------
    split, is_train
        The cells of the two columns, or None for one that is absent.
    where
        Says for a row's number where the user can find that row.
    is_sure
        Whether `split` is surely about splits. If not, it is ignored unless most of its cells name one.
    """
    by_flag = _read(is_train or [], _split_of_flag, where, "is_train", "true or false")
    if not split or not (is_sure or _mostly_names_splits(split)):
        return by_flag
    by_name = _read(split, _split_of_name, where, "split", "train, val or test")
    for row, (flagged, named) in enumerate(zip(by_flag, by_name)):
        if (flagged == TRAIN) != (named == TRAIN):
            raise DaermError(f"{where(row)}: split and is_train disagree. Ignore one, as with --columns is_train=")
    return by_name


def _mostly_names_splits(column: Sequence[str]) -> bool:
    naming = sum(count for cell, count in Counter(column).items() if _split_of_name(cell) is not None)
    return naming > len(column) / 2


def _split_of_flag(cell: str) -> int | None:
    without_zero_fraction = re.sub(r"[.,]0+$", "", cell.lower())
    return _SPLIT_OF_FLAG.get(without_zero_fraction)


def _split_of_name(cell: str) -> int | None:
    split = split_in(cell).split
    return None if split == WHOLE else split


def _read(
    column: Sequence[str], meaning: Callable[[str], int | None], where: Callable[[int], str], name: str, words: str
) -> list[int]:
    split_of_cell = {}
    for cell in set(column):
        split = meaning(cell)
        if split is not None:
            split_of_cell[cell] = split
    strange_rows = [row for row, cell in enumerate(column) if cell not in split_of_cell]
    if strange_rows:
        first = strange_rows[0]
        raise DaermError(
            f"{where(first)}: {name} is {column[first]!r} ({len(strange_rows)} such rows). "
            f"Write {words}, or ignore the column with --columns {name}="
        )
    return [split_of_cell[cell] for cell in column]
