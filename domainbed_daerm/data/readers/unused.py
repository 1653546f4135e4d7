"""Inputs that name no domain are one site. This looks for a column that the user may have meant to name them."""

import re
from collections.abc import Mapping, Sequence

from ...core.errors import few, option, warn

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
