"""The columns of a table of features. A row is held as one float for each of them."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Columns:
    """What each value of a table's row stands for. A missing cell is NaN.

    Parameters
    ----------
    names
        The features, in the order of a row's values.
    categories
        For each column of text, its categories. A cell's value is its category's place in that list.
    roles
        The names of the columns that held the `label` and the `domain`, where those had names.
    """

    names: list[str]
    categories: dict[str, list[str]] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)

    @property
    def number_places(self) -> list[int]:
        """The places of the columns of numbers."""
        return [place for place, name in enumerate(self.names) if name not in self.categories]
