"""The figures, tables and findings of the `your_model` chapter."""

import re
from itertools import chain

import numpy as np
import pandas as pd

from ood import plots, report
from ood.evaluation import EvaluationResult
from ood.evaluation.extraction import ExtractedFeatures
from ood.experiments.image_scores import describe_images, tabulate_scores
from ood.experiments.your_model import DEMO_MODEL, DEMO_SETS
from ood.sweep import export_results, export_scores


def format_name(name: str) -> str:
    """Return a user's name for a model, set or method as a Markdown code span, so that it stays text."""
    return "`" + re.sub(r"[`\s]+", " ", name) + "`"


def export_benchmark(result: EvaluationResult, features: ExtractedFeatures, known: str) -> None:
    """Export the metrics as the run's results, and each image's scores. An image's id is a digest of its name."""
    export_results(result.to_csv() or "")
    scores, sets = result.scores, [features.known, *features.unknown.values()]
    is_unknown, locations = scores.set != "known", scores.filter(["index", "file"])
    names = zip(scores.set.where(is_unknown, known), locations.to_numpy(), strict=True)
    labels = [[None] * len(each.features) if each.labels is None else each.labels for each in sets]
    images = describe_images(
        (np.array(ascii([name, *location])) for name, location in names),
        scores["index"],
        list(chain(*labels)),
        is_unknown,
    )
    images, blocks = images.join(scores.filter(["file"])), []
    for name in features.unknown:
        rows = ~is_unknown | (scores.set == name)
        by_method = {method: scores[method][rows].to_numpy() for method in result.metrics.method.unique()}
        blocks.append(tabulate_scores(images[rows], by_method, unknown=name))
    export_scores(pd.concat(blocks))


def describe_setup(model: str, known: str, unknown: list[str], accuracy_text: str) -> str:
    model_text = (
        "a small ResNet, trained here on the known classes" if model == DEMO_MODEL else format_name(model)
    )
    unknown_text = report.format_list(map(format_name, unknown))
    sets_text = f"The known images are {format_name(known)}, and the unknown ones {unknown_text}."
    if (known, unknown) == DEMO_SETS:
        sets_text = "The images are the embedded digits: 0 to 4 are known, and 5 to 9 unknown."
    return f"The model is {model_text}. {sets_text} {accuracy_text}".strip()


def describe_findings(result: EvaluationResult) -> str:
    """Return, for each unknown set, the best method and how many differ significantly from the baseline."""
    sentences = []
    for name, rows in result.metrics.groupby("unknown", sort=False):
        best, others = rows.loc[rows.auroc.idxmax()], rows[rows.method != result.baseline]
        sentences.append(
            f"Against {format_name(name)}, the highest AUROC is **{best.auroc:.3f}**, "
            f"that of {format_name(best.method)}."
        )
        if len(others):
            better_count, worse_count = (others.lead_low > 0).sum(), (others.lead_high < 0).sum()
            sentences.append(
                f"Of the {len(others)} methods compared with {format_name(result.baseline)}, "
                f"the paired interval puts {better_count} above it and {worse_count} below."
            )
    return " ".join(sentences)


def show_aurocs(result: EvaluationResult) -> None:
    plots.create_panels()  # applies the book's style
    plots.show(
        result.plot_metrics(),
        """**Which methods separate unknown images from known ones?** The intervals cover the sampling of the test
        images, not of the network's training. They can overlap where a paired difference is significant.""",
        alt="The AUROC of each method with its 95% interval, sorted, in one panel for each unknown set.",
    )


def show_score_histograms(result: EvaluationResult, method: str, unknown: str) -> None:
    figure, (axis,) = plots.create_panels(height=2.8)
    known_scores, unknown_scores = (
        result.scores.loc[result.scores.set == name, method] for name in ("known", unknown)
    )
    threshold = np.quantile(known_scores, 0.95, method="inverted_cdf")
    plots.plot_score_histograms(axis, known_scores, unknown_scores, threshold)
    axis.set(xlabel="score (larger is more unusual)", ylabel="fraction of images")
    figure.legend(loc="outside lower center", ncols=3)
    plots.show(
        figure,
        f"""**What do the metrics summarise?** These are the scores of {format_name(method)} against
        {format_name(unknown)}. The AUROC measures how little the two histograms overlap. The TNR at 95% TPR is the
        fraction of unknown images to the right of the line.""",
        alt="Histograms of the scores of known and unknown images, with the threshold that accepts 95% of known ones.",
    )
