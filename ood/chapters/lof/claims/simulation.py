"""The `simulation` chapter's findings: claims L1 and L2 of Szyc et al. (2021), and each section's answer."""

from typing import Any

import numpy as np
import pandas as pd

from ood.report import Claim, Finding, format_list, format_provenance, judge_conditions, mark_untested

PAPER_SETTING = "shape == 'spherical' and dimension == 1000 and n_train == 1000"
NEAR_CHANCE = 0.6
GAP = 0.1  # of AUROC: the least that counts as a collapse
TIE = 0.01


class Study:
    """The sweep's results, divided by section. `main` holds the main grid's parameters."""

    def __init__(self, results: pd.DataFrame, main: dict[str, Any], focus: int) -> None:
        self.results, self.source = results, format_provenance(results)
        self.radius, self.n_train, self.focus = main["radius"], main["n_train"], focus
        is_spherical = results["shape"] == "spherical"
        is_main = (results.radius == self.radius) & (results.n_train == self.n_train)
        self.grid = results[is_spherical & is_main]
        self.at_focus = results[is_spherical & (results.dimension == focus)]
        self.by_shape = results[is_main & results.dimension.isin(results.dimension[~is_spherical])]
        self.auroc = self.grid.pivot_table("auroc", "dimension", "method")
        self.dimension = self.auroc.index[
            np.abs(self.auroc.index - self.n_train).argmin()
        ]  # nearest to n_train
        self.critical = self.auroc.loc[self.dimension]


def check_mahalanobis_collapse(study: Study) -> Finding:
    rows = study.results.query(PAPER_SETTING)
    auroc = rows.pivot_table("auroc", "radius", "method")
    if len(auroc) < 3 or auroc.lof.max() <= 0.8:
        return mark_untested(
            "1,000 dimensions, 1,000 points a class and three radii, with LOF above 0.80 at one"
        )
    auroc, inverses = auroc[auroc.lof > 0.8], ["mahalanobis", "mahalanobis_pseudo"]
    first, runs = auroc.iloc[0], rows.pivot_table("auroc", ["radius", "seed"], "method").loc[auroc.index]
    gap = (runs.lof - runs[inverses].max(axis=1)).min()
    evidence = (
        f"At radius {auroc.index[0]:g} LOF has {first.lof:.3f}, the plain inverse {first.mahalanobis:.3f} and the "
        f"pseudo-inverse {first.mahalanobis_pseudo:.3f}. From there on, LOF's smallest lead in any seed is {gap:.2f}. "
        f"A tied covariance has {first.mahalanobis_tied:.3f}, and a shrunk one {first.mahalanobis_shrunk:.3f}."
    )
    return judge_conditions(first[inverses].max() < NEAR_CHANCE, gap >= GAP), evidence


def check_evm_collapse(study: Study) -> Finding:
    if (rows := study.grid.query(PAPER_SETTING)).empty:
        return mark_untested("1,000 dimensions and 1,000 points a class")
    evm, in_logs = (rows.auroc[rows.method == method] for method in ("evm", "evm_log"))
    evidence = (
        f"At radius {study.radius:g} it scores {evm.mean():.3f} as a probability, and {in_logs.mean():.3f} in log "
        f"space ({in_logs.min():.2f} to {in_logs.max():.2f} over seeds)."
    )
    return judge_conditions(evm.mean() < NEAR_CHANCE, in_logs.mean() < NEAR_CHANCE), evidence


CLAIMS = [
    Claim(
        "L1",
        "In 1,000 dimensions Mahalanobis is near chance, and LOF is above 0.80.",
        "the paper gives neither the radius nor the inverse, so we take every radius where LOF is above 0.80, and "
        f"both the plain and the pseudo-inverse. They must average below {NEAR_CHANCE} at the smallest such radius, "
        f"and trail LOF by {GAP} in every seed at all of them; in part if only one is so.",
        check_mahalanobis_collapse,
    ),
    Claim(
        "L2",
        "The extreme value machine is near chance in 1,000 dimensions too.",
        f"its AUROC is below {NEAR_CHANCE} at the main radius, as a probability and in log space; in part if as one.",
        check_evm_collapse,
    ),
]


def _has_collapsed(auroc: pd.Series) -> bool:
    return bool(auroc.mahalanobis_pseudo + GAP < auroc.lof)


def summarise_chapter(study: Study) -> str:
    auroc = study.critical
    is_repaired = _has_collapsed(auroc) and auroc.mahalanobis_shrunk > auroc.lof - TIE
    if is_repaired:
        text = "LOF wins, but only because the covariance is badly estimated."
    else:
        text = (
            "LOF wins clearly." if _has_collapsed(auroc) else "Mahalanobis does not fall far behind LOF here."
        )
    text += f""" With {study.n_train:,} points a class in {study.dimension:,} dimensions, LOF has an AUROC of
        **{auroc.lof:.3f}** and Mahalanobis, with a pseudo-inverse, **{auroc.mahalanobis_pseudo:.3f}**"""
    text += "; shrinking the covariance closes that gap." if is_repaired else "."
    return f"**Our answer.** {text} {_compare_shapes(study)} {study.source}"


