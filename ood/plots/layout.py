"""Create a figure in the book's style, and display it with a caption and alt text."""

from inspect import cleandoc

import numpy as np
import seaborn as sns
from IPython.display import HTML, Image, Markdown, display
from matplotlib.figure import Figure

from ood.plots.export import export_figure, render_figure
from ood.plots.narrow import solve_layout
from ood.plots.picture import format_picture
from ood.settings import Settings

WIDTH = 8.0  # inches: the book's text column
KNOWN, UNKNOWN = "#56B4E9", "#333333"  # the colours of in-distribution and out-of-distribution samples
STYLE = {
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.hinting": "none",  # text then has the same width at any resolution, so one layout serves every format
}


def create_panels(
    rows: int = 1, columns: int = 1, height: float = 3.4, sharey: bool = False
) -> tuple[Figure, np.ndarray]:
    """Return a figure as wide as the page, and a flat array of its axes."""
    sns.set_theme("notebook", "ticks", font_scale=0.85, rc=STYLE)
    figure = Figure((WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, sharey=sharey).ravel()


def show(figure: Figure, caption: str, alt: str, headline: bool = False, name: str = "") -> None:
    """Display a figure. The `headline` figure of a chapter also goes on the book's front page.

    A run also writes it to `figures/NAME.pdf` and `.svg`. `name` defaults to `x` inside a function `show_x`,
    and otherwise to the caption's first words. The book then rearranges `figure` for narrow screens.
    """
    solve_layout(figure)
    files = export_figure(figure, caption, name)
    if Settings.current().is_book:
        image: HTML | Image = HTML(format_picture(figure, alt, files))
    else:
        image = Image(render_figure(figure, "png"), alt=alt)
    marks = {"caption": cleandoc(caption), "files": files}
    display(image, metadata={"ood": {"headline_figure": headline and marks}})
    display_caption(caption, files)


def display_caption(caption: str, files: list[str]) -> None:
    """Display `caption`. The output's metadata lists the exported `files`, for the page's links."""
    display(Markdown(cleandoc(caption)), metadata={"ood": {"files": files}})
