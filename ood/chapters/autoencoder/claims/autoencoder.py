"""The `autoencoder` chapter's findings: claims A1 to A4 of Denouden et al. (2018), and each section's answer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from ood.chapters.autoencoder.claims.denouden import pivot_by_method, read_published_tables
from ood.experiments.scoring_cost import measure_scoring_cost
from ood.report import Claim, Finding, format_list, format_provenance, judge_conditions, mark_untested
from ood.sweep.records import Tables

MIN_CLASSES = 5
TIE = 0.002  # of AUROC: less than a change of seed moves it
GRID_NEEDS = f"{MIN_CLASSES} known classes, and bottlenecks below 8, from 8 to 64, and above 64"


class Study:
    """The sweep's tables, divided into the main grid and the side studies. `main` holds the grid's parameters."""

    def __init__(self, tables: Tables, main: dict[str, Any], focus: int, long_jobs: Sequence[dict]) -> None:
        self.tables, self.main, self.focus = tables, main, focus
        results = tables["results"]
        self.dense = results[results.architecture == "dense"]
        convolutional = results.drop(self.dense.index)
        is_main = (convolutional.max_epochs == main["max_epochs"]) & (
            convolutional.patience == main["patience"]
        )
        self.every_seed = convolutional[is_main]
        self.grid = self.every_seed[self.every_seed.seed.isin(main["seed"])]
        keys = ["digit", "bottleneck", "seed", "max_epochs", "patience"]
        self.long = convolutional.merge(pd.DataFrame(long_jobs, columns=keys).drop_duplicates())
        self.auroc, self.bottlenecks = pivot_by_method(self.grid), sorted(main["bottleneck"])
        self.n_train, self.source = round(self.grid.n_train.mean()), format_provenance(results)

        published = read_published_tables()  # shown wherever a setting is one of the paper's
        is_shared = published.digit.isin(main["digit"]) & published.bottleneck.isin(self.bottlenecks)
        self.published = published[is_shared & (main["dataset"] in ("mnist", "mnist5k"))]
        self.published_auroc = pivot_by_method(self.published).reindex(columns=["reconstruction", "hybrid"])

    @cached_property
    def cost(self) -> pd.DataFrame:
        return measure_scoring_cost(self.bottlenecks, self.n_train)

    def compute_selected_auroc(self, method: str) -> float:
        """Return the mean test AUROC of `method`, at each digit's best bottleneck on validation data."""
        return self.auroc.loc[select_bottlenecks(self.grid, method, "validation_auroc"), method].mean()

    def count_wins(self, method: str, baseline: str) -> int:
        return int((self.auroc[method] > self.auroc[baseline]).sum())


def select_bottlenecks(results: pd.DataFrame, method: str, metric: str = "auroc") -> list[tuple[int, int]]:
    """Return (digit, its best bottleneck) for each digit. A tie goes to the narrowest."""
    return pivot_by_method(results, metric)[method].groupby("digit").idxmax().tolist()


def check_unknown_reconstruction(study: Study) -> Finding:
    if study.dense.digit.nunique() < MIN_CLASSES:
        return mark_untested(f"both networks, on {MIN_CLASSES} known classes or more")
    convolutional = study.grid[study.grid.bottleneck == study.focus]
    fractions = [pivot_by_method(rows, "below_known_median") for rows in (convolutional, study.dense)]
    counts, squared_counts = (
        [int((table[method] >= 0.01).sum()) for table in fractions]
        for method in ("reconstruction", "squared_error")
    )
    digit_count = len(fractions[1])
    evidence = (
        f"On average {fractions[0].reconstruction.mean():.1%} of unknown images beat the median known one with the "
        f"paper's network, and {fractions[1].reconstruction.mean():.1%} with a dense one. The share reaches 1% for "
        f"{format_list(counts)} of the {digit_count} digits (by squared error, {format_list(squared_counts)})."
    )
    return judge_conditions(*(2 * count >= digit_count for count in counts)), evidence


