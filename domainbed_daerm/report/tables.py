"""What a table is, before it is given a format."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Any

from ..data.text import as_cell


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


# Tables as text, Markdown, LaTeX or CSV. Names stay text in each.

_MARKDOWN_SPECIALS = re.compile(r"([\\`*_\[\]<>|&~$])")
_LATEX_ESCAPES = str.maketrans(
    {
        "&": r"\&",
        "%": r"\%",
        "$": r"\$",
        "#": r"\#",
        "_": r"\_",
        "{": r"\{",
        "}": r"\}",
        # At the start of a row, these would be read as part of the \\ that ends the row before.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
_LONGEST_STEM = 120


def render(tables: list[Table], form: str) -> str:
    """The tables as one document. `form` is "text", "markdown", "latex" or "csv"."""
    if form == "csv":
        return _csv(tables)
    if form == "markdown":
        return "\n".join(_markdown(table) for table in tables)
    if form == "latex":
        printed = [table for table in tables if not table.is_detail]
        return "% Needs \\usepackage{booktabs}\n\n" + "\n".join(_latex(table) for table in printed)
    return "\n".join(_text(table) for table in tables)


def file_stem(name: str) -> str:
    """A dataset's or a row's name, as the start of a file name that every system takes."""
    stem = re.sub(r"[^\w-]+", "_", name).replace("_-", "-").strip("_")
    return stem[:_LONGEST_STEM] or "_"


def _plain(cell: object, plus_minus: str = "+/-") -> str:
    if cell is None:
        return "X"
    if not isinstance(cell, Score):
        return " ".join(str(cell).split())  # on one line
    error = "" if cell.error is None else f" {plus_minus} {cell.error:.1f}"
    mark = "*" if cell.marked else ""
    return f"{cell.mean:.1f}{error}{mark}"


def _text(table: Table) -> str:
    rows = [[_plain(cell) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(len(cell) for cell in column) for column in zip(*rows)]
    lines = [f"== {table.title}"]
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths)]
        lines.append("  ".join(padded).rstrip())
    if table.note:
        lines += ["", table.note]
    return "\n".join(lines) + "\n"


def _markdown(table: Table) -> str:
    rule = ["---"] * len(table.header)
    lines = [f"### {_markdown_cell(table.title)}", ""]
    for row in [table.header, rule, *table.rows]:
        lines.append("| " + " | ".join(_markdown_cell(cell) for cell in row) + " |")
    if table.note:
        lines += ["", _markdown_cell(table.note)]
    return "\n".join(lines) + "\n"


def _markdown_cell(cell: object) -> str:
    return _MARKDOWN_SPECIALS.sub(r"\\\1", _plain(cell, "±"))


def _latex(table: Table) -> str:
    best = [_best_in(column) for column in zip(table.header, *table.rows)]
    alignment = "".join("l" if top is None else "c" for top in best)  # columns of scores are centred

    def line(row: list) -> str:
        cells = []
        for cell, top in zip(row, best):
            is_best = table.is_ranked and isinstance(cell, Score) and _as_printed(cell) == top
            cells.append(rf"\textbf{{{_latex_cell(cell)}}}" if is_best else _latex_cell(cell))
        return " & ".join(cells) + r" \\"

    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex_cell(_caption(table))}}}",
        rf"\label{{tab:{re.sub('[^a-z0-9]+', '-', table.title.lower())}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *(line(row) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _caption(table: Table) -> str:
    sentences = [f"{table.title}.", *filter(None, [table.legend, table.note, table.caveat])]
    if table.is_ranked:
        sentences.append("The best of each column is in bold.")
    if any(isinstance(cell, Score) and cell.marked for row in table.rows for cell in row):
        sentences.append("A starred result rests on a doubtful run.")
    return " ".join(sentences)


def _latex_cell(cell: object) -> str:
    if isinstance(cell, Score):
        return _plain(cell, r"$\pm$").replace("-", "$-$")
    return _plain(cell).translate(_LATEX_ESCAPES)


def _best_in(column: tuple[object, ...]) -> float | None:
    return max((_as_printed(cell) for cell in column if isinstance(cell, Score)), default=None)


def _as_printed(score: Score) -> float:
    """Scores that look equal are equally bold."""
    return float(f"{score.mean:.1f}")


def _csv(tables: list[Table]) -> str:
    """One line per cell, unrounded, so that tables of different shapes share one header."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(["table", "row", "name", "column", "value", "standard_error"])
    for table in tables:
        for number, (name, *cells) in enumerate(table.rows):
            for column, cell in zip(table.header[1:], cells):
                mark = "*" if isinstance(cell, Score) and cell.marked else ""
                place = [as_cell(table.title), number, as_cell(name) + mark, as_cell(column)]
                writer.writerow([*place, *_value_and_error(cell)])
    return output.getvalue()


def _value_and_error(cell: object) -> tuple[object, float | None]:
    if isinstance(cell, Score):
        return cell.mean, cell.error
    if cell is None:
        return None, None
    return as_cell(str(cell)), None
