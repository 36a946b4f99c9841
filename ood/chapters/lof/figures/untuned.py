"""The last-layer baselines beside OpenOOD's, and our best results beside the published ones."""

import pandas as pd

from ood import plots, report
from ood.chapters.lof.claims.untuned import (
    SCORERS,
    list_targets,
    read_openood_results,
    select_finalists,
    select_scorers,
)
from ood.chapters.lof.figures.layer_ensembles import create_set_panels
from ood.chapters.lof.labels import get_own_methods
from ood.chapters.lof.networks import (
    SET_NAMES,
    drop_incomplete_jobs,
    format_set,
    is_standard_except_epochs,
    rank_unknown_sets,
)
from ood.evaluation import METHODS
from ood.experiments.untuned import PROTOTYPE_FRACTION
from ood.sweep.tables import Tables

OPENOOD_GROUPS = {"cifar100": "near", "svhn": "far"}
BASELINES = ["mahalanobis_pseudo", *(name for name in METHODS if name != "mahalanobis"), "knn_1", "sum"]
NETWORK_STYLES = [("o", "#0072B2"), ("s", "#E69F00"), ("^", "#009E73")]


def select_baseline_results(last_layer: pd.DataFrame) -> pd.DataFrame:
    """Return the baselines on the networks with the standard recipe, or else on the first network."""
    rows = last_layer[last_layer.method.isin([*BASELINES, *get_own_methods(last_layer)])]
    rows = rows[rows.is_standard] if rows.is_standard.any() else rows[rows.network == rows.network.iloc[0]]
    return drop_incomplete_jobs(rows)


def select_short_controls(last_layer: pd.DataFrame) -> pd.DataFrame:
    """Return the jobs that have every baseline, and the standard recipe but for their fewer epochs."""
    rows = last_layer[is_standard_except_epochs(last_layer) & ~last_layer.is_standard]
    return rows.groupby("job").filter(lambda job: set(BASELINES) <= set(job.method))


def _describe_seeds(rows: pd.DataFrame) -> str:
    """Return a sentence on the seeds in `rows`, which omit any seed that lacks a scorer."""
    seeds = report.format_seed_count(max(1, rows.groupby("network").seed.nunique().max()))
    return f"Only runs with every scorer are shown ({seeds}), so means over all seeds can differ."


def tabulate_baselines(rows: pd.DataFrame, unknown: str) -> pd.DataFrame:
    """Return the AUROC against `unknown` by method and network, best first, with OpenOOD's where it applies."""
    table = rows[rows.unknown == unknown].pivot_table("auroc", "method", "network", sort=False)
    table = table.loc[(table - table.loc["max_softmax"]).mean(axis=1).sort_values(ascending=False).index]
    if unknown in OPENOOD_GROUPS and (rows.known == "cifar10").all():
        published = (
            read_openood_results()[OPENOOD_GROUPS[unknown]].filter(BASELINES).sort_values(ascending=False)
        )
        table = pd.concat([table, published.rename(f"OpenOOD, {published.name}")], axis=1)
    return table.rename_axis(index=None, columns="AUROC")


