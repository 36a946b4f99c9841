"""The figures of the background page, which show the problem and explain the metrics."""

import numpy as np
from sklearn.metrics import precision_recall_curve, roc_curve

from ood import plots
from ood.metrics import evaluate
from ood.plots import KNOWN, UNKNOWN

KNOWN_TEXT, UNKNOWN_TEXT = "#00609A", "#A33400"  # both have a contrast of over 6 on white


def show_problem(images: np.ndarray, labels: np.ndarray, probabilities: np.ndarray) -> None:
    """Show each digit's image of median confidence. `probabilities` has a column for each known digit."""
    confidence, known_count = probabilities.max(axis=1), probabilities.shape[1]
    by_digit = [np.flatnonzero(labels == digit) for digit in range(10)]
    indices = [rows[np.argsort(confidence[rows])[len(rows) // 2]] for rows in by_digit]
    figure, axes = plots.create_panels(1, 10, height=1.02)
    figure.set_figwidth(plots.NARROW_WIDTH)
    figure.set_layout_engine("constrained", w_pad=0.025, wspace=0, rect=(0, 0, 1, 0.82))
    plots.plot_images(axes, images[indices])
    for digit, (ax, index) in enumerate(zip(axes, indices, strict=True)):
        colour = KNOWN_TEXT if digit < known_count else UNKNOWN_TEXT
        ax.set_xlabel(
            f"“{probabilities[index].argmax()}”\n{confidence[index]:.0%}", color=colour, size=9, labelpad=2
        )
        ax.spines[:].set_color(colour)
    style: dict = {"ha": "center", "va": "top", "size": 9.5, "weight": "bold"}
    figure.text(known_count / 20, 0.97, "Trained on these digits", color=KNOWN_TEXT, **style)
    figure.text(0.5 + known_count / 20, 0.97, "Never seen, yet confident", color=UNKNOWN_TEXT, **style)
    plots.show(
        figure,
        """**A classifier's answer and its confidence,** for the test image of median confidence of each digit.
        *Live, on the embedded digits.*""",
        alt="Ten digits with a classifier's answers. It knows only the first five, and confidently misreads the rest.",
        headline=True,
    )


def show_thresholds(known: np.ndarray, unknown: np.ndarray) -> None:
    metrics = evaluate(known, unknown)
    tnr, fpr = metrics["tnr_at_95_tpr"], metrics["fpr_at_95_tpr_unknown_positive"]
    thresholds = {
        f"Pass 95% of known:\n{tnr:.0%} of unknown are caught": np.quantile(known, 0.95),
        f"Catch 95% of unknown:\n{fpr:.0%} of known are flagged": np.quantile(unknown, 0.05),
    }
    figure, axes = plots.create_panels(1, 2, height=3, sharey=True)
    for ax, (title, threshold) in zip(axes, thresholds.items(), strict=True):
        plots.plot_score_histograms(ax, known, unknown, threshold)
        ax.set(title=title, xlabel="score")
    axes[0].set_ylabel("share of inputs")
    axes[1].legend()
    plots.show(
        figure,
        f"""**The same scores under two thresholds.** Under the first, {1 - tnr:.0%} of the unknown inputs pass. Under
        the second, {fpr:.0%} of the known ones are flagged. A paper could call either its "FPR at 95% TPR".""",
        alt="Overlapping histograms of known and unknown scores, with the flagged region shaded for two thresholds.",
    )


def show_curves(known: np.ndarray, unknown: np.ndarray) -> None:
    metrics, scores = evaluate(known, unknown), np.concatenate([known, unknown])
    is_unknown = np.arange(len(scores)) >= len(known)
    fpr, tpr, _ = roc_curve(is_unknown, scores)
    best = np.argmax(tpr - fpr)

    figure, (left, right) = plots.create_panels(1, 2, height=3.6)
    left.fill_between(fpr, tpr, color="grey", alpha=0.25, label=f"AUROC {metrics['auroc']:.3f}")
    left.plot(fpr, tpr, color=UNKNOWN)
    left.plot([0, 1], [0, 1], ":", color="grey")
    left.plot(fpr[best], tpr[best], "D", color=UNKNOWN, label=f"accuracy {metrics['detection_accuracy']:.3f}")
    left.set(xlabel="share of known flagged", ylabel="share of unknown caught", title="ROC curve")
    left.legend(loc="lower right")
    for suffix, name, is_positive, ranking, colour in (
        ("out", "unknown", is_unknown, scores, UNKNOWN),
        ("in", "known", ~is_unknown, -scores, KNOWN),
    ):
        precision, recall, _ = precision_recall_curve(is_positive, ranking)
        label = f"AUPR-{suffix} {metrics[f'aupr_{suffix}']:.3f}: {name} is positive"
        right.plot(recall, precision, color=colour, label=label)
        right.axhline(is_positive.mean(), color=colour, linestyle=":")
    right.set(xlabel="recall", ylabel="precision", ylim=(0, 1.03), title="Precision and recall")
    right.legend(loc=(0.02, 0.12), fontsize=8.5)
    plots.show(
        figure,
        f"""**The same scores over all thresholds.** Dotted lines are guessing. {is_unknown.mean():.0%} of these inputs
        are unknown, so with unknown as positive (AUPR-out) guessing already earns {is_unknown.mean():.2g}.""",
        alt="A ROC curve with its area shaded, and precision-recall curves for each choice of positive class.",
    )
