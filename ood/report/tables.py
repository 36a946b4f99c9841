"""Tables of results, as HTML or Markdown."""

import html
import re
from itertools import groupby
from typing import Any

import pandas as pd
from IPython.display import HTML, display

from ood.report.export import export_table, has_row_labels

MAX_SHORT_LABEL_LENGTH = 18  # characters


def table(frame: pd.DataFrame, folded: str = "", missing: str = "–", name: str = "") -> None:
    """Display `frame`, collapsed under the title `folded` if one is given. NaN is shown as `missing`.

    A run also writes it to `tables/NAME.csv` and `.tex`. `name` defaults to `folded`, or to `x` inside a
    function `show_x`, or to the first column labels.
    """
    text = f'<div class="scroll">{format_html_table(frame, missing)}</div>'
    text = f"<details><summary>{html.escape(folded)}</summary>{text}</details>" if folded else text
    display(HTML(text), metadata={"ood": {"files": export_table(frame, name or folded, missing)}})


def format_html_table(frame: pd.DataFrame, missing: str = "–") -> str:
    """Return `frame` as a table with one column of row labels. The outer levels of its index head groups of rows."""
    *group_names, label_name = frame.index.names
    has_labels = has_row_labels(frame)
    columns = frame.columns.to_frame().to_numpy().tolist()
    header = []
    for level, level_name in enumerate(frame.columns.names, 1):
        corner = [level_name, label_name] if level == frame.columns.nlevels else [level_name]
        cells = [f"<th>{_escape_text(', '.join(str(name) for name in corner if name))}</th>"] * has_labels
        for labels, span in groupby(column[:level] for column in columns):
            count = len(list(span))
            cells += [f'<th scope="col"{f" colspan={count}" * (count > 1)}>{_escape_text(labels[-1])}</th>']
        header.append(f"<tr>{''.join(cells)}</tr>")
    body = []
    rows = zip(frame.index.to_frame().to_numpy(object).tolist(), frame.to_numpy(object), strict=True)
    for group, group_rows in groupby(rows, lambda row: row[0][:-1]):
        body.append("<tbody>")
        if group:
            title = ", ".join(
                value if isinstance(value, str) and not value.isdigit() else f"{name or ''} {value}"
                for name, value in zip(group_names, group, strict=True)
            )
            body.append(
                f'<tr><th scope="rowgroup" colspan={1 + len(columns)}><span>{_escape_text(title)}</span></th></tr>'
            )
        for (*_, label), values in group_rows:
            cells = [_format_row_label(label)] * has_labels
            cells += [f"<td>{_format_cell(value, missing)}</td>" for value in values]
            body.append(f"<tr>{''.join(cells)}</tr>")
        body.append("</tbody>")
    return f'<table class="results"><thead>{"".join(header)}</thead>{"".join(body)}</table>'


def _format_row_label(label: Any) -> str:
    """Return the cell of `label`. A long one may break after an underscore, and has a minimum width."""
    if len(str(label)) <= MAX_SHORT_LABEL_LENGTH:
        return f'<th scope="row">{_escape_text(label)}</th>'
    return f'<th scope="row" class="long">{_escape_text(label).replace("_", "_<wbr>")}</th>'


def _format_cell(value: Any, missing: str) -> str:
    """Return the HTML of `value`. A bracketed range is set smaller, and may go on a line of its own."""
    if pd.isna(value) is True:
        return _escape_text(missing)
    text = f"{value:.3f}" if pd.api.types.is_float(value) else _escape_text(value)
    return re.sub(r"(?<=\d )\(.*\)$", r"<small>\g<0></small>", text)


def _escape_text(value: Any) -> str:
    return html.escape(str(value), quote=False)


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table. The cells are Markdown too."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
