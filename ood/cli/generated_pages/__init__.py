"""The parts of the book's pages that are generated from its notebooks and records, as Markdown."""

__lazy_modules__ = [  # Sphinx imports this package only for its extension
    "ood.cli.generated_pages.assets",
    "ood.cli.generated_pages.front_page",
    "ood.cli.generated_pages.parameters",
    "ood.cli.generated_pages.speed",
    "ood.cli.generated_pages.status",
]

from pathlib import Path

from ood.cli.generated_pages.assets import add_table_downloads, extract_images
from ood.cli.generated_pages.front_page import render_front_page
from ood.cli.generated_pages.parameters import render_parameters
from ood.cli.generated_pages.speed import render_speed
from ood.cli.generated_pages.status import render_status
from ood.runs.notebook import Notebook


def write_generated_pages(parts: dict[str, list[Notebook]], source: Path) -> None:
    """Replace each `<!-- generated: NAME -->` in the Markdown pages of `source` with the section NAME.

    `parts` maps each part's caption to its chapters, whose executed notebooks are in `source`. The images of
    their figures move to files.
    """
    notebooks = [notebook for chapters in parts.values() for notebook in chapters]
    sections = render_front_page(parts, source) | render_speed()
    sections |= {"parameters": render_parameters(notebooks), "status": render_status(notebooks)}
    for name in sections.keys() - {"papers"}:  # which has no room for links on the first screen
        sections[name] = add_table_downloads(sections[name], name, source)
    for page in [*source.glob("*.md"), *source.glob("*.ipynb")]:
        text = page.read_text(encoding="utf-8")
        for name, section in sections.items() if page.suffix == ".md" else ():
            text = text.replace(f"<!-- generated: {name} -->", section)
        page.write_text(extract_images(text, source), encoding="utf-8", newline="\n")
