"""The figures and tables of the `better_novelty` chapter."""

import numpy as np
import pandas as pd
import torch
from matplotlib.collections import LineCollection
from torch import Tensor

from ood import plots, report
from ood.chapters.autoencoder.claims.better_novelty import list_targets
from ood.chapters.autoencoder.claims.denouden import compute_published_means
from ood.chapters.autoencoder.labels import COLOURS, SCORES, format_method, format_model
from ood.chapters.autoencoder.novelty_study import (
    Study,
    compute_selected_aurocs,
    pivot_by_bottleneck,
    select_entries,
    select_natural_methods,
    tabulate_autoencoder_scores,
    tabulate_transfer,
)
from ood.models.gradients import gradient_histograms, straighten
from ood.report import select_on_validation

BASELINES = ["paper_hybrid", "paper_knn_euclidean", "vae_elbo", "pixels_pca", "pixels_knn", "pixels_lof"]


def show_edge_histograms(images: Tensor, labels: np.ndarray) -> None:
    examples = images[
        [*np.flatnonzero(labels == 8)[:4], *(np.argmax(labels == digit) for digit in (3, 5, 1))]
    ]
    straightened = straighten(examples)
    figure, axes = plots.create_panels(3, len(examples), height=3.7)
    rows = axes.reshape(3, -1)
    plots.plot_images(rows[0], examples[:, 0], label="image")
    plots.plot_images(rows[1], straightened[:, 0], label="straightened")
    plots.plot_images(rows[2], torch.zeros_like(examples[:, 0]), label="edges")
    angle, y, x = np.meshgrid(np.arange(12) * np.pi / 6, *[np.arange(1.5, 28, 4)] * 2, indexing="ij")
    angle, y, x = angle.ravel(), y.ravel(), x.ravel()
    for ax, magnitude in zip(rows[2], gradient_histograms(straightened).numpy() ** 2, strict=True):
        length = 3 * magnitude / magnitude.max()
        spokes = np.array([[x, y], [x + length * np.cos(angle), y + length * np.sin(angle)]])
        ax.add_collection(LineCollection(list(spokes.transpose(2, 0, 1)), color="black", linewidth=0.7))
    plots.show(
        figure,
        """**Four 8s and three unknown digits.** In each of 7 × 7 cells, a spoke shows how steeply the ink rises in each
        of 12 directions. Those 588 lengths are the features. *Live, on the embedded digits.*""",
        alt="Seven digits, the same after straightening, and their gradient histograms drawn as small stars.",
    )


def _rank_entries(study: Study) -> dict[str, pd.DataFrame]:
    """Return each model's validated method and each baseline, by name, from the best test AUROC down."""
    entries = select_entries(study, BASELINES)
    return {format_method(rows): rows for rows in sorted(entries, key=lambda rows: -rows.auroc.mean())}


def show_ranking(study: Study) -> None:
    entries = _rank_entries(study)
    figure, (ax,) = plots.create_panels(height=1.2 + 0.3 * len(entries))
    for index, rows in enumerate(entries.values()):
        errors = 1 - rows.groupby("seed").auroc.mean()
        colour = COLOURS.get(rows.model.iloc[0], plots.UNKNOWN)
        ax.plot(errors, [index] * len(errors), "o", color=colour, alpha=0.7, mew=0)
    names = [name.replace("relative error", "error") for name in entries]
    if study.dataset == "mnist":
        plots.plot_published_values(
            ax, 1 - np.array(compute_published_means()), [len(names)] * 2, COLOURS["paper"]
        )
        names.append("the paper: at best, and in Table 1")
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.5, -0.5)
    plots.set_error_axis(ax)
    plots.show(
        figure,
        f"""**Each feature extractor with the score that validation chose for it, and the usual baselines.** A dot is
        one seed's mean over {study.main.digit.nunique()} known classes of `{study.dataset}`. {study.source}""",
        alt="The error of each detector on a logarithmic axis, with a dot for each seed.",
        headline=True,
    )


def show_costs(study: Study) -> None:
    table = {
        name: {
            "AUROC": f"{rows.auroc.mean():.4f}",
            "worst class": rows.groupby("digit").auroc.mean().min(),
            "caught": rows.tnr_at_95_tpr.mean(),
            "fit, s": f"{rows.fit_seconds.iloc[0]:.1f}",
            "ms an image": f"{rows.ms_per_image.iloc[0]:.2f}",
        }
        for name, rows in _rank_entries(study).items()
    }
    report.table(pd.DataFrame(table).T.infer_objects())
    report.say(f"""
        *Caught* is the share of unknown images that are flagged at 5% false alarms. The times are for one job, with
        class {study.main.digit.iloc[0]} known, and include feature extraction. On a CPU a job has one core.
        """)


