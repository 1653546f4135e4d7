"""What a table is, before it is given a format."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Score:
    """A percentage, with its standard error if it has one. It is `marked` if it rests on a doubtful run."""

    mean: float
    error: float | None = None
    marked: bool = False


@dataclass(frozen=True)
class Table:
    """A titled table.

    Attributes
    ----------
    rows
        Each cell is text, a number, a Score, or None where there is no result.
    is_ranked
        Whether its rows compete, so that each column has a best one.
    legend
        Sentences that follow the title in a caption, and say what the numbers are.
    caveat
        What a reader must know before relying on it. The command warns of it, and a caption has it too.
    note
        What is printed below it, and in its caption.
    is_detail
        Whether it tells a paper's reader too little for LaTeX, unless it is asked for.
    kind
        What `daerm report --table` calls it.
    """

    title: str
    header: list[str]
    rows: list[list[Any]]
    is_ranked: bool = False
    legend: str = ""
    caveat: str = ""
    note: str = ""
    is_detail: bool = False
    kind: str = ""
