"""The figures and tables of the `simulation` chapter."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import norm

from ood import plots, report
from ood.chapters.lof.claims.simulation import TIE, Study
from ood.chapters.lof.labels import COLOURS, get_colours, get_own_methods
from ood.data.clusters import Clusters
from ood.experiments.own_scorers import score_live_points
from ood.metrics import METRIC_LABELS, evaluate
from ood.plots import KNOWN, NAMES, UNKNOWN
from ood.scorers import LOF, Mahalanobis

type Score = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (training points, new points) -> scores

ESTIMATES = ["mahalanobis", "mahalanobis_pseudo", "mahalanobis_tied", "mahalanobis_shrunk", "lof", "true"]
PRACTICAL = ["mahalanobis_pseudo", "mahalanobis_tied", "mahalanobis_shrunk", "lof", "knn"]
LINE_STYLES = {"true": ":", "mahalanobis_pseudo": "--"}  # the pseudo-inverse often equals the plain one


def show_mahalanobis(score: Score) -> None:
    """Draw two points that are equally far from the mean of a correlated sample, and their scores."""
    rng = np.random.default_rng(0)
    train = rng.multivariate_normal([0, 0], [[2, 1.2], [1.2, 1]], 200)
    probes = train.mean(0) + np.array([[2, 1.3], [-1.3, 2]])
    figure, (ax,) = plots.create_panels(height=3.6)
    _plot_level_sets(ax, train, probes, score, [1, 2, 3, 4, 5], COLOURS["mahalanobis"])
    for probe in probes:
        ax.plot(*np.column_stack([train.mean(0), probe]), color=UNKNOWN, linewidth=1)
    plots.show(
        figure,
        """**The Mahalanobis distance, in two dimensions.** A and B are equally far from the mean. But A lies along the
        direction in which the data varies, and B across it. *Live, on simulated points.*""",
        alt="A correlated cluster with elliptical contours. Two equidistant points have different scores.",
    )


def show_lof(score: Score) -> None:
    """Draw a point beside a dense cluster and one in a sparse cluster, each with its 20 nearest neighbours."""
    rng = np.random.default_rng(0)
    train = np.vstack([rng.normal([-3.5, 0], 0.2, (100, 2)), rng.normal([2, 0], 1.2, (100, 2))])
    probes = np.array([[3.4, 1.4], [-3.5, 1.2]])
    figure, (ax,) = plots.create_panels(height=3.9)
    _plot_level_sets(ax, train, probes, score, [2], COLOURS["lof"])
    for probe in probes:
        for neighbour in train[np.argsort(np.linalg.norm(train - probe, axis=1))[:20]]:
            ax.plot(*np.column_stack([probe, neighbour]), color=UNKNOWN, linewidth=0.4)
    plots.show(
        figure,
        """**LOF, in two dimensions.** Lines join A and B to their 20 nearest neighbours, and are of similar lengths.
        But A's neighbours are just as far from each other, so A is ordinary. B's are packed tightly, so B is an
        outlier. The contour LOF = 2 fits each cluster's own scale. *Live, on simulated points.*""",
        alt="A dense and a sparse cluster with contours of LOF. A point near the dense one has the higher score.",
    )


def _plot_level_sets(
    ax: Axes, train: np.ndarray, probes: np.ndarray, score: Score, levels: list, colour: str
) -> None:
    xs, ys = np.meshgrid(np.linspace(-6, 6, 160), np.linspace(-3.2, 3.2, 90))
    scores = score(train, np.column_stack([xs.ravel(), ys.ravel()])).reshape(xs.shape)
    ax.clabel(ax.contour(xs, ys, scores, levels, colors=colour, linewidths=1), fmt="%g")
    ax.scatter(train[:, 0], train[:, 1], s=9, color=KNOWN)
    ax.scatter(probes[:, 0], probes[:, 1], s=30, color=UNKNOWN, zorder=3)
    box = {"boxstyle": "round", "fc": "white", "ec": "grey"}
    for name, probe, value in zip("AB", probes, score(train, probes), strict=True):
        ax.annotate(f"{name}: {value:.1f}", probe, (6, 9), textcoords="offset points", bbox=box)
    ax.set(aspect="equal", xlabel="first feature", ylabel="second feature", xlim=(-6, 6), ylim=(-3.2, 3.2))


