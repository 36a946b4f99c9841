"""A figure as an HTML `<picture>`, from which a browser picks the variant that fits its screen."""

import zlib
from base64 import b64encode
from collections.abc import Sequence
from html import escape

from matplotlib.figure import Figure

from ood.plots.export import render_figure
from ood.plots.narrow import NARROW_WIDTH, stack_panels
from ood.sweep.export import get_export_directory

NARROW_SCREEN = (
    "screen and (max-width: 660px)"  # below this, 8-point text in the wide variant is under 9 pixels
)
SMALL_SVG_BYTES = (
    30_000  # compressed. The PNG of a figure is rarely smaller, so it is not rendered to compare
)
PIXELS_PER_INCH = 100


def format_picture(figure: Figure, alt: str, exported_files: Sequence[str] = ()) -> str:
    """Return the HTML of `figure`, whose layout is solved, and leave it rearranged for narrow screens.

    An SVG among its `exported_files` is not rendered again.
    """
    directory = get_export_directory()
    exported = [
        (directory / name).read_bytes() for name in exported_files if directory and name.endswith(".svg")
    ]
    image = f'<img alt="{escape(alt)}" src={_format_source(figure, *exported)}>'
    if figure.get_figwidth() <= NARROW_WIDTH or not any(axes.get_subplotspec() for axes in figure.axes):
        return f"<picture>{image}</picture>"
    stack_panels(figure)
    return f'<picture><source media="{NARROW_SCREEN}" srcset={_format_source(figure)}>{image}</picture>'


def format_data_url(content: bytes, subtype: str) -> str:
    """Return a URL that contains an image of the MIME type `image/subtype`."""
    return f"data:image/{subtype};base64,{b64encode(content).decode()}"


def _format_source(figure: Figure, svg: bytes = b"") -> str:
    """Return the quoted URL of the SVG or the PNG, whichever is the smaller download, and the size attributes."""
    svg = svg or render_figure(figure, "svg")
    url, svg_size = format_data_url(svg, "svg+xml"), len(zlib.compress(svg))
    if svg_size > SMALL_SVG_BYTES and len(png := render_figure(figure, "png")) < svg_size:
        url = format_data_url(png, "png")
    width, height = PIXELS_PER_INCH * figure.get_size_inches()
    return f'"{url}" width="{width:.0f}" height="{height:.0f}"'
