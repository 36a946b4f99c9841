"""A Sphinx extension for the book: Markdown docstrings, and downloads and a search that work from disk."""

import inspect
import json
import re
from functools import partial
from html import unescape
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup
from docutils import nodes
from markdown_it import MarkdownIt
from sphinx.application import Sphinx

from ood.cli.generated_pages.assets import format_save_script
from ood.paths import BOOK, NOTEBOOKS


def setup(app: Sphinx) -> dict[str, bool]:
    app.setup_extension("sphinx.ext.autodoc")
    app.connect("autodoc-process-docstring", render_markdown_docstring)
    app.connect("autodoc-skip-member", skip_foreign_member)
    app.connect("html-page-context", embed_download, priority=900)  # after the theme has added its buttons
    app.connect("html-page-context", partial(collect_prose, {}))
    return {"parallel_read_safe": True, "parallel_write_safe": False}


def render_markdown_docstring(
    app: Sphinx, kind: str, name: str, item: Any, options: Any, lines: list
) -> None:
    """Replace `lines` by their HTML. Our docstrings are Markdown, and autodoc expects reStructuredText."""
    markdown = re.sub(r"^:param (\w+):", r"- `\1`:", "\n".join(lines), flags=re.MULTILINE)
    if html := MarkdownIt("commonmark", {"html": False}).render(markdown):
        lines[:] = [".. raw:: html", "", *(f"   {line}" for line in html.splitlines()), ""]


def skip_foreign_member(app: Sphinx, kind: str, name: str, member: Any, skip: bool, options: Any) -> bool:
    """Document only the classes, functions and properties that `ood` defines."""
    definition = member.fget if isinstance(member, property) else member
    module = inspect.getmodule(definition)
    return skip or not (callable(definition) and module and module.__name__.startswith("ood."))


def embed_download(app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: Any) -> None:
    """Embed the page's source in its download button. From disk, a browser would only display a linked file."""
    for group in context.get("header_buttons", []):
        if group.get("label") == "download-buttons":
            source = Path(app.env.doc2path(page))
            if source.suffix == ".ipynb":  # a chapter's download has its quick defaults and no outputs
                source = next(filter(Path.exists, [NOTEBOOKS / source.name, BOOK / source.name, source]))
            content = source.read_bytes()
            if b"{eval-rst}" in content:  # the source of an autodoc page has directives, not its content
                content = format_api_markdown(context["body"]).encode()
            *_, link, print_button = group["buttons"]
            script = format_save_script(source.name, content)
            button = {key: link[key] for key in ("text", "tooltip", "icon", "label")}
            button |= {"type": "javascript", "javascript": script}
            group["buttons"] = [button, print_button]


def format_api_markdown(body: str) -> str:
    """Return the headings, signatures and docstrings of the HTML `body` as Markdown."""
    page = BeautifulSoup(body, "html.parser")
    for link in page.select(".headerlink"):
        link.decompose()
    for code in page.select(":not(pre) > code"):
        code.replace_with(f"`{code.text}`")
    templates = {
        "h1": "# {}",
        "h2": "## {}",
        "dt": "### `{}`",
        "p": "{}",
        "li": "- {}",
        "pre": "```\n{}\n```",
    }
    blocks = page.select("h1, h2, dt, li, pre, p:not(li p)")
    return "".join(templates[block.name].format(block.text.strip()) + "\n\n" for block in blocks)


def collect_prose(
    prose: dict[str, list[str]], app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: Any
) -> None:
    """Add the paragraphs of `page` to `prose`. The search page is written last, and loads them as a script."""
    if doctree:
        texts = [re.sub(r"</?\w[^<>]*>", "", node.astext()) for node in doctree.findall(is_prose)]
        prose[page] = [" ".join(unescape(text).split()) for text in texts if text.strip()]
    elif page == "search":
        (app.outdir / "_static").mkdir(exist_ok=True)
        (app.outdir / "_static/prose.js").write_text(f"const PROSE = {json.dumps(prose)};", encoding="ascii")
        app.add_js_file("prose.js")


def is_prose(node: nodes.Node) -> bool:
    """Return whether `node` is a paragraph, a heading, a term, or a docstring from `render_markdown_docstring`."""
    is_docstring = isinstance(node, nodes.raw) and node.astext().startswith("<p>")
    return is_docstring or isinstance(node, nodes.paragraph | nodes.title | nodes.term)
