"""The pages that `ood book --with` adds: executed notebooks, titled by the parameters that set them apart."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat

from ood.errors import UserError
from ood.runs.files import find_differences, format_value
from ood.runs.notebook import Notebook, open_notebook

MAX_TITLE_PARAMETERS, MAX_VALUE_LENGTH = 3, 30


def read_added_runs(directories: Sequence[Path]) -> list[nbformat.NotebookNode]:
    """Return the executed notebook that `ood run` wrote to each of `directories`, with a new title."""
    sources = [_open_run(directory) for directory in directories]
    pages = [nbformat.read(source.path, as_version=4) for source in sources]
    values = [
        source.defaults | dict(page.metadata.get("papermill", {}).get("parameters", {}))
        for source, page in zip(sources, pages, strict=True)
    ]
    for source, page, own_values in zip(sources, pages, values, strict=True):
        peers = [each for other, each in zip(sources, values, strict=True) if other.name == source.name]
        names = find_differences(peers) or find_differences([source.defaults, own_values])
        title = f"# Your run of {_escape_markdown(source.name)}: {_describe_values(own_values, names)}"
        first = page.cells[0]
        if first.cell_type == "markdown" and first.source.startswith("# "):
            old_title, _, rest = first.source[2:].partition("\n")
            first.source = f"{title}\n\n**{old_title.strip()}**\n\n{rest}"
        else:
            page.cells.insert(0, nbformat.v4.new_markdown_cell(title))
        page.metadata.pop("title", None)
    return pages


def _open_run(directory: Path) -> Notebook:
    paths = [path for path in directory.glob("*.ipynb") if path.with_suffix(".html").exists()]
    if len(paths) != 1:
        raise UserError(f"{directory} must hold the output of one `ood run`, but holds that of {len(paths)}.")
    return open_notebook(str(paths[0]))


def _describe_values(values: dict[str, Any], names: list[str]) -> str:
    """Return `name = value` for the first few of `names`, as literal Markdown."""
    parts = []
    for name in names[:MAX_TITLE_PARAMETERS]:
        text = " ".join(format_value(values.get(name)).split())
        if len(text) > MAX_VALUE_LENGTH:  # paths and lists mostly differ at one end
            text = f"{text[: MAX_VALUE_LENGTH // 2]}…{text[-MAX_VALUE_LENGTH // 2 :]}"
        parts.append(f"{name} = {text}")
    if hidden_count := len(names[MAX_TITLE_PARAMETERS:]):
        parts.append(f"{hidden_count} more")
    return _escape_markdown("; ".join(parts)) or "the defaults"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text)