def show_models_and_scores(study: Study) -> None:
    table = study.main.pivot_table("auroc", "score", "model", sort=False)
    table = table.loc[[score for score in SCORES if score in table.index and "plain" not in score]]
    figure, (ax,) = plots.create_panels(height=1.2 + 0.25 * len(table))
    plots.plot_heat_map(
        ax, table.rename(index=SCORES).rename_axis(index=None, columns=None), "", 0.92, digits=1
    )
    plots.show(
        figure,
        f"""**Mean test AUROC in percent, for each feature extractor and score.** In an autoencoder's column, the
        distances are between latent vectors. All below 92 has one colour. {study.source}""",
        alt="A heat map of mean AUROC, with a row for each score and a column for each feature extractor.",
    )


def show_wide_bottleneck(study: Study) -> None:
    if (auroc := pivot_by_bottleneck(study)).empty:
        return
    table = auroc.rename(index=SCORES).map("{:.3f}".format, na_action="ignore")
    ranks = study.one_class.groupby(["model", "bottleneck"]).latent_rank.max()
    table.loc["rank of the covariance, at most"] = [f"{ranks[column]:.0f}" for column in table]
    report.table(table.rename_axis(index=None, columns=[None, "bottleneck"]))
    report.say(f"**Mean AUROC at each bottleneck,** for the first seed. {study.source}")


def show_groups(study: Study) -> None:
    if (rows := study.groups).empty:
        return
    table = rows.pivot_table("auroc", "score", "model", sort=False)
    table = table.filter(["hybrid", "fisher_lof", "mahalanobis", "mahalanobis_per_class", "knn"], axis=0)
    table = table.rename(index=SCORES).T
    table.insert(0, "chosen by validation", compute_selected_aurocs(rows))
    report.table(table.rename(index=format_model).rename_axis(index=None, columns=None))
    report.say(f"""
        **Mean AUROC with {rows.n_known.iloc[0]} known classes,** over the groups that start at
        {report.format_list(rows.digit.unique())}, and over seeds. {report.format_provenance(rows)}
        """)


def show_natural_images(study: Study) -> None:
    winners = select_natural_methods(study)
    for dataset, rows in study.natural.groupby("dataset"):
        table = {}
        for (is_pretrained, name), each in rows.groupby(["is_pretrained", "features"]):
            best = select_on_validation(each)
            marker = " ★" * (name == winners[dataset, is_pretrained].features.iloc[0])
            table[name + marker] = {
                "test": best.auroc.mean(),
                "validation": best.validation_auroc.mean(),
                "score": SCORES[best.score.iloc[0]],
                "seeds": best.seed.nunique(),
            } | ({"profile": best.profile.fillna("study").iloc[0]} if "profile" in best else {})
        report.table(pd.DataFrame(table).T.infer_objects().sort_values("validation"))
        missing = "" if rows.mirror_average.any() else " Mirror average: not run."
        report.say(f"""
            **Mean AUROC on `{dataset}`,** with each feature extractor's best score on validation data. ★ marks the
            choice without pre-training, and the one with it.{missing} {report.format_provenance(rows)}
            """)
        every_score = rows.pivot_table("auroc", "score", "features", sort=False).rename(index=SCORES)
        report.table(
            every_score.rename_axis(index=None, columns=None), f"Test AUROC of every score on {dataset}"
        )


def show_transfer(study: Study) -> None:
    if (rows := study.transfer).empty:
        return
    report.table(tabulate_transfer(study).rename_axis(index=None, columns="mean AUROC"))
    report.say(f"""
        **Each feature extractor with the score selected on `{study.dataset}`,** and the paper's hybrid. On
        {report.format_list(f"`{name}`" for name in rows.dataset.unique())} every class is known in turn, with
        {report.format_seed_count(rows.seed.nunique())}. {report.format_provenance(rows)}
        """)
    if (scores := tabulate_autoencoder_scores(study)).empty:
        return
    table = scores.filter(["hybrid", "fisher_lof", "fisher_relative", "lof", "mahalanobis"], axis=0)
    report.table(
        table.rename(index=SCORES).rename_axis(index=None, columns="mean AUROC"), name="transfer-scores"
    )
    report.say("""
        **Which part of a score transfers?** These are means over the autoencoders. We picked the rows after seeing the
        test results, so they explain the outcome and select nothing.
        """)


def show_straightening(study: Study) -> None:
    others = pd.concat([study.transfer, study.natural])
    datasets = {study.dataset: study.main} | dict(list(others.groupby("dataset", sort=False)))
    table = pd.DataFrame({name: compute_selected_aurocs(rows) for name, rows in datasets.items()})
    table = table.reindex(["gradients", "straightened"])
    report.table(table.rename(index=format_model).rename_axis(columns="mean AUROC"), missing="not run")


def show_targets(study: Study) -> None:
    if targets := list_targets(study):
        report.targets(targets)
    else:
        report.say("Not run: the published figures are for all ten classes of `mnist` or `cifar10`.")