def show_eigenvalues() -> None:
    rng = np.random.default_rng(0)
    figure, (left, right) = plots.create_panels(1, 2)
    for dimension, colour in {20: KNOWN, 200: "#0072B2", 390: UNKNOWN}.items():
        variances = np.linalg.eigvalsh(np.cov(rng.normal(size=(400, dimension)).T, bias=True))
        fractions = np.arange(dimension + 1) / dimension
        contributions = np.cumsum([0, *(1 / variances)]) / np.sum(1 / variances)
        left.plot(fractions[1:], variances, color=colour, label=f"d = {dimension}")
        right.plot(fractions, contributions, color=colour)
    left.axhline(1, color="grey", linestyle=":", label="the true value")
    right.plot([0, 1], [0, 1], ":", color="grey")
    left.set(yscale="log", xlabel="share of directions, narrowest first", ylabel="estimated variance")
    right.set(xlabel="share of directions, narrowest first", ylabel="share of the squared distance")
    left.yaxis.set_major_formatter("{x:g}")
    left.legend()
    plots.show(
        figure,
        f"""**Sampling error in a covariance from 400 points.** First its eigenvalues, then their expected parts in a
        new point's squared distance. At d = 390, just {np.searchsorted(contributions, 0.5)} directions supply half
        of it. *Live, on simulated points.*""",
        alt="Estimated variances by direction for three dimensions, and the share of the distance that each supplies.",
    )


def show_dimension_slider(own_scorers: str | None = None) -> None:
    """Show each scorer's histograms by dimension. `own_scorers` is the chapter's parameter `scorers`."""

    def draw_frame(dimension: int) -> Figure:
        clusters, rng = Clusters(dimension, radius=7), np.random.default_rng(dimension)
        train, known, unknown = (clusters.sample(cluster, 400, rng) for cluster in (0, 0, 2))
        scorers = {
            "mahalanobis": Mahalanobis(false_alarm_rate=None),
            "mahalanobis_shrunk": Mahalanobis(shrink=True, false_alarm_rate=None),
            "lof": LOF(k=20, false_alarm_rate=None),
        }
        test = np.vstack([known, unknown])
        scores = {NAMES[name]: scorer.fit(train).outlier_score(test) for name, scorer in scorers.items()}
        scores |= score_live_points(own_scorers, train, np.zeros(len(train), int), test)
        row_count = math.ceil(len(scores) / 3)
        figure, axes = plots.create_panels(row_count, 3, height=2.7 * row_count, sharey=True)
        for ax in axes[len(scores) :]:
            ax.remove()
        for ax, (name, both) in zip(axes, scores.items(), strict=False):
            known_scores, unknown_scores = np.split(both, 2)
            plots.plot_score_histograms(ax, known_scores, unknown_scores)
            auroc = evaluate(known_scores, unknown_scores)["auroc"]
            ax.set(title=f"{name}:\nAUROC {auroc:.2f}", xlabel="score", ylim=(0, 0.4))
        axes[0].set_ylabel("share of test points")
        axes[2].legend(loc="upper right")
        return figure

    plots.show_slider(
        "Dimensions",
        {str(dimension): draw_frame(dimension) for dimension in (10, 50, 100, 200, 300, 360, 390)},
        """**Slide towards 400, the number of training points.** One known cluster is scored three ways. All three lose
        a little as dimensions are added, but only the plain estimate collapses. Watch its axis too: an ordinary point
        should lie about $\\sqrt{d}$ away. *Live, on simulated points.*""",
        alt="Histograms of known and unknown scores for the plain and the shrunk Mahalanobis distance, and for LOF.",
    )


def _plot_curves(ax: Axes, rows: pd.DataFrame, x: str, methods: list[str], metric: str = "auroc") -> None:
    for method, colour in get_colours([*methods, *get_own_methods(rows)]).items():
        style = LINE_STYLES.get(method, "-")
        plots.plot_mean_and_range(
            ax, rows[rows.method == method], x, metric, colour, NAMES.get(method, method), style
        )
        ax.lines[-1].set_marker(".")
    ax.set(xlabel=x, ylabel=f"{METRIC_LABELS[metric]}, %")


def show_paper_figure(study: Study) -> None:
    figure, axes = plots.create_panels(1, 2, height=3.7)
    for ax, metric in zip(axes, ["tnr_at_95_tpr", "auroc"], strict=True):
        _plot_curves(ax, study.grid, "dimension", ["lof", "mahalanobis", "evm"], metric)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    plots.show(
        figure,
        f"""**Our run of the paper's Figure 2,** with {study.n_train:,} points a class at radius {study.radius:g}. Bands
        span the seeds. The paper's text gives, for 1,000 points in 1,000 dimensions, an AUROC above 80% for LOF and
        about 50% for the other two. {study.source}""",
        alt="TNR and AUROC against dimension for LOF, the Mahalanobis distance and the EVM, with bands over seeds.",
    )


