"""The figures and tables of `layer_ensembles` that show the method and test the paper."""

import math

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ood import plots, report
from ood.chapters.lof import labels
from ood.chapters.lof.claims.szyc import LOFS, MATCH, format_lead, read_published_tables, summarise_metrics
from ood.chapters.lof.figures.tuning import plot_tuning_protocols
from ood.chapters.lof.networks import (
    SET_NAMES,
    format_set,
    rank_unknown_sets,
    select_main_network,
)
from ood.models.backbone import Backbone
from ood.sweep.tables import Tables

NAMES = labels.ENSEMBLES | {"mahalanobis_pseudo": "Lee et al., unperturbed"}
CURVE_NAMES = NAMES | {"mahalanobis_pseudo": "Mahalanobis"}
PAPER_METHODS = ["mahalanobis", *LOFS]
ENSEMBLES = ["mahalanobis_pseudo", "mahalanobis_normalised", *LOFS, "knn"]
PIPELINES = {  # an asterisk marks a step that is tuned on unknown images
    "Lee et al.": ["image,\nperturbed by ε*", "five taps", "Mahalanobis\nat each", "weighted\nsum*"],
    "LOF": ["image", "five taps", "Euclidean LOF\nat each", "weighted\nsum*"],
    "LOF_D": ["image", "five taps and\nthe predicted class", "cosine LOF\nin that class", "weighted\nsum*"],
    "sLOF, sLOF_D": ["image", "the last tap", "LOF or\nLOF_D"],
}
ABLATIONS = {
    "lof": "LOF",
    "lof_per_class": "LOF, per class",
    "lof_cosine": "LOF, cosine",
    "lof_d": "LOF, both (LOF_D)",
    "mahalanobis_pseudo": "Mahalanobis",
    "mahalanobis_shrunk": "Mahalanobis, shrunk",
    "mahalanobis_normalised": "Mahalanobis, shrunk and normalised",
    "knn": "kNN, cosine",
}


def create_set_panels(
    rows: pd.DataFrame, height: float, sharey: bool = True
) -> tuple[Figure, dict[str, Axes]]:
    """Return a figure with a panel for each unknown set in `rows`, and the axes by set."""
    names = rows.unknown.unique()
    column_count = min(2, len(names))
    row_count = math.ceil(len(names) / column_count)
    figure, axes = plots.create_panels(row_count, column_count, height * row_count, sharey)
    for unused in axes[len(names) :]:
        unused.remove()
    panels = dict(zip(names, axes, strict=False))
    for name, panel in panels.items():
        panel.set_title(f"against {SET_NAMES.get(name, name)}")
    return figure, panels


def show_feature_maps(backbone: Backbone, images: np.ndarray, is_known: np.ndarray) -> None:
    """Show a known and an unknown image, each beside its mean feature map at every tap."""
    images = images[[is_known.argmax(), is_known.argmin()]]
    layers, _ = backbone.tap(
        next(backbone.batches(images)), lambda maps, index: maps.numpy(force=True).copy()
    )
    titles = ["input", *(f"tap {index}: {maps.shape[1]} maps" for index, maps in enumerate(layers, 1))]
    figure, axes = plots.create_panels(2, len(titles), height=3.1)
    for row, label in enumerate(("known", "unknown")):
        maps = [images[row, :, :, 0], *(layer[row].mean(0) for layer in layers)]
        scaled = [each / each.max() for each in maps]
        plots.plot_images(axes[row * len(titles) :], scaled, [] if row else titles, label)
    plots.show(
        figure,
        """**The mean map at each tap;** dark is active. Early taps have a few large maps, which respond to strokes.
        Late ones have many small maps, which respond to classes. *Live, on the embedded digits.*""",
        alt="A known and an unknown digit, each followed by its mean feature map at five ever coarser layers.",
    )


def show_tap_scores(scores: np.ndarray, is_known: np.ndarray) -> None:
    """Show the distributions of known and unknown `scores` at each tap."""
    figure, axes = plots.create_panels(1, scores.shape[1], height=2.3)
    for index, (panel, column) in enumerate(zip(axes, np.log10(scores).T, strict=True), 1):
        plots.plot_score_histograms(panel, column[is_known], column[~is_known])
        panel.set(title=f"tap {index}", yticks=[])
    axes[0].set_ylabel("fraction of images")
    figure.supxlabel("log₁₀ of the squared Mahalanobis distance", size="medium")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    plots.show(
        figure,
        """**Each tap's distances.** The less the two histograms overlap, the better that tap detects the unknown
        digits. The scales differ, so a sum must weight them. *Live, on the embedded digits.*""",
        alt="Five pairs of histograms of the Mahalanobis distance, for known and unknown digits at each tap.",
    )


