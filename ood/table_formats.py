"""Format tables for LaTeX and for spreadsheets, so that a user's text stays text."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import latexcodec  # noqa: F401 (registers the codec "latex")
import pandas as pd

# What a spreadsheet evaluates, unless it is only a signed number.
FORMULA = re.compile(r"(?![+-](inf|[\d.]+(e[+-]?\d+)?%?)\Z)\s*[=+\-@]")
# The ASCII characters that are markup, or that LaTeX's default font lacks. Brackets and stars would be
# arguments of the `\\` before them.
LATEX_ESCAPES = (
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Prefix an apostrophe to each cell and label that a spreadsheet would evaluate as a formula."""

    def escape_cell(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell

    table = table.rename(index=escape_cell, columns=escape_cell).rename_axis(
        index=escape_cell, columns=escape_cell
    )
    for position, (_, column) in enumerate(table.items()):
        if not pd.api.types.is_numeric_dtype(column):
            table.isetitem(position, pd.Series(map(escape_cell, column), table.index, object))
    return table


def format_latex(
    frame: pd.DataFrame, has_index: bool = True, missing: str = "–", booktabs: bool = False
) -> str:
    """Return `frame` as a `tabular`, with three decimals. It needs no package, unless it has `booktabs` rules."""

    def format_cells(cells: Iterable[Any]) -> list[str]:
        return [escape_latex(missing if pd.isna(cell) is True else str(cell)) for cell in cells]

    index_levels = range(frame.index.nlevels if has_index else 0)
    index_names = [frame.index.names[level] or "" for level in index_levels]
    if has_index and not index_names[0]:
        index_names[0] = frame.columns.name or ""
    header = []
    for level in range(frame.columns.nlevels - 1):  # an outer label spans its columns
        groups = groupby(label[: level + 1] for label in frame.columns)
        spans = [
            rf"\multicolumn{{{len(list(group))}}}{{c}}{{{format_cells(key)[-1]}}}" for key, group in groups
        ]
        header.append([""] * len(index_names) + spans)
    header.append(format_cells([*index_names, *frame.columns.get_level_values(-1)]))

    columns: list[Any] = [frame.index.get_level_values(level) for level in index_levels]
    alignment = "l" * len(columns)
    for _, column in frame.items():
        columns.append(
            [f"{value:.3f}" if pd.api.types.is_float(value) and value == value else value for value in column]
        )
        alignment += "r" if pd.api.types.is_numeric_dtype(column) else "l"
    body = [format_cells(row) for row in zip(*columns, strict=True)]
    top, middle, bottom = (r"\toprule", r"\midrule", r"\bottomrule") if booktabs else [r"\hline"] * 3
    header_lines, body_lines = ([" & ".join(row) + r" \\" for row in rows] for rows in (header, body))
    lines = [top, *header_lines, middle, *body_lines, bottom]
    return "\n".join([rf"\begin{{tabular}}{{{alignment or 'l'}}}", *lines, r"\end{tabular}", ""])


def escape_latex(text: str) -> str:
    """Return ASCII LaTeX that prints `text`. A character with no command is printed as its code point."""

    def escape_character(character: str) -> str:
        if character.isascii() and character.isprintable():
            return LATEX_ESCAPES.get(character, character)
        command = character.encode("latex", "ignore").decode().strip()
        # The codec's ogonek is missing from LaTeX's default font encoding.
        return (
            f"{{{command}}}"
            if command and command.isprintable() and not command.startswith(r"\k")
            else f"(U+{ord(character):04X})"
        )

    text = re.sub(r"(?<![^ (])-(?=\d)", "\N{MINUS SIGN}", " ".join(text.split()))
    return "".join(map(escape_character, text))
