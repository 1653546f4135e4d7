"""The columns `split` and `is_train`."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from ...core.errors import DaermError
from ..names import TRAIN, VAL, WHOLE, split_in

Column = Sequence[str] | None


def splits_from(split: Column, is_train: Column, where: Callable[[int], str], is_sure: bool = True) -> list[int]:
    """Each row's split, or nothing. Unless `is_sure`, a column that is mostly about something else is ignored."""
    by_flag = _read(is_train or [], _truth, where, "is_train", "true or false")
    counts = Counter(split or [])
    if not split or not (is_sure or 2 * sum(n for cell, n in counts.items() if _split(cell) is not None) > len(split)):
        return by_flag
    by_name = _read(split, _split, where, "split", "train, val or test")
    for row, (flag, named) in enumerate(zip(by_flag, by_name)):
        if (flag == TRAIN) != (named == TRAIN):
            raise DaermError(f"{where(row)}: split and is_train disagree. Ignore one, as with --columns is_train=")
    return by_name


def _truth(cell: str) -> int | None:
    # Rows that are not trained on select the model, so they are validation rows.
    word = re.sub(r"[.,]0+$", "", cell.lower())
    return {"1": TRAIN, "true": TRAIN, "yes": TRAIN, "0": VAL, "false": VAL, "no": VAL}.get(word)


def _split(cell: str) -> int | None:
    split = split_in(cell)[0]
    return None if split == WHOLE else split


def _read(
    column: Sequence[str], meaning: Callable[[str], int | None], where: Callable[[int], str], name: str, words: str
) -> list[int]:
    known = {cell: split for cell in set(column) if (split := meaning(cell)) is not None}
    if strange := [row for row, cell in enumerate(column) if cell not in known]:
        raise DaermError(
            f"{where(strange[0])}: {name} is {column[strange[0]]!r} ({len(strange)} such rows). "
            f"Write {words}, or ignore the column with --columns {name}="
        )
    return [known[cell] for cell in column]