def show_pipelines() -> None:
    """Show the steps of each method."""
    figure, panels = plots.create_panels(1, len(PIPELINES), height=3.4)
    for axes, (name, steps) in zip(panels, PIPELINES.items(), strict=True):
        plots.plot_steps(axes, name, [*steps, "score"], row_count=5)
    plots.show(
        figure,
        "**The methods that the paper compares.** Steps with a star are tuned on unknown images.",
        alt="Four flow charts that lead from an image to a score, with the tuned steps starred.",
    )


def show_tuning(tables: Tables) -> None:
    """Show the chapter's headline figure: each method's AUROC under each tuning protocol."""
    results = select_main_network(tables)["results"]
    first, published = results.iloc[0], _select_published(results)
    tuned = results[results.method.isin(PAPER_METHODS)].pivot_table(
        "auroc", ["method", "unknown"], "tuned_on"
    )
    loss = tuned.target - tuned.drop(columns="target").max(axis=1)
    report.say(f"""
        **Tuning on the target {"flatters the ensembles" if loss.mean() > MATCH else "gains little here"}.** With
        their best alternative, the paper's three methods lose up to {max(0, loss.max()):.2f} in AUROC. The main network
        ({first.network}) learns from {first.n_train:,} images of {format_set(first.known)}, to a test accuracy of
        {results.accuracy.mean():.1%}. Each test set gives {first.n_tune:,} images to tune on
        and {first.n_test:,} to score.
        """)
    shown = ["mahalanobis", *ENSEMBLES, "odin", "max_softmax", "energy", *labels.get_own_methods(results)]
    methods = {name: NAMES.get(name, name) for name in shown}
    figure, panels = create_set_panels(results, 4.6)
    for name, axes in panels.items():
        values = published[published.unknown == name].set_index("method").auroc
        plot_tuning_protocols(axes, results[results.unknown == name], methods, values)
    plots.show(
        figure,
        f"""**Each method under three kinds of tuning,** with {format_set(first.known)} known
        ({first.network}; {report.format_seed_count(results.seed.nunique())}).
        Only the triangles need no unknown images. Each seed has a
        marker, and a bar spans their 95% intervals. The panels' scales differ. {report.format_provenance(results)}""",
        alt="AUROC of nine methods on each unknown set, when tuned on that set, on another one, or not at all.",
        headline=True,
    )