def check_hybrid_gain(study: Study) -> Finding:
    if not _is_grid_complete(study.grid):
        return mark_untested(GRID_NEEDS)
    auroc = pivot_by_method(study.grid)
    gain = auroc.hybrid - auroc.reconstruction
    evidence = (
        f"It wins in {(gain > 0).sum()} of {len(gain)} settings, and the mean AUROC goes from "
        f"{auroc.reconstruction.mean():.3f} to {auroc.hybrid.mean():.3f}."
    )
    return judge_conditions((gain > 0).mean() > 0.5, gain.mean() > 0), evidence


def check_best_bottleneck(study: Study) -> Finding:
    if not _is_grid_complete(study.grid):
        return mark_untested(GRID_NEEDS)
    best, hybrid = select_bottlenecks(study.grid, "hybrid"), pivot_by_method(study.grid).hybrid
    leads = {
        (d, size): hybrid[d, size] - hybrid[d].loc[8:64].max() for d, size in best if not 8 <= size <= 64
    }
    evidence = f"True of {len(best) - len(leads)} of {len(best)} digits."
    if leads:
        exceptions = format_list(f"digit {d} at {size}, by {lead:.4f}" for (d, size), lead in leads.items())
        evidence += f" Ahead outside the range: {exceptions}."
    exception_count = sum(lead >= TIE for lead in leads.values())
    return judge_conditions(exception_count == 0, 2 * exception_count <= len(best)), evidence


def check_scoring_cost(study: Study) -> Finding:
    cost = study.cost.loc[8:64]
    if study.n_train < 1000 or cost.empty:
        return mark_untested("1,000 training images and a bottleneck from 8 to 64")
    speedup, overhead = (cost.latent_knn / cost.latent).min(), (cost.latent / cost.network).max()
    evidence = (
        f"At bottlenecks from 8 to 64, with {study.n_train:,} training images, it is at least {speedup:.0f} times "
        f"as fast as kNN, and adds at most {overhead:.1%} to the network's time."
    )
    return judge_conditions(speedup > 5, overhead < 0.1), evidence


def _is_grid_complete(grid: pd.DataFrame) -> bool:
    sizes = grid.bottleneck
    return (
        grid.digit.nunique() >= MIN_CLASSES
        and sizes.min() < 8
        and sizes.between(8, 64).any()
        and sizes.max() > 64
    )


CLAIMS = [
    Claim(
        "A1",
        "Some unknown digits are reconstructed better than known ones, by dense autoencoders too.",
        "for at least half of the known digits, 1% or more of the unknown images have a lower cross-entropy than "
        "the median known image. It holds if so for both networks at one bottleneck, and in part if for one.",
        check_unknown_reconstruction,
    ),
    Claim(
        "A2",
        "The hybrid score beats reconstruction error in most settings.",
        "its AUROC is higher in more than half of the settings, and higher on average; in part if only one is so.",
        check_hybrid_gain,
    ),
    Claim(
        "A3",
        "Each digit's best bottleneck for the hybrid lies between 8 and 64.",
        f"by test AUROC, as in the paper, counting a lead under {TIE} as a tie. It holds if true of every digit, "
        "and in part if true of half.",
        check_best_bottleneck,
    ),
    Claim(
        "A4",
        "The latent distance costs little beside latent kNN.",
        "at each bottleneck from 8 to 64 it takes under a fifth of kNN's time, and under a tenth of the network's.",
        check_scoring_cost,
    ),
]


