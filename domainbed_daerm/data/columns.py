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
        The names of the columns that held the `label`, the `domain` and the `subject`, where those had names.
    na_values
        The option of this name with which the table was read.
    percentages
        The columns that were written with a percent sign. It is None in a model that does not say.
    unused
        The columns that never varied in a model's training, and have no effect.
    """

    names: list[str]
    categories: dict[str, list[str]] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    na_values: str | None = None
    percentages: list[str] | None = None
    unused: list[str] = field(default_factory=list)

    @property
    def number_places(self) -> list[int]:
        """The places of the columns of numbers."""
        return [place for place, name in enumerate(self.names) if name not in self.categories]
