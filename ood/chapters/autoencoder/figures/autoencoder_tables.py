"""The tables of the `autoencoder` chapter's study, and its errata."""

import pandas as pd

from ood import plots, report
from ood.chapters.autoencoder.claims.autoencoder import Study, compare_schedules, select_bottlenecks
from ood.chapters.autoencoder.claims.denouden import (
    compute_errata_bounds,
    pivot_by_method,
    read_published_tables,
)
from ood.chapters.autoencoder.labels import COLOURS
from ood.plots import NAMES, UNKNOWN

KEY = ["digit", "bottleneck", "method"]
METHODS = ["reconstruction", "hybrid", "latent", "latent_knn"]
METRICS = {  # our column, and the paper's for the same quantity (see the errata)
    "AUROC": ("auroc", "auroc"),
    "FPR at 95% TPR": ("fpr_at_95_tpr_unknown_positive", "fpr_at_95tpr"),
    "AUPR-out": ("aupr_out", "aupr_in"),
    "AUPR-in": ("aupr_in", "aupr_out"),
}


def show_error_choice(study: Study) -> None:
    mean = study.auroc.mean()
    rows = {
        "cross-entropy, as in the paper": [mean.reconstruction, mean.hybrid],
        "squared error": [mean.squared_error, mean.hybrid_squared],
    }
    table = pd.DataFrame(rows, ["alone", "in the hybrid"]).T
    report.table(table.rename_axis(columns="mean AUROC over the grid"))


def show_table_1(study: Study) -> None:
    selected, methods = select_bottlenecks(study.grid, "reconstruction"), ["reconstruction", "hybrid"]
    published = read_published_tables("table-1")
    published = published[published.digit.isin(study.published.digit)]
    parts = {"ours": study.auroc.loc[selected, methods]}
    if len(published):
        parts["paper"] = pivot_by_method(published)[methods]
    report.table(_join_selections(parts).rename(columns={"reconstruction": "error"}))
    report.say(f"**AUROC at the bottleneck chosen as in the paper.** {study.source}")
    ours = _average_over_seeds(study)
    ours = ours[ours.index.droplevel("method").isin(selected)].droplevel("bottleneck")
    report.table(
        _join_published(ours, published.set_index(["digit", "method"])), "Table 1 with all four metrics"
    )


def show_validated_bottlenecks(study: Study) -> None:
    parts = {
        NAMES[method]: study.auroc[method].loc[select_bottlenecks(study.grid, method, "validation_auroc")]
        for method in METHODS
    }
    table = _join_selections({name: values.to_frame("AUROC") for name, values in parts.items()})
    report.table(table.rename(columns={NAMES["reconstruction"]: "error"}))
    shared = pivot_by_method(study.grid, "validation_auroc").hybrid.groupby("bottleneck").mean().idxmax()
    report.say(f"""
        **AUROC at the bottleneck chosen on validation data.** If one bottleneck must serve every digit, validation
        picks {shared} for the hybrid, which then averages {study.auroc.hybrid[:, shared].mean():.3f}. {study.source}
        """)


def show_every_setting(study: Study) -> None:
    for digit, rows in _average_over_seeds(study).groupby("digit"):
        reference = f" (the paper's Table {digit + 2})" if digit in set(study.published.digit) else ""
        table = _join_published(rows, study.published.set_index(KEY)).loc[digit]
        report.table(table, f"Known digit {digit}{reference}")


def show_training_schedules(study: Study) -> None:
    if len(study.long):
        table = compare_schedules(study)[["reconstruction", "latent", "hybrid", "epochs"]]
        report.table(table.rename(columns={"reconstruction": "error"}).rename_axis(columns="AUROC"))
    if paper := report.read_recorded_tables("paper"):
        rows = paper["results"]
        rows = rows[(rows.architecture == "convolutional") & rows.seed.isin(study.main["seed"])]
        auroc = pivot_by_method(rows)[METHODS]
        table = pd.DataFrame({"study": study.auroc.reindex_like(auroc).mean(), "paper": auroc.mean()})
        report.table(table.rename(index=NAMES).rename_axis(index=None))
        source = report.format_provenance(pd.concat([study.grid, rows]))
        report.say(f"**Mean AUROC over the {len(auroc)} settings recorded under both profiles.** {source}")
    elif study.main["max_epochs"] < 500:
        report.say("The whole grid at the paper's 500 epochs: not run.")