def summarise_chapter(study: Study) -> str:
    latent, hybrid = map(study.compute_selected_auroc, ("latent", "hybrid"))
    usually_wins = 2 * study.count_wins("hybrid", "reconstruction") > len(study.auroc)
    text = (
        f"The hybrid {'usually beats' if usually_wins else 'does not usually beat'} the reconstruction error"
    )
    text += (
        ", but at its best bottleneck the latent distance is better alone."
        if usually_wins and latent > hybrid
        else "."
    )
    text += f""" With bottlenecks chosen on validation data, which includes unknown digits, the mean AUROC is
        {study.compute_selected_auroc("reconstruction"):.3f} for the error, **{hybrid:.3f}** for the hybrid and
        **{latent:.3f}** for the latent distance."""
    if usually_wins and 2 * study.count_wins("hybrid", "squared_error") <= len(study.auroc):
        mean = study.auroc.mean()
        text += (
            " The paper's error, a cross-entropy, is also a weak baseline: a plain squared error beats the hybrid at"
            f" least as often as not. Over all bottlenecks they average {mean.squared_error:.3f} and {mean.hybrid:.3f},"
            " respectively."
        )
    return f"**Our answer.** {text} {study.source}"


def describe_hybrid_gain(study: Study) -> str:
    wins, published = study.count_wins("hybrid", "reconstruction"), study.published_auroc
    word = "Yes" if 2 * wins > len(study.auroc) else "Not usually"
    text = f"{word}: it wins in {wins} of {len(study.auroc)} settings"
    if len(published):
        published_wins = (published.hybrid > published.reconstruction).sum()
        text += f", and in the paper's tables in {published_wins} of {len(published)}"
    return f"{text}."


def describe_halves(study: Study) -> str:
    error, latent, hybrid = map(study.compute_selected_auroc, ("reconstruction", "latent", "hybrid"))
    half = "The latent distance" if latent > error else "The reconstruction error"
    effect = (
        "adding the other half makes it worse"
        if max(error, latent) > hybrid
        else "the sum is no worse than it"
    )
    return (
        f"{half} does. With each score at its own validated bottleneck it is the stronger half, and {effect}."
    )


def describe_error_choice(study: Study) -> str:
    mean, wins = study.auroc.mean(), study.count_wins("hybrid", "squared_error")
    if mean.squared_error <= mean.reconstruction:
        return "Here it is: scoring the same networks by squared error is no better on average."
    return (
        f"No: scoring the same networks by squared error is better on average, and the paper's hybrid beats "
        f"that baseline in {wins} of {len(study.auroc)} settings."
    )


def describe_wide_bottlenecks(study: Study) -> str:
    widest = study.bottlenecks[-1]
    rank = study.grid.latent_rank[study.grid.bottleneck == widest].max()
    if rank >= widest or len(study.bottlenecks) < 2 or "hybrid_plain" not in study.auroc:
        return "Not tested: that needs several bottlenecks, and a singular covariance at the widest."
    mean = study.auroc.dropna().groupby("bottleneck").mean().reindex(study.bottlenecks)
    plain_drop = mean.hybrid_plain.max() - mean.hybrid_plain[widest]
    pseudo_drop = mean.hybrid.max() - mean.hybrid[widest]
    if pd.isna(plain_drop):
        return f"Not tested: at a bottleneck of {widest} the covariance has no plain inverse."
    if plain_drop <= 0.01:
        return f"Here it does not: at a bottleneck of {widest} it is within 0.01 of its best AUROC."
    if plain_drop - pseudo_drop < 0.01:
        return f"Not because of the inverse: at a bottleneck of {widest} a pseudo-inverse hardly does better."
    return (
        f"{'Partly' if pseudo_drop > 0.01 else 'Mainly'} because it inverts a singular covariance. At a bottleneck of "
        f"{widest} the hybrid is {plain_drop:.2f} below its best AUROC with a plain inverse, and {pseudo_drop:.2f} "
        "with a pseudo-inverse."
    )


