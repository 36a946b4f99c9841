import re
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb

from ood import plots
from ood.plots.narrow import solve_layout, stack_panels
from ood.settings import Settings


def compute_luminance(colour):
    """As WCAG 2 defines it."""
    channels = np.array(to_rgb(colour))
    return np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4) @ [
        0.2126,
        0.7152,
        0.0722,
    ]


def test_heat_map_text_has_a_legible_contrast_in_every_cell():
    figure, (ax,) = plots.create_panels()
    plots.plot_heat_map(ax, pd.DataFrame(np.linspace(0.41, 1, 60).reshape(6, 10)), "")
    figure.draw_without_rendering()
    for text, colour in zip(ax.texts, ax.collections[0].get_facecolors(), strict=True):
        darker, lighter = sorted(map(compute_luminance, (text.get_color(), colour)))
        assert (lighter + 0.05) / (darker + 0.05) > 4.4, text.get_text()


def test_close_tick_labels_are_on_different_lines():
    _, (ax,) = plots.create_panels()
    plots.set_log2_axis(ax, [256, 512, 798], "")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["256", "512", "\n798"]


@pytest.fixture
def outputs(monkeypatch):
    """The objects that `show` and `show_slider` display."""
    objects = []
    for module in (plots.layout, plots.slider):
        monkeypatch.setattr(module, "display", lambda shown, **options: objects.append(shown))
    return objects


def stack_figure(figure):
    solve_layout(figure)
    stack_panels(figure)
    left, bottom, right, top = figure.get_tightbbox().extents
    assert 0 <= left < right <= figure.get_figwidth() == plots.NARROW_WIDTH
    assert 0 <= bottom < top <= figure.get_figheight()


def get_cells(axes):
    return [(ax.get_subplotspec().rowspan.start, ax.get_subplotspec().colspan.start) for ax in axes]


def test_each_slider_frame_has_its_own_alt_text_and_numbers(outputs):
    frames = {}
    for label in ("1", "<2"):
        frames[label], (ax,) = plots.create_panels(height=1)
        ax.set_title(f"AUROC\n{label}")
    plots.show_slider("Size", frames, "", "A plot.", descriptions={"1": "Recall 0.5"})
    assert re.findall('alt="(.*?)"', outputs[0].data) == ["A plot. Size: 1.", "A plot. Size: &lt;2."]
    assert re.findall("<figcaption>(.*?)<", outputs[0].data) == ["Recall 0.5", "AUROC &lt;2"]


def test_stacked_panels_repeat_shared_labels_and_keep_the_whole_legend():
    figure, axes = plots.create_panels(1, 2, sharey=True)
    labels = [f"the method with index {index}" for index in range(5)]
    for label in labels:
        axes[0].plot([0, 1], label=label)
    axes[0].set_ylabel("AUROC")
    twin = axes[1].twinx()
    figure.legend(loc="outside lower center", ncols=3)
    stack_figure(figure)
    assert get_cells([*axes, twin]) == [(0, 0), (1, 0), (1, 0)]
    assert axes[1].get_ylabel() == "AUROC" and axes[1].get_yticklabels()
    assert [text.get_text() for legend in figure.legends for text in legend.texts] == labels


def test_stacked_images_stay_above_their_counterparts():
    figure, axes = plots.create_panels(2, 4, height=2)
    plots.plot_images(axes, np.zeros((8, 2, 2)))
    stack_figure(figure)
    assert get_cells(axes) == [(0, 0), (0, 1), (2, 0), (2, 1), (1, 0), (1, 1), (3, 0), (3, 1)]


def test_long_tick_labels_do_not_overlap_in_a_narrow_heat_map():
    figure, (ax,) = plots.create_panels(height=2)
    index = [f"a label that needs three lines on a narrow screen, {row}" for row in range(6)]
    plots.plot_heat_map(ax, pd.DataFrame(0.9, index, [f"column {column}" for column in range(6)]), "")
    stack_figure(figure)
    for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
        assert not any(a.overlaps(b) for a, b in pairwise(label.get_window_extent() for label in labels))


@pytest.mark.parametrize("point_count, subtype", [(10, "svg+xml"), (10_000, "png")])
def test_book_shows_both_variants_in_the_smaller_format(point_count, subtype, outputs, rng):
    figure, (ax,) = plots.create_panels(height=1)
    ax.plot(*rng.random((2, point_count)), "o", mew=0)
    with Settings(is_book=True).activate():
        plots.show(figure, "A caption.", 'A "plot".')
    variants = re.findall(r'data:image/([^;]*);[^"]*" width="(\d+)"', outputs[0].data)
    assert variants == [(subtype, "440"), (subtype, "800")] and "A &quot;plot&quot;." in outputs[0].data


def test_run_shows_a_png_and_keeps_the_figure_wide(outputs):
    figure, _ = plots.create_panels(1, 2, height=1)
    plots.show(figure, "A caption.", "A plot.")
    assert outputs[0].data.startswith(b"\x89PNG") and figure.get_figwidth() == plots.WIDTH
