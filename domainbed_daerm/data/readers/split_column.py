"""The columns `split` and `is_train`."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ...core.errors import DaermError, option
from ..names import TEST, TRAIN, VAL, WHOLE, split_in, split_named

Column = Sequence[str] | None

# Rows that are not trained on select the model, so they are validation rows.
_SPLIT_OF_FLAG = {"1": TRAIN, "true": TRAIN, "yes": TRAIN, "0": VAL, "false": VAL, "no": VAL}


def splits_from(split: Column, is_train: Column, where: Callable[[int], str], codes: Mapping[str, str]) -> list[int]:
    """TRAIN, VAL or TEST for each row, or an empty list if neither column says.

    Parameters
    ----------
    split, is_train
        The cells of the two columns, or None for one that is absent.
    where
        Says for a row's number where the user can find that row.
    codes
        The split that --splits gives to each code.
    """
    if codes and not split:
        raise DaermError(
            f"{option('splits')} is given, but there is no split column. "
            f"Name it with {option('columns', 'split=NAME')}."
        )

    def split_of_name(cell: str) -> int | None:
        named = split_named(cell, codes)
        return None if named == WHOLE else named

    by_flag = _read(is_train or [], _split_of_flag, where, "is_train", "Write true or false")
    if not split:
        return by_flag
    advice = (
        f"Write train, val or test, say what each code means with {option('splits')}, "
        f"as in {option('splits', '0=train,1=val,2=test')}"
    )
    by_name = _read(split, split_of_name, where, "split", advice)
    for row, (flagged, named) in enumerate(zip(by_flag, by_name)):
        if (flagged == TRAIN) != (named == TRAIN):
            raise DaermError(
                f"{where(row)}: split and is_train disagree. Ignore one, as with {option('columns', 'is_train=')}"
            )
    return by_name


def mostly_names_splits(column: Sequence[str]) -> bool:
    """Whether most cells are words for a split."""
    naming = sum(count for cell, count in Counter(column).items() if split_in(cell).split in (TRAIN, VAL, TEST))
    return naming > len(column) / 2


def _split_of_flag(cell: str) -> int | None:
    without_zero_fraction = re.sub(r"[.,]0+$", "", cell.lower())
    return _SPLIT_OF_FLAG.get(without_zero_fraction)


def _read(
    column: Sequence[str], meaning: Callable[[str], int | None], where: Callable[[int], str], name: str, advice: str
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
            f"{advice}, or ignore the column with {option('columns', name + '=')}"
        )
    return [split_of_cell[cell] for cell in column]