def describe_selection(study: Study) -> str:
    as_published = study.auroc.loc[select_bottlenecks(study.grid, "reconstruction")].mean()
    lead = as_published.hybrid - as_published.reconstruction
    fair_lead = study.compute_selected_auroc("hybrid") - study.compute_selected_auroc("reconstruction")
    direction = "understates" if fair_lead > lead else "overstates"
    effect = "Yes" if abs(fair_lead - lead) < TIE else f"No, it {direction} the gain"
    return (
        f"{effect}: the hybrid's lead over the error is {lead:+z.3f} at bottlenecks chosen as in the paper, and "
        f"{fair_lead:+z.3f} when each score has its own."
    )


def get_repeated_runs(study: Study) -> pd.DataFrame:
    """Return the rows of one bottleneck that was run with several seeds, `focus` if possible. It may be empty."""
    rows = study.every_seed
    rows = rows[rows.groupby(["digit", "bottleneck", "method"]).seed.transform("nunique") > 1]
    return rows[
        rows.bottleneck == (study.focus if study.focus in set(rows.bottleneck) else rows.bottleneck.min())
    ]


def describe_seed_variation(study: Study) -> str:
    if (rows := get_repeated_runs(study)).empty:
        return "Not run: that needs several `seeds`, or `extra_seeds` with `focus` in `bottlenecks`."
    runs = rows.pivot(index=["digit", "seed"], columns="method", values="auroc")
    gain = runs.hybrid - runs.reconstruction
    std = gain.groupby("digit").std().mean()
    return (
        f"{'Less' if std < abs(gain.mean()) else 'More'} than the choice of score does. The hybrid's lead over the "
        f"error averages {gain.mean():+z.3f}, and its standard deviation over seeds is about {std:.3f}."
    )


def describe_dead_networks(study: Study) -> str:
    networks = study.every_seed.drop_duplicates("job")
    if not (networks.live_units <= 1).any():
        return f"In this study those filters survived in all {len(networks)} convolutional networks."
    dead = networks[networks.live_units == 0]
    names = format_list(
        f"digit {row.digit} at {row.bottleneck}, seed {row.seed}" for row in dead.itertuples()
    )
    return (
        f"Of {len(networks)} convolutional networks, {(networks.live_units == 1).sum()} ended with one active filter "
        f"in a layer. With a wholly dead layer: {names}. All are included in every figure."
    )


def compare_schedules(study: Study) -> pd.DataFrame:
    """Return each method's mean AUROC, and the mean epochs, under three training schedules."""
    long, limit = study.long, study.long.max_epochs.max()
    short = study.grid.merge(long[["digit", "bottleneck", "seed"]].drop_duplicates())
    schedules = {
        f"up to {study.main['max_epochs']} epochs, as in the grid": short,
        f"up to {limit}, with early stopping": long[long.patience == study.main["patience"]],
        f"all {limit}": long[long.patience == limit],
    }
    table = pd.DataFrame({name: pivot_by_method(rows).mean() for name, rows in schedules.items()}).T
    return table.assign(epochs=[round(rows.epochs.mean()) for rows in schedules.values()])


def describe_longer_training(study: Study) -> str:
    if study.long.empty:
        return "Not run: that needs `long_digits`, with `focus` in `bottlenecks`."
    table = compare_schedules(study)[["reconstruction", "latent", "hybrid"]]
    first, last = table.iloc[0], table.iloc[-1]
    order = "keep their order" if first.rank().equals(last.rank()) else "change their order"
    return (
        f"With {study.long.max_epochs.max()} epochs the three scores {order}, and none moves by more than "
        f"{(last - first).abs().max():.3f} in AUROC."
    )


def describe_cost(study: Study) -> str:
    cheaper = (study.cost.latent < study.cost.latent_knn).mean()
    extent = "every bottleneck" if cheaper == 1 else f"{cheaper:.0%} of the bottlenecks"
    gain = study.auroc.hybrid_knn.mean() - study.auroc.hybrid.mean()
    return (
        f"The Mahalanobis distance is cheaper than latent kNN at {extent}. Using kNN in the hybrid instead changes "
        f"its mean AUROC by {gain:+z.3f}."
    )