def _compare_shapes(study: Study) -> str:
    """Compare shrunk Mahalanobis with LOF on the other shapes, at their highest dimension, and name its worst loss."""
    rows = study.by_shape.query("shape != 'spherical' and dimension == dimension.max()")
    if rows.empty:
        return ""
    auroc = rows.pivot_table("auroc", "shape", "method", sort=False)
    lead = auroc.mahalanobis_shrunk - auroc.lof
    outcomes = {"beats": lead > TIE, "matches": lead.abs() <= TIE, "loses to": lead < -TIE}
    clauses = [
        f"{verb} LOF on {format_list(lead.index[mask])} clusters"
        for verb, mask in outcomes.items()
        if mask.any()
    ]
    dimension = rows.dimension.iloc[0]
    subject = "Shrunk" if dimension == study.dimension else f"In {dimension:,} dimensions, shrunk"
    text = f"{subject} Mahalanobis {', and '.join(clauses)}."
    if lead.min() < -TIE:
        at_chance = "falls to chance, and " * bool(auroc.mahalanobis_shrunk[lead.idxmin()] < NEAR_CHANCE)
        text += f" On {lead.idxmin()} clusters it {at_chance}trails LOF by **{-lead.min():.2f}**."
        if lead.idxmin() == "uneven":
            text += (
                " That is only because it picks the wrong class: given the one with the nearer mean, as LOF is, it"
                " matches LOF in the chapter's live check."
            )
    if lead.get("skewed", 0) < -TIE:
        text += " On skewed clusters in 400 dimensions, the order reverses if the unknown one is shifted the other way."
    return text


def describe_collapse(study: Study) -> str:
    setting = f"with {study.n_train:,} points a class in {study.dimension:,} dimensions"
    if _has_collapsed(study.critical):
        return f"Yes: {setting}, LOF is far ahead of the Mahalanobis distance."
    return f"Not here: {setting}, LOF does not lead the Mahalanobis distance by more than {GAP} in AUROC."


def describe_evm(study: Study) -> str:
    rows = study.grid[(study.grid.dimension == study.dimension) & (study.grid.method == "evm")]
    if rows.distinct_scores.max() > 1:
        return f"In {study.dimension:,} dimensions the EVM gives up to {rows.distinct_scores.max():,} distinct scores."
    return (
        f"In {study.dimension:,} dimensions the EVM gives every test point the same score, whereas the same "
        f"probabilities in log space have an AUROC of {study.critical.evm_log:.3f}."
    )


def describe_estimation(study: Study) -> str:
    auroc = study.critical
    if auroc.true - auroc.mahalanobis_pseudo < GAP:
        return f"Neither fails here: the estimate is within {GAP} in AUROC of the true parameters."
    remainder = auroc.true - auroc.mahalanobis_shrunk
    repair = "recovers nearly all of it" if remainder < TIE else f"leaves a loss of {remainder:.3f}"
    return (
        f"The estimate. In {study.dimension:,} dimensions it costs {auroc.true - auroc.mahalanobis_pseudo:.2f} "
        f"in AUROC against the true parameters, and shrinkage {repair}."
    )


def describe_side_studies(study: Study) -> str:
    sentences, is_universal = [], True
    for varied, fixed, noun in (("radius", "n_train", "radius"), ("n_train", "radius", "training set size")):
        rows = study.at_focus[study.at_focus[fixed] == getattr(study, fixed)]
        if rows[varied].nunique() > 1:
            has_gap = rows.pivot_table("auroc", varied, "method").apply(_has_collapsed, axis=1)
            is_universal &= has_gap.all()
            exceptions = format_list(f"{value:,g}" for value in has_gap.index[~has_gap])
            suffix = f" except {exceptions}" if has_gap.any() and not has_gap.all() else ""
            sentences.append(f"at {'every' if has_gap.any() else 'no'} {noun} tried{suffix}")
    if not sentences:
        return "Not run: that needs `radii` or `train_sizes`, with `focus` in `dimensions`."
    opening = "Yes" if is_universal else "Not everywhere"
    return f"{opening}. LOF leads the pseudo-inverse by over {GAP} in AUROC {', and '.join(sentences)}."


def describe_shapes(study: Study) -> str:
    return _compare_shapes(study) or "Not run: that needs `shapes`, with `shape_dimensions` in `dimensions`."
