"""Computed Markdown."""

import re
from collections.abc import Iterable
from inspect import cleandoc

from IPython.display import DisplayHandle, Markdown, display

from ood.report.export import export_markdown_tables

SENTENCE_END = re.compile(r"(?<!et al\.)(?<=[.?!])\s+(?=[A-Z`*])")


def say(markdown: str) -> None:
    """Display `markdown`, with its common indentation removed. A run also exports any table in it."""
    text = cleandoc(markdown)
    display(Markdown(text), metadata={"ood": {"files": export_markdown_tables(text)}})


def reserve_answer() -> DisplayHandle:
    """Display a placeholder near the top of a chapter, which `answer` replaces once the results exist."""
    return display(Markdown("*The answer appears here once the study below has run.*"), display_id=True)


def answer(place: DisplayHandle, markdown: str) -> None:
    """Replace the placeholder from `reserve_answer` with the chapter's finding. The front page repeats it."""
    place.update(Markdown(cleandoc(markdown)), metadata={"ood": {"answer": True}})


def format_seed_count(count: int) -> str:
    """Return `one seed` or `N seeds`."""
    return "one seed" if count == 1 else f"{count} seeds"


def format_list(items: Iterable[object]) -> str:
    """Return `a`, `a and b`, or `a, b and c`."""
    *rest, last = [str(item) for item in items] or ["none"]
    return f"{', '.join(rest)} and {last}" if rest else last


def split_sentences(paragraph: str) -> list[str]:
    """Return the sentences of `paragraph`, each on one line."""
    return SENTENCE_END.split(" ".join(paragraph.split()))