def show_networks(tables: Tables) -> None:
    """Tabulate the paper's methods and two baselines on every network, beside the paper's Table 1."""
    results, main = tables["results"], select_main_network(tables)["results"]
    hard, published = rank_unknown_sets(main)[0], _select_published(main)
    own = labels.get_own_methods(results)
    baselines = {"max_softmax": "softmax", "smahalanobis_normalised": "last tap, normalised"}
    baselines |= {f"s{name}": f"{name}, last tap" for name in own}
    names = (
        {name: NAMES[name] for name in PAPER_METHODS} | baselines | {name: f"{name}, tuned" for name in own}
    )
    rows = results[
        (results.method.isin([*PAPER_METHODS, *own]) & (results.tuned_on == "target"))
        | results.method.isin(baselines)
    ]
    rows = pd.concat([rows, published.assign(network="the paper's ResNet-101")])
    aurocs = rows.pivot_table("auroc", ["unknown", "network"], "method", sort=False)[list(names)]

    ours = aurocs.loc[hard].dropna()
    leads, wins = ours.lof_d - ours.mahalanobis, ours.max_softmax > ours[PAPER_METHODS].max(axis=1)
    if len(ours) > 1:
        report.say(f"""
            **LOF_D's lead {"depends on the network" if np.ptp(leads) > 2 * MATCH else "is alike on all networks"}.**
            Against {format_set(hard)} it ranges from {leads.min():+z.3f} ({leads.idxmin()}) to {leads.max():+z.3f}
            ({leads.idxmax()}). There the maximum softmax beats all three of the paper's methods on {wins.sum()} of our
            {len(wins)} networks.
            """)
    for name in main.unknown.unique():
        table = aurocs.loc[name].rename(columns=names)
        report.table(table.rename_axis(index=None, columns=f"AUROC against {SET_NAMES.get(name, name)}"))
    notes = "The first three columns are tuned on the target; the next two use no unknown images."
    if len(published):
        if not (results.is_standard & (results.backbone == "resnet101")).any():
            notes += " Our own ResNet-101 with the standard recipe: not run."
        if "outside ResNet-56" not in set(results.network):
            notes += " These ensembles on the outside ResNet-56: not run."
    report.say(f"{notes} {report.format_provenance(results)}")

    sizes = results.groupby("network", sort=False).agg(
        seeds=("seed", "nunique"), accuracy=("accuracy", "mean")
    )
    report.table(sizes.rename_axis(None), "Each network's seeds and test accuracy")
    compared = rows[rows.network.isin([main.network.iloc[0], "the paper's ResNet-101"])]
    for title, part in compared.groupby(compared.network == main.network.iloc[0], sort=False):
        table = summarise_metrics(part.dropna(axis=1, how="all"), ["unknown", "method"])
        table = table.sort_index().rename(index=names)
        report.table(table, f"The four metrics of Table 1: {'our main network' if title else 'as published'}")
    rivals = (
        main[main.method.isin([*ENSEMBLES[1:], *own])]
        .groupby(["unknown", "method", "tuned_on"])
        .apply(format_lead)
    )
    report.table(
        rivals.rename(index=NAMES).unstack().rename_axis(columns="tuned on"),
        "The lead over Lee et al. under the same tuning, with paired 95% intervals",
    )


def show_layers(tables: Tables) -> None:
    """Show the AUROC of each tap alone, and the tuned weights."""
    main = select_main_network(tables)
    rows, results = main["layers"], main["results"]
    own = labels.get_own_methods(results)
    best = rows.query("method == 'lof_d'").pivot_table("auroc", "layer", "unknown", sort=False).idxmax()
    taps = report.format_list(f"tap {tap} against {format_set(name)}" for name, tap in best.items())
    report.say(
        f"**It depends on the unknown set.** LOF_D does best at {taps}, so one set's weights can fail on another."
        if best.nunique() > 1
        else f"**Here, tap {best.iloc[0]}:** LOF_D does best there against every unknown set."
    )
    figure, panels = create_set_panels(rows, 3.3)
    for name, axes in panels.items():
        _plot_curves(axes, rows[rows.unknown == name], "layer", "auroc", [*ENSEMBLES, *own])
        axes.set(xlabel="tap", ylabel="AUROC", xticks=rows.layer.unique())
    plots.show(
        figure,
        f"**Each tap alone,** from the first convolution to the last stage. {_format_source(results)}",
        alt="AUROC at each of five layers for five scorers, with a panel for each unknown set.",
    )
    tuned = results[results.method.isin([*PAPER_METHODS, *own]) & (results.tuned_on == "target")]
    tuned = tuned.set_index(["unknown", "seed", "method"]).sort_index().rename(index=NAMES, level="method")
    weights = tuned.weights.str.split(expand=True).astype(float).rename(columns=lambda index: f"w{index + 1}")
    report.table(weights.assign(ε=tuned.epsilon.dropna().map("{:g}".format)), "The tuned weights and ε")


def show_ablation(tables: Tables) -> None:
    """Tabulate the two changes that turn LOF into LOF_D, beside the other scorers of normalised features."""
    results = select_main_network(tables)["results"]
    hard = rank_unknown_sets(results)[0]
    aurocs = results[results.unknown == hard].pivot_table("auroc", "method", "tuned_on")
    tuned = aurocs.target
    cosine, per_class = tuned.lof_cosine - tuned.lof, tuned.lof_per_class - tuned.lof
    cause = "Mostly the cosine" if cosine > per_class else "Mostly the model for each class"
    report.say(f"""
        **{cause if tuned.lof_d - tuned.lof > MATCH else "Here LOF_D gains nothing over LOF"}.** Against
        {format_set(hard)}, the cosine alone changes LOF's AUROC by {cosine:+z.3f}, and a model for each class by
        {per_class:+z.3f}. Normalising the features changes that of Mahalanobis by
        {tuned.mahalanobis_normalised - tuned.mahalanobis_shrunk:+z.3f}.
        """)
    methods = [*ABLATIONS, *labels.get_own_methods(results)]
    last_tap = aurocs.none[[f"s{name}" for name in methods]].to_numpy()
    table = tuned[methods].to_frame("tuned ensemble").assign(**{"last tap alone": last_tap})
    report.table(table.rename(index=ABLATIONS).rename_axis(index=None, columns="AUROC"))


