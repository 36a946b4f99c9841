"""An incremental build has the pages and the warnings of a clean one."""

from pathlib import Path
from tempfile import mkdtemp

import pytest

from ood.cli.sphinx_build import run_jupyter_book
from ood.errors import UserError

# It logs each page that Sphinx parses.
EXTENSION = """
def setup(app):
    app.connect("source-read", lambda app, page, text: print(page, file=open("parsed", "a"), flush=True))
"""
FILES = {
    "_config.yml": "execute: {execute_notebooks: 'off'}\nsphinx: {local_extensions: {log_pages: .}}",
    "_toc.yml": "format: jb-book\nroot: index\nchapters: [{file: other}]",
    "log_pages.py": EXTENSION,
    "index.md": "# Front\n\nSee {ref}`label`.",
}


def build_front_page(other_page):
    """Return the front page's HTML, and the names of the pages that were parsed."""
    source = Path(mkdtemp(dir=Path.cwd()))
    for name, text in (FILES | {"other.md": other_page}).items():
        (source / name).write_text(text)
    Path("parsed").write_text("")
    run_jupyter_book(source)
    return (source / "_build/html/index.html").read_text(), Path("parsed").read_text().split()


def test_unchanged_page_is_not_parsed_but_its_references_are_resolved_again():
    Path("yaml.py").write_text("raise ImportError")  # a user's file must not shadow the library
    page, parsed = build_front_page("# Other\n\n(label)=\n## First heading")
    assert "First heading" in page and parsed == ["index", "other"]
    with pytest.raises(UserError, match=r"index\.md.*undefined label"):
        build_front_page("# Other")
    page, parsed = build_front_page("# Other\n\n(label)=\n## Second heading")
    assert "Second heading" in page and "First heading" not in page and parsed == ["other"]
