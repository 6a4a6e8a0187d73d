"""A table of text as Markdown and as LaTeX. Users' text stays text."""

import re
from collections.abc import Sequence

import pandas as pd

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "*": "{*}",
    "[": "{[}",
    "]": "{]}",
    "\n": " ",
}


def markdown(shown: pd.DataFrame) -> str:
    header, rows = cells_of(shown)

    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(c.split())) for c in cells)
        return f"| {' | '.join(escaped)} |\n"

    return line(header) + line(["---"] * len(header)) + "".join(map(line, rows))


def cells_of(shown: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    return list(map(str, shown.columns)), [list(map(str, r)) for r in shown.itertuples(index=False)]


def latex(shown: pd.DataFrame, bold: pd.DataFrame | None = None) -> str:
    """It needs the booktabs package. `bold` marks cells, and has the table's shape."""
    header, rows = cells_of(shown)
    marks = [[False] * len(header)] * len(rows) if bold is None else bold.to_numpy().tolist()

    def line(cells: Sequence[str], strong: Sequence[bool]) -> str:
        escaped = (cell.translate(str.maketrans(_LATEX)) for cell in cells)
        marked = (f"\\textbf{{{e}}}" if own else e for e, own in zip(escaped, strong, strict=True))
        return " & ".join(marked) + " \\\\\n"

    top = f"\\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}\n\\toprule\n"
    head, body = line(header, [False] * len(header)), "".join(map(line, rows, marks))
    return f"{top}{head}\\midrule\n{body}\\bottomrule\n\\end{{tabular}}\n"
