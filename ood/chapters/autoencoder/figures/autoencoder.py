"""The figures of the `autoencoder` chapter's study."""

import numpy as np
import pandas as pd
import torch

from ood import plots
from ood.chapters.autoencoder.claims.autoencoder import Study, get_repeated_runs
from ood.chapters.autoencoder.claims.denouden import pivot_by_method
from ood.chapters.autoencoder.figures.hybrid_score import plot_score_plane
from ood.chapters.autoencoder.labels import COLOURS, INVERSES
from ood.device import describe_hardware
from ood.plots import KNOWN, NAMES, UNKNOWN
from ood.report import format_list

OFFSETS = {"reconstruction": -0.26, "latent": 0, "hybrid": 0.26}  # of each method within a group, along x


def show_grid(study: Study) -> None:
    panels = {
        f"Ours: {NAMES[method]}": study.auroc[method] for method in ("reconstruction", "hybrid", "latent")
    }
    if len(study.published):
        panels["The paper: hybrid"] = study.published_auroc.hybrid
    else:
        panels["Ours: latent kNN"] = study.auroc.latent_knn
    figure, axes = plots.create_panels(2, 2, height=1.8 + 0.5 * study.grid.digit.nunique())
    for ax, (title, values) in zip(axes, panels.items(), strict=True):
        plots.plot_heat_map(ax, values.unstack().rename_axis(index="known digit"), title)
    plots.show(
        figure,
        f"""**AUROC in percent for every known digit and bottleneck.** Brighter is better, from 50 up. The first two
        panels show what adding the latent distance does to the reconstruction error; the third is that distance
        by itself. Each model is trained on about {study.n_train:,} images for up to
        {study.main["max_epochs"]} epochs. {study.source}""",
        alt="Four heat maps of AUROC by known digit and bottleneck, for the error, hybrid and latent scores.",
        headline=True,
    )


def show_scores_by_bottleneck(study: Study) -> None:
    figure, (ax,) = plots.create_panels(height=4)
    for method in ("reconstruction", "latent", "latent_knn", "hybrid"):
        ax.plot(
            study.auroc[method].groupby("bottleneck").mean(), ".-", color=COLOURS[method], label=NAMES[method]
        )
        rows = study.every_seed[study.every_seed.method == method]
        by_seed = rows.pivot_table("auroc", "bottleneck", "seed")
        ax.vlines(by_seed.index, by_seed.min(axis=1), by_seed.max(axis=1), color=COLOURS[method], linewidth=4)
    for method, values in study.published_auroc.groupby("bottleneck").mean().items():
        plots.plot_published_values(ax, values.index, values, COLOURS[method], f"paper: {NAMES[method]}")
    plots.set_log2_axis(ax, study.bottlenecks, "bottleneck")
    ax.set_ylabel("mean AUROC over known digits")
    figure.legend(loc="outside lower center", ncols=3)
    plots.show(
        figure,
        f"""**Each score against the bottleneck.** Lines are ours and hollow markers the paper's, which never tabulates
        the latent distance alone. A thick bar spans the seeds, where there are several. {study.source}""",
        alt="Mean AUROC against bottleneck for four scores, with the paper's values as hollow markers.",
    )


def _select_example(study: Study) -> pd.Series:
    """Return a row of the model nearest to that of the paper's Figure 3: the first digit, at bottleneck 16."""
    rows = study.grid[study.grid.digit == study.grid.digit.min()]
    return rows.loc[(rows.bottleneck - 16).abs().idxmin()]


def show_one_digit(study: Study) -> None:
    example, samples = _select_example(study), study.tables["samples"]
    sample = samples[samples.job == example.job]
    fpr = pivot_by_method(study.grid, "fpr_at_95_tpr_unknown_positive").loc[example.digit]
    published = study.published[study.published.digit == example.digit]

    figure, (left, right) = plots.create_panels(1, 2, height=3.7)
    plot_score_plane(left, sample.reconstruction, sample.latent, sample.label == example.digit)
    left.set_title(f"(a) Bottleneck {example.bottleneck}")
    for method, offset in OFFSETS.items():
        right.bar(np.arange(len(fpr)) + offset, fpr[method], 0.26, color=COLOURS[method], label=NAMES[method])
        rows = published[published.method == method]
        positions = fpr.index.get_indexer(rows.bottleneck) + offset
        plots.plot_published_values(right, positions, rows.fpr_at_95tpr, COLOURS[method])
    right.set_xticks(range(len(fpr)), fpr.index, fontsize=8.5)
    right.set(xlabel="bottleneck", ylabel="share of known images flagged", title="(b) False alarms")
    figure.legend(loc="outside lower center", ncols=5)
    plots.show(
        figure,
        f"""**Known digit {example.digit}** (the paper's Figures 3a and 3b). (a) A random sample of test images. Those
        that overlap on one axis may separate on the other. (b) The false alarms that it costs to catch 95% of the
        unknown images; lower is better, and hollow markers are the paper's. {study.source}""",
        alt="A scatter of latent distance against reconstruction error, and bars of false alarms by bottleneck.",
    )