def _average_over_seeds(study: Study) -> pd.DataFrame:
    return study.grid[study.grid.method.isin(METHODS)].groupby(KEY).mean(numeric_only=True)


def _join_selections(parts: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Join tables indexed by (digit, bottleneck) on the digit, bottlenecks last, and append a row of means."""
    by_digit = {
        name: part.reset_index("bottleneck").astype({"bottleneck": object}) for name, part in parts.items()
    }
    table = pd.concat(by_digit, axis=1).swaplevel(axis=1).rename_axis(columns=[None, None])
    table = table[sorted(table, key=lambda column: (column[0] == "bottleneck", column[0] == "hybrid"))]
    means = table.select_dtypes("float").mean().to_frame("mean").T
    return pd.concat([table, means]).rename_axis(columns=[None, "digit"])


def _join_published(ours: pd.DataFrame, published: pd.DataFrame) -> pd.DataFrame:
    """Return all four metrics, with the paper's value beside each of ours."""
    columns = {}
    for heading, (our_column, published_column) in METRICS.items():
        columns[heading, "ours"] = ours[our_column]
        if heading == "AUROC":
            low, high = (ours[bound].map("{:.3f}".format) for bound in ("auroc_low", "auroc_high"))
            columns[heading, "95% interval"] = low + "–" + high
        label = "paper†" if heading == "AUPR-in" else "paper"
        columns[heading, label] = published[published_column].reindex(ours.index)
    return pd.DataFrame(columns).rename(index=NAMES)


def show_errata(study: Study) -> None:
    rows = compute_errata_bounds()
    headings = {
        "aupr_in": '"AUPR (in)"',
        "aupr_out": '"AUPR (out)"',
        "auroc": "AUROC",
        "fpr_at_95tpr": "FPR at 95% TPR",
    }
    panels = [
        ("auroc", "aupr_in", "max_aupr_in", "(a) Above an upper bound"),
        ("auroc", "aupr_out", "min_aupr", "(b) Near a lower bound"),
        ("fpr_at_95tpr", "aupr_in", "max_aupr_out", "(c) Above, at high FPRs"),
    ]
    figure, axes = plots.create_panels(1, 3, height=3.2)
    for ax, (x, y, bound, title) in zip(axes, panels, strict=True):
        ax.scatter(rows[x], rows[y], s=14, facecolors="none", edgecolors=UNKNOWN, lw=0.5, label="printed")
        ax.scatter(rows[x], rows[bound], s=5, color=COLOURS["reconstruction"], label="bound")
        ax.set(xlabel=f"printed {headings[x]}", ylabel=f"printed {headings[y]}", title=title)
    axes[2].set(xlim=(0.9, 1.003), ylim=(0.96, 0.992))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, markerscale=2)
    accurate = rows[rows.auroc >= 0.95]
    plots.show(
        figure,
        f"""**The paper's {len(rows)} rows against three bounds.** (a) The most that the known digit's AUPR can be,
        given the AUROC: {(rows.aupr_in > rows.max_aupr_in).sum()} rows exceed it. (b) The least that it can be: every
        row with an AUROC of 0.95 or more is within {(accurate.aupr_out - accurate.min_aupr).abs().max():.3f} of it.
        (c) The most that the unknown digits' AUPR can be if the FPR takes the known digit as positive:
        {(rows.aupr_in > rows.max_aupr_out).sum()} rows exceed it, by up to
        {(rows.aupr_in - rows.max_aupr_out).max():.3f}. Only the highest FPRs are shown.""",
        alt="Three scatter plots of the paper's printed metrics beside mathematical bounds on them.",
    )
    if len(study.published):
        ours, printed = _average_over_seeds(study), study.published.set_index(KEY).fpr_at_95tpr
        readings = ours.fpr_at_95_tpr_unknown_positive, 1 - ours.tnr_at_95_tpr
        gaps = [(fpr - printed).abs().mean() for fpr in readings]
        report.say(f"""
            Our own FPRs differ from the paper's by {gaps[0]:.2f} on average with the unknown digits as positive, and
            by {gaps[1]:.2f} with the known one.
            """)
