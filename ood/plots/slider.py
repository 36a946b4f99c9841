"""A figure with a slider. Its frames are drawn beforehand, so it needs no server and no plotting library."""

from html import escape

from IPython.display import HTML, display
from matplotlib.figure import Figure

from ood.plots.export import export_figure, render_figure
from ood.plots.layout import display_caption
from ood.plots.narrow import solve_layout
from ood.plots.picture import format_data_url, format_picture
from ood.settings import Settings

ON_INPUT = """
const frames = this.closest('.slider').querySelectorAll('figure');
frames.forEach((frame, index) => frame.hidden = index != this.value);
this.nextElementSibling.value = this.ariaValueText = frames[this.value].dataset.label;
"""


def show_slider(
    name: str, frames: dict[str, Figure], caption: str, alt: str, descriptions: dict[str, str] | None = None
) -> None:
    """Show one of the labelled `frames` at a time, from the middle one on. A run exports the middle one.

    `descriptions` has each frame's numbers as text, by label. The default is the titles of its panels.
    """
    start, elements = len(frames) // 2, []
    for index, (label, figure) in enumerate(frames.items()):
        titles = "; ".join(filter(None, (axes.get_title() for axes in figure.axes)))
        description = " ".join((descriptions or {}).get(label, titles).split())
        frame_alt = f"{alt} {name}: {label}."
        solve_layout(figure)
        if index == start:
            files = export_figure(figure, caption)
        if Settings.current().is_book:
            image = format_picture(figure, frame_alt, files if index == start else [])
        else:
            image = f'<img alt="{escape(frame_alt)}" src="{format_data_url(render_figure(figure, "webp"), "webp")}">'
        elements.append(
            f'<figure data-label="{escape(label)}"{" hidden" * (index != start)}>'
            f"<figcaption>{escape(description)}</figcaption>{image}</figure>"
        )
    shown = escape(list(frames)[start])
    control = (
        f'<label>{escape(name)} <input type="range" max="{len(frames) - 1}" value="{start}" '
        f'aria-valuetext="{shown}" autocomplete="off" oninput="{ON_INPUT}"><output>{shown}</output></label>'
    )
    display(HTML(f'<div class="slider">{control}<div aria-live="polite">{"".join(elements)}</div></div>'))
    display_caption(caption, files)
