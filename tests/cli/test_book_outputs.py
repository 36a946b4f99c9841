"""What `ood book` does to its output directory. The notebooks and Sphinx are stubbed."""

from functools import partial
from pathlib import Path

import nbformat
import psutil
import pytest
from conftest import write_notebook

from ood.cli import book
from ood.cli.execution import execute_notebook
from ood.cli.legacy_outputs import BOOK_MARKERS
from ood.errors import UserError
from ood.runs.notebook import open_notebook
from ood.runs.outputs import OutputDirectory
from ood.settings import Settings

OUT = Path("[x]/b")
SITE = OUT / "html"
FOREIGN_FILES = {"CNAME": "example.org", ".git/HEAD": "main", "notes.html": "mine"}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory, names):
    return {name: (directory / name).read_text() for name in names}


@pytest.fixture(autouse=True)
def pages(monkeypatch):
    """The files that the stub of Jupyter Book writes."""
    files = dict.fromkeys([*BOOK_MARKERS, "index.html", "_sources/index.md"], "new")
    monkeypatch.setattr(book, "create_course", lambda *arguments: [])
    monkeypatch.setattr(book, "load_or_execute_notebook", lambda *arguments: nbformat.v4.new_notebook())
    monkeypatch.setattr(book, "write_generated_pages", lambda *arguments: None)
    monkeypatch.setattr(book, "run_jupyter_book", lambda source: write_files(source / "_build/html", files))
    return files


def test_rebuild_keeps_foreign_files_and_removes_stale_pages(pages):
    pages["stale.html"] = "old"
    assert book.build_book(OUT) == SITE / "index.html"
    write_files(SITE, FOREIGN_FILES)
    del pages["stale.html"]
    pages["index.html"] = "newer"
    book.build_book(OUT)
    assert read_files(SITE, pages | FOREIGN_FILES) == pages | FOREIGN_FILES
    assert not (SITE / "stale.html").exists() and [path.name for path in OUT.glob("[!.]*")] == ["html"]


def test_failed_page_stops_the_running_page_and_cancels_the_rest():
    def execute_cell(name, source):
        notebook = open_notebook(write_notebook(f"{name}.ipynb", "", f"import os, time\n{source}"))
        execute_notebook(notebook, {}, Settings(), OutputDirectory(OUT, "ood book"))

    cells = {
        "slow": "print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(600)",
        "failing": "while not os.path.exists('pid'): time.sleep(0.05)\n1 / 0",
        "next": "time.sleep(600)",  # may start before the error is seen
        "last": "",
    }
    with pytest.raises(UserError, match="ZeroDivisionError"):
        book._run_concurrently([partial(execute_cell, *item) for item in cells.items()], 2)
    assert not psutil.pid_exists(int(Path("pid").read_text())) and not Path("last.ipynb").exists()


def test_another_sphinx_site_is_refused_before_any_work(monkeypatch):
    files = {".buildinfo": "theirs", "index.html": "theirs"}
    write_files(SITE, files)
    monkeypatch.delattr(book, "load_or_execute_notebook")
    with pytest.raises(UserError, match="was not written by `ood book`"):
        book.build_book(OUT)
    assert read_files(SITE, files) == files and list(OUT.iterdir()) == [SITE]


def test_legacy_site_is_backed_up_once(pages):
    legacy_files = dict.fromkeys([*BOOK_MARKERS, "index.html", "your_run_1.html"], "perhaps edited")
    write_files(SITE, legacy_files | FOREIGN_FILES)
    for _ in range(2):
        book.build_book(OUT)
    assert read_files(SITE, pages | FOREIGN_FILES) == pages | FOREIGN_FILES
    assert read_files(OUT / "backup-1/html", legacy_files) == legacy_files
    assert not (SITE / "your_run_1.html").exists() and not (OUT / "backup-2").exists()

    write_files(SITE, {"manual.html": "mine"})
    with pytest.raises(UserError, match=r"manual\.html"):
        book.build_book(OUT)
