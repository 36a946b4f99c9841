"""The book's figure style. Each part's colours and figures are in `ood.chapters`."""

from ood.plots.axes import set_error_axis, set_log2_axis
from ood.plots.layout import KNOWN, UNKNOWN, WIDTH, create_panels, show
from ood.plots.marks import (
    draw_text_box,
    plot_heat_map,
    plot_images,
    plot_mean_and_range,
    plot_published_values,
    plot_score_histograms,
    plot_steps,
)
from ood.plots.names import NAMES
from ood.plots.narrow import NARROW_WIDTH
from ood.plots.slider import show_slider

__all__ = [
    "KNOWN",
    "NAMES",
    "NARROW_WIDTH",
    "UNKNOWN",
    "WIDTH",
    "create_panels",
    "draw_text_box",
    "plot_heat_map",
    "plot_images",
    "plot_mean_and_range",
    "plot_published_values",
    "plot_score_histograms",
    "plot_steps",
    "set_error_axis",
    "set_log2_axis",
    "show",
    "show_slider",
]
