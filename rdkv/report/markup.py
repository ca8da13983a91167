"""Tables of strings as Markdown and as LaTeX. Whatever a name holds stays text."""

import re
from typing import NamedTuple

import pandas as pd

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", **{c: "\\" + c for c in "&%$#_{}"}}


class Table(NamedTuple):
    caption: str
    cells: pd.DataFrame


def _markdown_text(text: object) -> str:
    return re.sub(r"([\\|*`<>\[$~&]|\b_|_\b)", r"\\\1", " ".join(str(text).split()))


def _latex_text(text: object) -> str:
    return " ".join(str(text).split()).translate(str.maketrans(LATEX))


def markdown(table: Table) -> str:
    header, *rows = (list(map(_markdown_text, row)) for row in (table.cells.columns, *table.cells.to_numpy()))
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([_markdown_text(table.caption), "", *lines, ""])


def latex(table: Table) -> str:
    header, *rows = (
        " & ".join(map(_latex_text, row)) + r" \\" for row in (table.cells.columns, *table.cells.to_numpy())
    )
    start = [
        r"\begin{table}",
        rf"\caption{{{_latex_text(table.caption)}}}",
        rf"\begin{{tabular}}{{{'l' * table.cells.shape[1]}}}",
    ]
    return "\n".join([*start, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}", ""])
