"""Tables as text, Markdown, LaTeX or CSV. Names stay text in each."""

import csv
import io
import math
import re
from typing import Any

from ..data.readers.text import as_cell
from .tables import Score, Table

_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}
_SPELT_OUT = ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar")
_LATEX |= {c: f"\\text{name}{{}}" for c, name in zip("\\~^<>|", _SPELT_OUT)}


def render(tables: list[Table], form: str) -> str:
    if form == "csv":
        return _csv(tables)
    preamble = "% Needs \\usepackage{booktabs}\n\n" * (form == "latex")
    return preamble + "\n".join(map({"text": _text, "markdown": _markdown, "latex": _latex}[form], tables))


def file_stem(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).replace("_-", "-").strip("_")[:120] or "_"


def _plain(cell: Any, plus_minus: str = "+/-") -> str:
    if isinstance(cell, Score):
        error = "" if cell.error is None else f" {plus_minus} {cell.error:.1f}"
        return f"{cell.mean:.1f}{error}{'*' if cell.marked else ''}"
    return "X" if cell is None else " ".join(str(cell).split())


def _text(table: Table) -> str:
    rows = [[_plain(cell) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
    return "\n".join([f"== {table.title}", *lines, ""])


def _markdown(table: Table) -> str:
    def escaped(cell: Any) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _plain(cell, "±"))

    lines = [f"| {' | '.join(map(escaped, row))} |" for row in [table.header, ["---"] * len(table.header), *table.rows]]
    return "\n".join([f"### {escaped(table.title)}", "", *lines, ""])


def _latex(table: Table) -> str:
    def escaped(cell: Any) -> str:
        if isinstance(cell, Score):
            return _plain(cell, r"$\pm$").replace("-", "$-$")
        return "".join(_LATEX.get(c, c) for c in _plain(cell))

    def shown(cell: Any) -> float:
        return float(f"{cell.mean:.1f}") if isinstance(cell, Score) else -math.inf

    def line(row: list[Any]) -> str:
        bold = [table.is_ranked and shown(cell) == top > -math.inf for cell, top in zip(row, best)]
        return " & ".join(rf"\textbf{{{escaped(c)}}}" if b else escaped(c) for c, b in zip(row, bold)) + r" \\"

    best = [max(map(shown, column)) for column in zip(table.header, *table.rows)]
    header, *rows = map(line, [table.header, *table.rows])
    sides = "".join("c" if top != -math.inf else "l" for top in best)
    begin = rf"\begin{{tabular}}{{{sides}}}"
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([f"% {_plain(table.title)}", begin, *body, r"\end{tabular}", ""])


def _csv(tables: list[Table]) -> str:
    """One line per cell, unrounded, so that tables of different shapes share one header."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["table", "row", "name", "column", "value", "standard_error"])
    for table in tables:
        for number, (name, *cells) in enumerate(table.rows):
            for column, cell in zip(table.header[1:], cells):
                value = [cell.mean, cell.error] if isinstance(cell, Score) else [cell and as_cell(str(cell)), None]
                mark = "*" if isinstance(cell, Score) and cell.marked else ""
                writer.writerow([as_cell(table.title), number, as_cell(name) + mark, as_cell(column), *value])
    return out.getvalue()
