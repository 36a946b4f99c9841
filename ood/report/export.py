"""Write the displayed tables to a run's `tables/`, as CSV and LaTeX, and name them and the figures."""

import inspect
from pathlib import Path

import pandas as pd
from markdown_it import MarkdownIt

from ood.sweep.export import find_unused_path, get_export_directory, write_csv
from ood.table_formats import escape_formulas, format_latex


def find_output_name(default: str) -> str:
    """Return `x` if the caller runs inside a function `show_x`, and otherwise `default`.

    Unlike a caption, that name does not change with the parameters, so a document can refer to it.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name.startswith("show_") and frame.f_globals["__name__"] != "ood.plots.slider":
            return frame.f_code.co_name.removeprefix("show_")
    return default


def export_table(frame: pd.DataFrame, name: str = "", missing: str = "–") -> list[str]:
    """Write `frame` to the run's `tables/`, and return the files' paths within the run."""
    if not (directory := get_export_directory()):
        return []
    labels = [*frame.columns.names, *frame.index.names, *frame.columns[:3]]
    name = name or find_output_name(" ".join(str(label) for label in labels if label is not None))
    return [
        f"tables/{path.name}"
        for path in write_table(frame, find_unused_path(directory / "tables", name, ".csv"), missing)
    ]


def export_markdown_tables(markdown: str, name: str = "") -> list[str]:
    """Export the text of each table in `markdown`, and return the files' paths within the run."""
    if "|" not in markdown or not get_export_directory():
        return []
    paths: list[str] = []
    rows: list[list[str]] = []
    for token in MarkdownIt().enable("table").parse(markdown):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline" and rows:
            parts = [part.content for part in token.children or [] if part.type in ("text", "code_inline")]
            rows[-1].append("".join(parts))
        elif token.type == "table_close":
            paths += export_table(pd.DataFrame(rows[1:], columns=rows[0]), name)
            rows = []
    return paths


def has_row_labels(frame: pd.DataFrame) -> bool:
    """Return False if the index of `frame` only numbers its rows."""
    return frame.index.names != [None] or not frame.index.equals(pd.RangeIndex(len(frame)))


def write_table(
    frame: pd.DataFrame, path: Path, missing: str = "–", labels: dict[str, str] | None = None
) -> list[Path]:
    """Write `frame` to the CSV file `path` at full precision, and as LaTeX beside it. Return both paths.

    In the LaTeX, `labels` replace the values that are their keys.
    """
    has_index = has_row_labels(frame)
    write_csv(escape_formulas(frame).to_csv(index=has_index, lineterminator="\n"), path)
    latex = format_latex(frame.replace(labels) if labels else frame, has_index, missing)
    path.with_suffix(".tex").write_text(latex, encoding="ascii")
    return [path, path.with_suffix(".tex")]