def show_estimators(study: Study) -> None:
    figure, (ax,) = plots.create_panels(height=4.2)
    _plot_curves(ax, study.grid, "dimension", ESTIMATES)
    figure.legend(loc="outside lower center", ncols=3)
    plots.show(
        figure,
        f"""**Four ways to estimate the same Gaussian,** beside LOF and the true parameters. Look at where each has as
        many dimensions as points: {study.n_train:,} for a class, and {2 * study.n_train:,} when tied. A line that you
        cannot see lies under another. {study.source}""",
        alt="AUROC against dimension for four Mahalanobis estimators, LOF and the true parameters.",
        headline=True,
    )
    table = study.auroc[[*ESTIMATES, "knn", "evm", "evm_log", *get_own_methods(study.results)]].rename(
        columns=NAMES
    )
    table["the formula"] = norm.cdf(study.radius**2 / (2 * np.sqrt(table.index + study.radius**2)))
    report.table(_group_mahalanobis_columns(table), "Mean AUROC at every dimension")


def _group_mahalanobis_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with one heading over the forms of Mahalanobis, which makes their columns narrower."""
    prefix = "Mahalanobis, "
    columns = [("Mahalanobis" * name.startswith(prefix), name.removeprefix(prefix)) for name in table]
    return table.set_axis(pd.MultiIndex.from_tuples(columns), axis=1)


def show_side_studies(study: Study) -> None:
    rows = study.at_focus
    panels = {"radius": rows[rows.n_train == study.n_train], "n_train": rows[rows.radius == study.radius]}
    if not (panels := {x: part for x, part in panels.items() if part[x].nunique() > 1}):
        return
    figure, axes = plots.create_panels(1, len(panels), height=3.9, sharey=True)
    for ax, (x, part) in zip(axes, panels.items(), strict=True):
        _plot_curves(ax, part, x, ESTIMATES)
    if "n_train" in panels:
        plots.set_log2_axis(ax, sorted(rows.n_train.unique()), "training points in a class")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    note = "More data can make an unshrunk estimate worse, until there are more points than dimensions."
    plots.show(
        figure,
        f"""**In {study.focus:,} dimensions,** with {study.n_train:,} points a class and radius {study.radius:g}
        unless an axis varies them. {note * ("n_train" in panels)} {study.source}""",
        alt="AUROC against the radius and against the number of training points, for six scorers.",
    )


def _pivot_by_shape(study: Study, statistic: str = "mean") -> pd.DataFrame:
    table = study.by_shape.groupby(["shape", "dimension", "method"]).auroc.agg(statistic).unstack()
    return table.loc[
        study.by_shape["shape"].unique(), [*PRACTICAL, "evm_log", "true", *get_own_methods(study.results)]
    ].rename_axis(columns=None)


def show_shapes(study: Study) -> None:
    if study.by_shape.empty:
        return
    table = _pivot_by_shape(study).rename(
        columns=lambda method: (NAMES.get(method) or method).replace(" ", "\n", 1)
    )
    table.index = [f"{shape}, d = {dimension:,}" for shape, dimension in table.index]
    figure, (ax,) = plots.create_panels(height=1 + 0.27 * len(table))
    plots.plot_heat_map(ax, table, "")
    plots.show(
        figure,
        f"**Mean AUROC in percent, by shape and dimension,** with {study.n_train:,} points a class. {study.source}",
        alt="A heat map of AUROC for seven scorers on each shape of cluster, at each dimension.",
    )
    if study.by_shape.seed.nunique() > 1:
        deviations = _pivot_by_shape(study, "std").rename(columns=NAMES)
        report.table(_group_mahalanobis_columns(deviations), "The standard deviation over seeds")


def show_best_scorers(study: Study) -> None:
    if study.by_shape.empty:
        report.say("Not run: that needs `shapes`.")
        return
    auroc = _pivot_by_shape(study)[[*PRACTICAL, *get_own_methods(study.results)]].rename(
        columns=lambda method: (NAMES.get(method) or method).removeprefix("Mahalanobis, ")
    )
    is_best = auroc.ge(auroc.max(axis=1) - TIE, axis=0)
    if is_best.all().any():
        opening = f"{report.format_list(is_best.columns[is_best.all()])} would serve in every case here."
    else:
        opening = "No scorer is best on every shape."
    report.say(f"{opening[0].upper()}{opening[1:]} These come within {TIE} of the best AUROC:")
    names = is_best.apply(lambda row: ", ".join(row.index[row]), axis=1).unstack(sort=False)
    report.say(
        report.format_markdown_table(["Clusters", *(f"d = {d:,}" for d in names)], [*names.itertuples()])
    )