def show_perturbation(tables: Tables) -> None:
    """Show the change in each tuned ensemble's AUROC against epsilon."""
    main = select_main_network(tables)
    rows, own = main["epsilons"], labels.get_own_methods(main["results"])
    methods = ["mahalanobis_pseudo", *LOFS]
    by_set = rows.pivot_table("lead", ["unknown", "epsilon"], "method")[methods].groupby("unknown").max()
    gains = by_set.max()
    additions = report.format_list(
        f"{gain:z.3f} against {format_set(name)}" for name, gain in by_set.mahalanobis_pseudo.items()
    )
    report.say(f"""
        **Perturbation helps {CURVE_NAMES[gains.idxmax()] + " most" if gains.max() > MATCH else "no method here"}.**
        To the AUROC of Mahalanobis, the best ε adds {additions}. To that of LOF or LOF_D it adds
        {gains[LOFS].max():.3f} at most. The best of several noisy gains is optimistic;
        the verdict on L5 corrects for that.
        """)
    figure, panels = create_set_panels(rows, 3)
    for name, axes in panels.items():
        _plot_curves(axes, rows[rows.unknown == name], "epsilon", "lead", [*methods, *own])
        axes.axhline(0, color="grey", linewidth=0.8)
        axes.set(xlabel="ε, for pixels from 0 to 1", ylabel="change in AUROC")
    plots.show(
        figure,
        f"""**What perturbation adds to each tuned ensemble,** on the images that select ε. Above the grey line, it
        helps. {_format_source(main["results"])}""",
        alt="The change in AUROC against the size of the perturbation for three ensembles, on each unknown set.",
    )


def show_neighbour_counts(tables: Tables) -> None:
    """Show the tuned AUROC of LOF and LOF_D against k."""
    main = select_main_network(tables)
    rows = main["neighbours"].query("tuned_on == 'target'")
    own, tuned = labels.get_own_methods(main["results"]), main["results"].query("tuned_on == 'target'")
    rows = pd.concat([rows, tuned[tuned.method.isin(own)].merge(rows[["k"]].drop_duplicates(), "cross")])
    note = "Your own scorers do not follow this k, so they are flat. " if own else ""
    figure, panels = create_set_panels(rows, 3, sharey=False)
    for name, axes in panels.items():
        _plot_curves(axes, rows[rows.unknown == name], "k", "auroc", [*LOFS, *own])
        plots.set_log2_axis(axes, sorted(rows.k.unique()), "neighbours, k")
        axes.set_ylabel("AUROC")
    plots.show(
        figure,
        f"""**The tuned ensembles against k.** A flat line would mean that k does not matter. The panels' scales
        differ. {note}{_format_source(main["results"])}""",
        alt="AUROC against the number of neighbours for LOF and LOF_D, on each unknown set.",
    )


def _select_published(results: pd.DataFrame) -> pd.DataFrame:
    published = read_published_tables()
    is_cifar = (results.known == "cifar10").all()
    return published[(published.in_dist == "CIFAR-10") & published.unknown.isin(results.unknown) & is_cifar]


def _format_source(results: pd.DataFrame) -> str:
    bands = "Bands span the seeds. " if results.seed.nunique() > 1 else ""
    return f"{bands}{report.format_provenance(results)}"


def _plot_curves(axes: Axes, rows: pd.DataFrame, x: str, y: str, methods: list[str]) -> None:
    """Draw each method's mean over seeds, in a band from the minimum to the maximum."""
    for method, colour in labels.get_colours(methods).items():
        marker = "s" if method.startswith("mahalanobis") else "o"
        style = {"color": colour, "marker": marker, "markersize": 5, "mew": 0}
        selected = rows[rows.method == method]
        sns.lineplot(
            selected,
            x=x,
            y=y,
            errorbar=("pi", 100),
            ax=axes,
            label=CURVE_NAMES.get(method, method),
            legend=False,
            **style,
        )
    if not axes.figure.legends:
        axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