def show_baselines(last_layer: pd.DataFrame) -> None:
    """Show every last-layer scorer. `last_layer` is from `collect_last_layer_results`."""
    rows = select_baseline_results(last_layer)
    networks, hard = rows.network.unique(), rank_unknown_sets(rows)[0]
    tables = {name: tabulate_baselines(rows, name) for name in rows.unknown.unique()}
    means = tables[hard][networks].dropna().mean(axis=1)
    names = SCORERS | {name: name for name in get_own_methods(rows)}
    bounds = rows[rows.unknown == hard].groupby(["method", "network"])[["auroc_low", "auroc_high"]].mean()
    is_clear = bounds.auroc_low[means.idxmax()] > bounds.auroc_high["max_softmax"]
    report.say(f"""
        **Against {format_set(hard)}, the best scorer gains {means.max() - means.max_softmax:.3f} on the softmax,
        and the worst loses {means.max_softmax - means.min():.3f}.** They are *{names[means.idxmax()]}* and
        *{names[means.idxmin()]}*, of the {len(means)} scorers that were run on each network of the figure. The best
        one's 95% interval lies above the softmax's on {is_clear.sum()} of {len(networks)} networks. This ranking has
        seen the test images, so it describes them and does not select a method.
        """)
    positions = pd.Series(range(len(tables[hard])), tables[hard].index)
    figure, panels = create_set_panels(rows, 1.5 + 0.24 * len(positions))
    for name, axes in panels.items():
        table = tables[name].reindex(positions.index)
        for network, (marker, colour) in zip(networks, NETWORK_STYLES, strict=False):
            axes.plot(table[network], positions, marker, color=colour, label=network, mew=0, markersize=5.5)
        for column in table.columns.difference(networks):
            plots.plot_published_values(axes, table[column], positions, "grey", "OpenOOD's ResNet-18")
        axes.set_yticks(positions, [names[method] for method in positions.index])
        axes.set(xlabel="AUROC", ylim=(len(positions) - 0.5, -0.5))
        axes.locator_params(axis="x", nbins=5)
        axes.grid(axis="y", color="#EEEEEE")
    figure.legend(*panels[hard].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    missing = [SCORERS[method] for method in BASELINES if method not in set(rows.method)]
    notes = f"Not run on the networks shown: {'; '.join(missing)}. " if missing else ""
    if len(tables[hard].columns) > len(networks):
        notes += """OpenOOD's figures are means over its near sets (CIFAR-100 and Tiny ImageNet) and its far ones (SVHN
        and three more), with tuned hyperparameters, so they compare only roughly. """
    plots.show(
        figure,
        f"""**Last-layer scorers, with their default settings and no unknown images.** {_describe_seeds(rows)} {notes}
        {report.format_provenance(rows)}""",
        alt="AUROC of each last-layer scorer on each network, with a panel for each unknown set.",
    )
    for name, table in tables.items():
        report.table(table.rename(index=SCORERS), f"The numbers against {SET_NAMES.get(name, name)}")


def show_best_results(untuned: Tables, withheld: pd.DataFrame | None) -> None:
    """Set the results that validation selects beside the published ones, and list every candidate."""
    if not untuned:
        report.say("*Not run. It needs the parameter `validation`.*")
        return
    results = drop_incomplete_jobs(untuned["results"])
    selected = select_scorers(results, withheld)
    if targets := list_targets(selected):
        finalists = select_finalists(selected.query("unknown == 'cifar100'"))
        for (name, rows), target in zip(finalists.items(), targets, strict=True):
            report.say(_compare_with_published(name, rows, target, results))
        report.targets(targets)
        report.say(f"""
            We confirmed CSI's figure in its authors' repository, but could not check that of Fort et al. against their
            table. Nor could we check the tables of two other contrastive methods, which may be above CSI
            ([Winkens et al., 2020](https://arxiv.org/abs/2007.05566);
            [Sehwag et al., 2021](https://arxiv.org/abs/2103.12051)).
            Later work may be higher too: OpenOOD's best retrained ResNet-18 has
            {read_openood_results().near["best with retraining"]:.3f} as a mean over CIFAR-100 and Tiny ImageNet.
            """)
    for is_pretrained, rows in selected.groupby(~selected.training.isin(["scratch", "outside"])):
        table = rows.pivot_table("auroc", "network", "unknown", sort=False).rename(columns=SET_NAMES)
        groups = rows.groupby("network")
        table = table.assign(
            validation=groups.validation_auroc.mean(), scorer=groups.method.first().map(SCORERS)
        )
        title = "Tried with pre-training" if is_pretrained else "Tried from scratch"
        report.table(table.rename_axis(index=None, columns=title))
    is_missing = {
        "selection on a network with the standard recipe": not results.is_standard.any(),
        "rotations": not results.rotations.any(),
        "a large pretrained network": withheld is None,
    }
    missing = [name for name, flag in is_missing.items() if flag]
    note = f"Not run: {'; '.join(missing)}. " if missing else ""
    report.say(note + report.format_provenance(results))
    if withheld is not None:
        table = withheld.pivot_table("validation_auroc", "method", ["training", "mirror_average"])
        report.table(
            table.rename(index=SCORERS).rename_axis(index=None), "Validation AUROC on withheld classes"
        )
    for rows in select_finalists(selected).values():
        network = rows.network.iloc[0]
        table = results[results.network == network].pivot_table("auroc", "method", "unknown", sort=False)
        report.table(
            table.rename(index=SCORERS, columns=SET_NAMES).rename_axis(index=None, columns="AUROC"),
            f"Every scorer on {network}",
        )


def _compare_with_published(
    name: str, rows: pd.DataFrame, target: report.Target, results: pd.DataFrame
) -> str:
    published = float(target.best.value) if target.best else float("nan")
    low, high = rows.auroc_low.min(), rows.auroc_high.max()
    relation = "exceeds" if low > published else "falls short of" if high < published else "is level with"
    text = f"**{name.capitalize()}, our selection {relation} the published figure;**"
    text += f" its 95% interval over the test images is {low:.3f} to {high:.3f}."
    if name == "from scratch":
        softmax = results[results.job.isin(rows.job)].query(
            "method == 'max_softmax' and unknown == 'cifar100'"
        )
        text += f" With the maximum softmax, which gave CSI's figure, the same network has {softmax.auroc.mean():.3f}."
    if (rows.training == "fine-tuned").all():
        text += (
            f" The fine-tuning's learning rate comes from a prototype that was scored on "
            f"{PROTOTYPE_FRACTION:.0%} of each test set; on the rest, the AUROC is {rows.auroc_unseen.mean():.4f}."
        )
    return text


def show_baseline_advice(last_layer: pd.DataFrame) -> None:
    """Tabulate every baseline against CIFAR-100 and SVHN beside OpenOOD's figures, for `what_to_use`."""
    rows = pd.concat([select_baseline_results(last_layer), select_short_controls(last_layer)])
    for unknown in OPENOOD_GROUPS:
        table = tabulate_baselines(rows, unknown)
        cells = table.map("{:.3f}".format, na_action="ignore").astype(object)
        cells = cells.fillna(dict.fromkeys(rows.network.unique(), "not run")).rename(index=SCORERS)
        title = f"AUROC against {SET_NAMES[unknown]}"
        report.table(cells.rename_axis(columns=title), folded=title if unknown == "svhn" else "")
    report.say(f"""
        CIFAR-10 is known, and every scorer sees only the last layer, with its default settings. OpenOOD's figures
        are means over several near or far sets, on its own ResNet-18 and with tuned settings, so they
        compare only roughly. {_describe_seeds(rows)} {report.format_provenance(rows)}
        """)
