"""A comparison as Markdown and as LaTeX."""

import re
from collections.abc import Sequence

import pandas as pd

from monai_uq.report.encoding import figure, p_value

_TEXT_HEADINGS = ("Score", "Structure", "Run", "Other run")
_NUMBER_HEADINGS = ("Patients", "Mean", "Other mean", "Difference (95% CI)", "p (Holm)")
_METHOD = "Means over patients, with Student's intervals and paired t-tests that are corrected by Holm's method."
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}"} | {
    sign: f"\\{sign}" for sign in "&%$#_{}"
}


def as_markdown(table: pd.DataFrame, notes: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        # An underscore within a word is text anyway.
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))

    heading, *rows = (f"| {' | '.join(map(escaped, cells))} |" for cells in _cells(table))
    lines = [heading, "|---" * 4 + "|--:" * 5 + "|", *rows, "", _METHOD]
    return "\n".join([*lines, *(f"\n{escaped(note)}" for note in notes)]) + "\n"


def as_latex(table: pd.DataFrame, notes: Sequence[str]) -> str:
    """Return the table as LaTeX, which needs the package booktabs."""

    def escaped(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX))

    heading, *rows = (" & ".join(map(escaped, cells)) + r" \\" for cells in _cells(table))
    comments = [f"% {' '.join(note.split())}" for note in (_METHOD, *notes)]
    lines = [r"\begin{tabular}{llllrrrrr}", r"\toprule", heading, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*comments, *lines]) + "\n"


def _cells(table: pd.DataFrame) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [_TEXT_HEADINGS + _NUMBER_HEADINGS]
    for row in table.itertuples():
        interval = f" ({figure(row.low)} to {figure(row.high)})" if figure(row.low) else ""
        figures = (figure(row.mean), figure(row.other_mean), figure(row.difference) + interval, p_value(row.p_holm))
        rows.append((row.score, row.structure, row.run, row.minus, str(row.n), *figures))
    return rows
