"""Which columns of a table of features give the label, the domain and the split."""

from collections.abc import Collection, Mapping, Sequence

from ...core.errors import DaermError, few
from ..columns import Columns
from .header import USUAL_KEYS, column_key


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
    if named.get("path") or named.get("labels"):
        raise DaermError(f"{table} is read as a table of features, which has one `label` for each row and no images.")
    free = {place: name for place, name in enumerate(names) if name not in dropped}

    places = {}
    for role, name in named.items():
        if not name:
            continue
        place = _place_of(name, free, table)
        if place is None:
            raise DaermError(f"{table} has no column {name!r} for the {role}. It has {few(list(free.values()), 30)}.")
        places[role] = place
        del free[place]

    features = {column_key(name) for name in known.names} if known else set()
    free = {place: name for place, name in free.items() if column_key(name) not in features}
    for role in ("label", "domain", "is_train", "split"):
        if role in named:
            continue
        for name in _usual_names(role, free.values(), known):
            place = _place_of(name, free, table)
            if place is not None:
                places[role] = place
                del free[place]
                break
    return places


def _usual_names(role: str, names: Collection[str], known: Columns | None) -> list[str]:
    usual = list(USUAL_KEYS[role])
    if role == "split":
        return usual + [name for name in names if "split" in column_key(name)]
    if known and role in known.roles:
        return [known.roles[role], *usual]
    return usual


def _place_of(wanted: str, free: dict[int, str], table: str) -> int | None:
    """Where the column is that is spelt so, or failing that, the one with the same `column_key`."""
    key = column_key(wanted)
    exact = [place for place, name in free.items() if name == wanted]
    alike = [place for place, name in free.items() if key and column_key(name) == key]
    places = exact or alike
    if len(places) > 1:
        raise DaermError(f"{table} has several columns named {wanted!r}. Remove or rename all but one.")
    return places[0] if places else None