def show_digit_pairs(study: Study) -> None:
    bottleneck = _select_example(study).bottleneck
    models = study.grid[study.grid.bottleneck == bottleneck].drop_duplicates("job")
    pairs = study.tables["classes"].merge(models[["job", "digit"]])
    figure, axes = plots.create_panels(1, 2, height=1.1 + 0.26 * pairs.digit.nunique())
    for ax, method in zip(axes, ("reconstruction", "latent"), strict=True):
        table = pairs.pivot_table(method, "digit", "unknown").rename_axis(
            index="known digit", columns="unknown digit"
        )
        plots.plot_heat_map(ax, table, NAMES[method].capitalize(), lowest=0)
    plots.show(
        figure,
        f"""**AUROC in percent against each unknown digit,** at bottleneck {bottleneck}. Below 50, the unknown digit
        looks more familiar than the known one. The hardest unknown digit for the
        error is {pairs.groupby("unknown").reconstruction.mean().idxmin()}. {study.source}""",
        alt="Two heat maps of AUROC by known and unknown digit, for reconstruction error and for latent distance.",
    )


def show_inverses(study: Study) -> None:
    comparable = study.auroc.dropna()  # an exactly singular matrix has no plain inverse
    means = comparable.groupby("bottleneck").mean()
    figure, axes = plots.create_panels(1, 2, height=3.9, sharey=True)
    for ax, method in zip(axes, ("latent", "hybrid"), strict=True):
        for suffix, (label, colour, style) in INVERSES.items():
            if method + suffix in means:
                marker = "x" if style == "none" else "."
                order = 1 if suffix == "_plain" else 2  # so that the pseudo-inverse shows where they coincide
                ax.plot(
                    means[method + suffix], marker=marker, color=colour, ls=style, label=label, zorder=order
                )
        plots.set_log2_axis(ax, study.bottlenecks, "bottleneck")
        ax.tick_params(labelsize=8.5)
        ax.set_title(NAMES[method].capitalize())
    published = study.published_auroc.hybrid.groupby("bottleneck").mean()
    plots.plot_published_values(axes[1], published.index, published, UNKNOWN, "the paper")
    axes[0].set_ylabel("mean AUROC over known digits")
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside lower center", ncols=3, handlelength=3)
    plots.show(
        figure,
        f"""**The same networks under three inverses,** which coincide for as long as the covariance has full rank. That
        rank is at most {study.grid.latent_rank.max()}. Rounding lets a computer invert even a singular matrix, here
        in {len(comparable)} of {len(study.auroc)} settings. {study.source}""",
        alt="Mean AUROC against bottleneck for the latent distance and the hybrid, with three ways to invert.",
    )


def show_seeds(study: Study) -> None:
    if (runs := get_repeated_runs(study)).empty:
        return
    bottleneck, digits = runs.bottleneck.iloc[0], sorted(runs.digit.unique())
    figure, (ax,) = plots.create_panels()
    for method, offset in OFFSETS.items():
        ours, published = (
            rows[(rows.method == method) & (rows.bottleneck == bottleneck)]
            for rows in (runs, study.published)
        )
        ax.plot(
            ours.digit.map(digits.index) + offset, ours.auroc, ".", color=COLOURS[method], label=NAMES[method]
        )
        plots.plot_published_values(
            ax, published.digit.map(digits.index) + offset, published.auroc, COLOURS[method]
        )
    ax.set_xticks(range(len(digits)), digits)
    ax.set(xlabel="known digit", ylabel="AUROC")
    figure.legend(loc="outside lower center", ncols=3)
    plots.show(
        figure,
        f"**One dot for each seed,** at bottleneck {bottleneck}. Hollow markers are the paper's. {study.source}",
        alt="AUROC of three scores for each known digit, with one dot for each seed.",
    )


def show_learning_curves(study: Study) -> None:
    if study.long.empty:
        return
    limit, curves = study.long.max_epochs.max(), study.tables["curves"]
    curves = curves[
        curves.job.isin(study.long.job[study.long.patience == limit]) & (curves.epoch > limit / 100)
    ]
    figure, (ax,) = plots.create_panels(height=2.8)
    for column, colour in (("validation_loss", KNOWN), ("training_loss", UNKNOWN)):
        lines = ax.plot(curves.pivot_table(column, "epoch", "job"), color=colour, linewidth=1)
        lines[0].set_label(column.replace("_", " "))
    ax.axvline(study.main["max_epochs"], color="grey", linestyle=":", label="where the grid stops")
    ax.set(xlabel="epoch", ylabel="loss")
    ax.legend()
    plots.show(
        figure,
        f"""**Digit {format_list(study.long.digit.unique())} at bottleneck {study.focus}, trained for {limit} epochs.**
        The steep start is left out. {study.source}""",
        alt="Training and validation loss against epoch, with a line where the grid stops training.",
    )


def show_scoring_cost(study: Study) -> None:
    figure, (ax,) = plots.create_panels(height=3.2)
    for part, values in study.cost.items():
        ax.plot(values, ".-", color=COLOURS.get(part, UNKNOWN), label=NAMES.get(part, "the network"))
    plots.set_log2_axis(ax, study.bottlenecks, "bottleneck")
    ax.set(yscale="log", ylabel="microseconds an image")
    ax.yaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside lower center", ncols=3)
    plots.show(
        figure,
        f"""**Scoring time with {study.n_train:,} training images.** Both distances are exact, and timed on random
        vectors of the right size, and the network on digits; each time is the best of three.
        *Live; one thread of {describe_hardware(torch.device("cpu"))}.*""",
        alt="Time for each image against bottleneck, for the network, the latent distance and latent kNN.",
    )
