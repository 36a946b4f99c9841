"""Marks that several chapters draw on a pair of axes."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from ood.plots.layout import KNOWN, UNKNOWN

BOX_COLOUR = "#E8F1F8"


def plot_published_values(
    axes: Axes, x: Sequence | pd.Index, y: Sequence | pd.Series, colour: str, label: str = ""
) -> None:
    """Draw published values, which are hollow markers throughout the book."""
    if len(x):
        axes.plot(x, y, "o", markerfacecolor="white", color=colour, label=label, zorder=1.5, markersize=7)


def plot_heat_map(axes: Axes, table: pd.DataFrame, title: str, lowest: float = 0.5, digits: int = 0) -> None:
    """Draw a table of fractions in percent, with `digits` decimals, coloured from `lowest` to 1."""
    style = {"cmap": "viridis", "cbar": False, "annot_kws": {"size": 9}, "linewidths": 0.4}
    sns.heatmap(100 * table, vmin=100 * lowest, vmax=100, annot=True, fmt=f".{digits}f", ax=axes, **style)
    for text in axes.texts:  # black has the higher contrast on the upper 58% of viridis
        text.set_color("black" if float(text.get_text()) / 100 > lowest + 0.42 * (1 - lowest) else "white")
    axes.set_title(title)
    axes.tick_params(length=0, rotation=0, labelsize=8.5)


def plot_score_histograms(
    axes: Axes, known: np.ndarray, unknown: np.ndarray, threshold: float | None = None
) -> None:
    """Draw the distributions of known and unknown scores, and shade the region above `threshold` over them."""
    both = np.concatenate([known, unknown])
    bins = np.histogram_bin_edges(both[np.isfinite(both)], 32).tolist()
    for scores, label, colour, kind in (
        (known, "known", KNOWN, "stepfilled"),
        (unknown, "unknown", UNKNOWN, "step"),
    ):
        weights = np.full(len(scores), 1 / len(scores))
        scores = np.clip(scores, bins[0], bins[-1])  # an infinite score joins the last bar
        axes.hist(scores, bins, weights=weights, color=colour, histtype=kind, label=label)  # type: ignore[arg-type]
    if threshold is not None:
        axes.axvspan(threshold, bins[-1], color="#D55E00", alpha=0.2, linewidth=0, zorder=3, label="flagged")
        axes.axvline(threshold, color="#D55E00", zorder=3)
    axes.set_xlim(bins[0], bins[-1])


def plot_mean_and_range(
    axes: Axes, rows: pd.DataFrame, x: str, y: str, colour: Any, label: str = "", style: str = "-"
) -> None:
    """Draw the mean of `y` in percent at each `x`, shaded from its minimum to its maximum."""
    summary = 100 * rows.groupby(x)[y].agg(["min", "mean", "max"])
    axes.plot(summary["mean"], linestyle=style, color=colour, label=label, linewidth=1.5)
    axes.fill_between(summary.index, summary["min"], summary["max"], color=colour, alpha=0.15, linewidth=0)


def plot_images(axes: Sequence[Axes], images: Iterable, titles: Sequence[str] = (), label: str = "") -> None:
    """Draw a row of images in [0, 1], in grey or in RGB."""
    for ax, image, title in zip(axes, images, chain(titles, repeat("")), strict=False):
        ax.imshow(np.asarray(image), cmap="gray_r", vmin=0, vmax=1)
        ax.set(xticks=[], yticks=[], title=title)
        ax.spines[:].set(visible=True, color="#BBBBBB")
    axes[0].set_ylabel(label)


def plot_steps(axes: Axes, title: str, steps: Sequence[str], row_count: int) -> None:
    """Draw `steps` as a flow chart from the top down, on `row_count` rows. A step with a star is highlighted."""
    for row, text in enumerate(steps):
        draw_text_box(axes, 0, row, text, "#FFE2A8" if "*" in text else BOX_COLOUR)
        if row:
            axes.annotate(
                "", (0, row - 0.36), (0, row - 1), arrowprops={"arrowstyle": "-|>", "color": "grey"}
            )
            axes.plot([0, 0], [row - 1, row], color="grey", linewidth=1)
    axes.set_title(title, weight="bold")
    axes.set(xlim=(-1, 1), ylim=(row_count - 0.5, -0.5))
    axes.axis("off")


def draw_text_box(axes: Axes, x: float, y: float, text: str, colour: str = BOX_COLOUR) -> None:
    """Draw one step of a diagram."""
    frame = {"boxstyle": "round,pad=0.4", "fc": colour, "ec": "grey"}
    axes.text(x, y, text, ha="center", va="center", bbox=frame, size=9, zorder=5)
