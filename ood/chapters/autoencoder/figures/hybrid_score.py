"""The live figures of the `autoencoder` chapter, which explain the hybrid score."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.optimize import least_squares
from torch import Tensor

from ood import plots
from ood.chapters.autoencoder.labels import COLOURS
from ood.models.autoencoder import Autoencoder
from ood.plots import KNOWN, NAMES, UNKNOWN
from ood.scorers import Mahalanobis, scaled_sum

type Scores = dict[str, np.ndarray]  # by method
type Map = Callable[[np.ndarray], np.ndarray]


def show_reconstructions(model: Autoencoder, images: Tensor, labels: np.ndarray) -> None:
    """Show the median zero, and the image of each other digit that has the lowest reconstruction error."""
    error, is_zero = model.examine(images).cross_entropy, labels == 0
    median_zero = np.flatnonzero(is_zero)[np.argsort(error[is_zero])[is_zero.sum() // 2]]
    indices = [median_zero, *pd.Series(error)[~is_zero].groupby(labels[~is_zero]).idxmin()]
    titles = ["typical 0", *(f"{np.mean(error[is_zero] > error[index]):.0%}" for index in indices[1:])]
    figure, axes = plots.create_panels(2, 10, height=2.1)
    plots.plot_images(axes[:10], images[indices, 0], titles, "input")
    plots.plot_images(axes[10:], model(images[indices]).detach()[:, 0], label="output")
    plots.show(
        figure,
        """**Unknown digits with a low error** (after the paper's Figure 1). The lowest-error test image of each unknown
        digit. Above it is the share of real zeros that have a *higher* error; in the paper that is at least 48% for
        every example. *Live, on the embedded digits.*""",
        alt="Ten digits above their reconstructions by an autoencoder that was trained only on zeros.",
    )


def show_manifolds() -> None:
    """Fit two autoencoders with one latent dimension, a line and a circle, to points in the plane."""
    rng = np.random.default_rng(0)
    position, noise = rng.normal(size=600), rng.normal(scale=0.09, size=(600, 2))
    on_line = 0.5 * np.outer(position, [0.8, 0.6]) + noise
    on_arc = 1.6 * np.column_stack([np.cos(0.4 * position), np.sin(0.4 * position)]) + noise
    mean = on_line[:300].mean(0)
    direction = np.linalg.svd(on_line[:300] - mean)[2][0]
    circle = least_squares(lambda c: np.hypot(*(on_arc[:300] - c[:2]).T) - c[2], [0, 0, 1]).x
    centre, radius = circle[:2], circle[2]

    figure, (left, right) = plots.create_panels(1, 2, height=4.3, sharey=True)
    _plot_accepted_regions(
        left, on_line, lambda x: (x - mean) @ direction, lambda z: mean + np.outer(z, direction)
    )
    _plot_accepted_regions(
        right,
        on_arc,
        lambda x: np.arctan2(*(x - centre).T[::-1]),
        lambda z: centre + radius * np.column_stack([np.cos(z), np.sin(z)]),
    )
    outliers = [((-1, 1.2), (2.1, 1.58)), ((0.2, 0), centre + radius * np.array([-0.8, 0.6]))]
    for ax, (off_manifold, on_manifold) in zip((left, right), outliers, strict=True):
        ax.scatter(*off_manifold, marker="+", s=90, color=UNKNOWN, label="off the manifold")
        ax.scatter(*on_manifold, marker="x", s=60, color=UNKNOWN, label="far along it")
    left.set(title="(a) A linear manifold", ylabel="second pixel")
    right.set(title="(b) A curved manifold")
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    plots.show(
        figure,
        """**The blind spot, in images of two pixels** (the paper's Figures 2a and 2b). Both regions pass 95% of
        held-out known points. The error's region follows the whole manifold, so it catches the + and passes the ×.
        The hybrid's closes around the data. *Live, on simulated points.*""",
        alt="A line and a circle fitted to points. Low error extends along each; the hybrid's region is closed.",
    )


def _plot_accepted_regions(ax: Axes, points: np.ndarray, encode: Map, decode: Map) -> None:
    train, held_out = np.split(points, 2)
    xs, ys = np.meshgrid(*2 * [np.linspace(-2.6, 2.6, 300)])
    gaussian = Mahalanobis().fit(encode(train)[:, None])
    scores, reference = (
        [np.hypot(*(x - decode(encode(x))).T), gaussian.outlier_score(encode(x)[:, None])]
        for x in (np.column_stack([xs.ravel(), ys.ravel()]), held_out)
    )
    is_accepted = scores[0] <= np.quantile(reference[0], 0.95)
    threshold = np.quantile(scaled_sum(reference, reference), 0.95)
    ax.contourf(xs, ys, is_accepted.reshape(xs.shape), [0.5, 1], colors=COLOURS["reconstruction"], alpha=0.25)
    ax.contour(xs, ys, scaled_sum(scores, reference).reshape(xs.shape), [threshold], colors=COLOURS["hybrid"])
    ax.scatter(train[:, 0], train[:, 1], s=5, color=KNOWN, label="training data")
    ax.fill([], [], color=COLOURS["reconstruction"], alpha=0.25, label="passed by the error")
    ax.plot([], [], color=COLOURS["hybrid"], label="passed by the hybrid")
    ax.set(aspect="equal", xlabel="first pixel")


def plot_score_plane(ax: Axes, error: np.ndarray, distance: np.ndarray, is_known: np.ndarray) -> None:
    """Draw images as points, by their reconstruction error and their latent distance."""
    ax.scatter(error[~is_known], distance[~is_known], s=12, c=UNKNOWN, marker="x", lw=0.6, label="unknown")
    ax.scatter(error[is_known], distance[is_known], s=12, c=KNOWN, label="known")
    ax.set(xlabel=NAMES["reconstruction"], ylabel=NAMES["latent"])


def show_decision_boundaries(scores: Scores, held_out: Scores, is_known: np.ndarray) -> None:
    """Show the test images in the plane of the two scores, with each score's threshold for 5% false alarms."""
    thresholds = {method: np.quantile(values, 0.95) for method, values in held_out.items()}
    figure, (ax,) = plots.create_panels(height=3.8)
    plot_score_plane(ax, scores["reconstruction"], scores["latent"], is_known)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    styles = {
        method: {"color": COLOURS[method], "label": f"threshold: {NAMES[method]}"} for method in held_out
    }
    ax.axvline(thresholds["reconstruction"], **styles["reconstruction"])
    ax.axhline(thresholds["latent"], **styles["latent"])
    x, y = (thresholds["hybrid"] * held_out[method].std() for method in ("reconstruction", "latent"))
    ax.axline((x, 0), (0, y), **styles["hybrid"])
    figure.legend(loc="outside lower center", ncols=3)
    plots.show(
        figure,
        """**Each score is a line through this plane,** placed to pass 95% of the held-out zeros. The error flags what
        lies to the right of its line, and the latent distance what lies above. The hybrid's line is diagonal, so it
        also flags images that are a little unusual in both ways. *Live, on the embedded digits.*""",
        alt="Test images by reconstruction error and latent distance, with a line for each score's threshold.",
    )


def show_threshold_slider(scores: Scores, held_out: Scores, is_known: np.ndarray) -> None:
    def draw_frame(rate: float) -> Figure:
        figure, axes = plots.create_panels(1, 2, height=2.8, sharey=True)
        for ax, method in zip(axes, ("reconstruction", "hybrid"), strict=True):
            threshold = np.quantile(held_out[method], 1 - rate)
            known, unknown = scores[method][is_known], scores[method][~is_known]
            plots.plot_score_histograms(ax, known, unknown, threshold)
            rates = (
                f"{np.mean(known > threshold):.0%} false alarms, {np.mean(unknown > threshold):.0%} caught"
            )
            ax.set(title=f"{NAMES[method]}:\n{rates}", xlabel="score")
        axes[0].set_ylabel("share of test images")
        axes[1].legend(loc="upper right")
        return figure

    plots.show_slider(
        "Held-out zeros to flag",
        {f"{rate:.0%}": draw_frame(rate) for rate in (0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)},
        f"""**Move the threshold,** and see how many false alarms each score needs to catch nine unknown digits in ten.
        The rate on the test zeros is only near the one that you ask for, since it is set from just
        {len(held_out["hybrid"])} images. *Live.*""",
        alt="Histograms of the reconstruction error and the hybrid, for zeros and for other digits.",
    )
