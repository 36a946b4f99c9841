"""Render an executed notebook as one HTML file that opens anywhere, and makes no network request."""

import html
import os
import re
from copy import deepcopy
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote, unquote

from bs4 import BeautifulSoup
from nbconvert import HTMLExporter
from nbconvert.preprocessors import TagRemovePreprocessor
from nbformat import NotebookNode
from nbformat.v4 import new_output

from ood.paths import BOOK, NOTEBOOKS

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
FORMAT_NAMES = {".pdf": "PDF", ".svg": "SVG", ".csv": "CSV", ".tex": "LaTeX"}


def render_html(notebook: NotebookNode, source_path: Path, output_directory: Path) -> str:
    """Return the page of the executed `notebook`, which is from `source_path`, for `output_directory`."""
    notebook = deepcopy(notebook)
    remove_widgets(notebook)
    add_download_links(notebook)
    mathjax = files("sphinx-mathjax-offline") / "static/mathjax/tex-svg.js"
    resources = {
        "metadata": {"name": source_path.stem},
        "style": (BOOK / "_static/book.css").read_text(encoding="utf-8"),
        "mathjax": mathjax.read_text(encoding="utf-8"),
    }
    exporter = HTMLExporter(template_file=str(Path(__file__).with_name("page.html.j2")))
    tags = {"remove_cell_tags": {"remove-cell"}, "remove_all_outputs_tags": {"remove-output"}}
    exporter.register_preprocessor(TagRemovePreprocessor(**tags), enabled=True)
    page = BeautifulSoup(exporter.from_notebook_node(notebook, resources)[0], "html.parser")
    _resolve_links(page, source_path, output_directory)
    return str(page)


def remove_widgets(notebook: NotebookNode) -> None:
    """Remove widgets, such as a download's progress bar: displaying one loads scripts from a CDN."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = [
                output for output in cell.outputs if WIDGET_MIME_TYPE not in output.get("data", {})
            ]


def add_download_links(notebook: NotebookNode, prefix: str = "") -> None:
    """Follow each exported figure and table with links to its files, whose paths start with `prefix`."""
    for cell in notebook.cells:
        for index, output in reversed(list(enumerate(cell.get("outputs", [])))):
            if not (names := output.get("metadata", {}).get("ood", {}).get("files")):
                continue
            text = format_download_links(names, prefix)
            if (table := output.data.get("text/html", "")).endswith("</details>"):  # inside the fold
                output.data["text/html"] = f"{table.removesuffix('</details>')}{text}</details>"
            else:
                cell.outputs.insert(index + 1, new_output("display_data", {"text/html": text}))


def format_download_links(names: list[str], prefix: str) -> str:
    """Return a paragraph of links to the exported files `names`, whose paths start with `prefix`."""
    links = " ".join(
        f'<a href="{quote(prefix + name)}" title="{html.escape(name)}" download>'
        f"{FORMAT_NAMES[Path(name).suffix]}</a>"
        for name in names
    )
    return f'<p class="downloads">Download: {links}</p>'


def _resolve_links(page: BeautifulSoup, source_path: Path, output_directory: Path) -> None:
    """Point each relative link at its heading or its file. A link to a page of the book becomes plain text."""
    anchors = {_make_slug(str(tag["id"])): str(tag["id"]) for tag in page.select("main [id]")}
    for link in page.select("a[href]:not(.anchor-link, .downloads a)"):
        name, _, fragment = unquote(str(link["href"])).partition("#")
        if re.match(r"\w+:|/", name):  # an absolute URL
            continue
        target = source_path.parent / name
        if name in ("", source_path.name) and (not fragment or _make_slug(fragment) in anchors):
            link["href"] = f"#{anchors[_make_slug(fragment)] if fragment else ''}"
        elif name and source_path.parent != NOTEBOOKS and target.exists():
            link["href"] = quote(Path(os.path.relpath(target, output_directory.resolve())).as_posix())
        else:
            link.unwrap()


def _make_slug(anchor: str) -> str:
    """Return `anchor` in MyST's form. Jupyter keeps a heading's case and punctuation, and MyST does not."""
    return re.sub(r"[^\w-]", "", unquote(anchor).lower())
