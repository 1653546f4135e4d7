"""Which columns hold the labels, domains and splits, and what a split column says."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from ...core.errors import DaermError, few, option, warn
from ..columns import Columns
from ..names import TEST, TRAIN, VAL, WHOLE, split_in, split_named

# Which of a table's columns give the label, the domain and the other roles, and which are a model's features.

# For each role, the keys of the columns that may play it, in the order of preference.
USUAL_NAMES = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "labels", "class"),  # In a manifest, `labels` holds a set of labels for each row.
    "domain": ("domain",),
    "subject": (),  # A column of that name may as well hold a school's subjects.
    "is_train": ("istrain",),
    "split": ("split", "subset", "partition", "set", "usage", "phase"),
}
_NO_LETTERS = re.compile(r"[\W_]")


def column_key(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return _NO_LETTERS.sub("", name.lower())


def role_places(
    names: Sequence[str], dropped: Collection[str], table: str, named: Mapping[str, str], known: Columns | None
) -> dict[str, int]:
    """The place of the column that plays each role, for the roles that some column plays.

    A column that --columns names comes first, then one that is named as in a model's training table, and then one
    with a usual name. A `split` that is not surely one has yet to be judged by its cells.

    Parameters
    ----------
    names, dropped
        The names of all columns, and of those that are left out.
    table
        What messages call the table.
    named
        The column that the user has named for each role. An empty name means that the role has none.
    known
        The columns of the model that the table is for. Its features play no role unless --columns says so.
    """
    free = {place: name for place, name in enumerate(names) if name not in dropped}
    places = {}
    for role, name in named.items():
        if not name:
            continue
        place = place_of(name, free, table)
        if place is None:
            raise DaermError(f"{table} has no column {name!r} for the {role}. It has {few(list(free.values()), 30)}.")
        places[role] = place
        del free[place]

    if known:
        features = set(known.names)
        respelt = {column_key(name) for name in features.difference(names)}
        free = {place: name for place, name in free.items() if name not in features and column_key(name) not in respelt}
    for role in USUAL_NAMES:
        if role in named:
            continue
        for name in _usual_names(role, free.values(), known, is_manifest="path" in places):
            place = place_of(name, free, table)
            if place is not None:
                places[role] = place
                del free[place]
                break
    return places


def _usual_names(role: str, names: Collection[str], known: Columns | None, is_manifest: bool) -> list[str]:
    usual = list(USUAL_NAMES[role])
    if known and role in known.roles:
        return [known.roles[role], *usual]
    if role != "split":
        return usual
    others = [name for name in names if "split" in name.lower()]
    if is_manifest and len(others) > 1 and set(usual).isdisjoint(map(column_key, names)):
        warn(f"The columns {few(others)} are ignored. Name one in {option('columns', 'split=NAME')}")
        return usual
    return usual + others


def place_of(wanted: str, free: Mapping[int, str], table: str) -> int | None:
    """Where the column is that is spelt so, or failing that, the one with the same `column_key`."""
    key = column_key(wanted)
    places = [place for place, name in free.items() if name == wanted]
    places = places or [place for place, name in free.items() if key and column_key(name) == key]
    if len(places) > 1:
        refuse_repeated([wanted], table)
    return places[0] if places else None


def feature_places(known: Columns, names: Sequence[str], table: str) -> list[int | None]:
    """Where each of a model's columns is among a table's `names`: as it is spelt, or else by its `column_key`.

    It is None for a column that never varied in training. That has no effect, so it need not be there.
    """
    place_by_name = {name: place for place, name in enumerate(names)}
    unused = set(known.unused)
    wanted = set(known.names) - unused
    if len(place_by_name) < len(names):
        refuse_repeated([name for name, count in Counter(names).items() if count > 1 and name in wanted], table)
    if not wanted <= place_by_name.keys():
        place_by_name |= _respelt_places(known.names, wanted - place_by_name.keys(), names, table)
    return [None if name in unused else place_by_name[name] for name in known.names]


def _respelt_places(known: Sequence[str], absent: set[str], names: Sequence[str], table: str) -> dict[str, int]:
    known_names = set(known)
    alike = defaultdict(list)
    for place, name in enumerate(names):
        if name not in known_names:
            alike[column_key(name)].append(place)
    # `CD4+` must not stand in for `CD4-`, so a key counts only if it tells the model's columns apart.
    key_counts = Counter(map(column_key, known))
    keys = {name: column_key(name) for name in known if name in absent}
    found = {name: alike[key] if key and key_counts[key] == 1 else [] for name, key in keys.items()}

    missing = [name for name, places in found.items() if not places]
    if missing:
        raise DaermError(
            f"{table} lacks the columns {few(missing, 30)}, on which the model was trained. Add or rename them; "
            "a column's cells may be empty."
        )
    refuse_repeated([name for name, places in found.items() if len(places) > 1], table)
    return {name: places[0] for name, places in found.items()}


def refuse_repeated(names: list[str], table: str) -> None:
    """Stop if there are any `names`, which are those that several columns have."""
    if names:
        raise DaermError(f"{table} has several columns named {few(names)}. Remove or rename all but one.")


# The columns `split` and `is_train`.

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


# Inputs that name no domain are one site. This looks for a column that the user may have meant to name them.

_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


def warn_of_unused_sites(origin: object, noun: str, unused: Mapping[str, Sequence[str]]) -> None:
    """Warn if any column that plays no role divides the rows into groups.

    Parameters
    ----------
    origin, noun
        The file, and whether its columns are called `column` or `array`.
    unused
        The cells of each column that plays no role, by its name.
    """
    names = [name for name, cells in unused.items() if _makes_groups(cells)]
    if names:
        warn(
            f"{origin} has no `domain`, so all its rows count as one site, and the {noun} {few(names)} is not used. "
            f"If that names the sites, call it `domain` or pass {option('columns', 'domain=NAME')}. If not, "
            f"pass {option('columns', 'domain=')}"
        )


def _makes_groups(cells: Sequence[str]) -> bool:
    """Identifiers have a value for nearly every row, and measurements have fractions."""
    values = set(cells)
    return 2 <= len(values) <= len(cells) / 2 and not any(_FRACTION.fullmatch(value) for value in values)
