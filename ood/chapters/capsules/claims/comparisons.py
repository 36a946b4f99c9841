"""Which runs of `capsule_transfer` can be compared, and when a lead counts as clear."""

from typing import NamedTuple

import pandas as pd

from ood.chapters.capsules.runs import (
    MEMO_HEADS,
    Runs,
)

CLAIMED_SPEEDUP = 25
FEW_EXAMPLES = ["50", "100"]


class Study(NamedTuple):
    """The chapter's main grid, its controls, and the recorded runs at the paper's width."""

    main: Runs
    matched: Runs | None = None
    paper_width: Runs | None = None
    rate_control: Runs | None = None  # each network at several learning rates

    @property
    def equal_width_runs(self) -> list[Runs]:
        """The runs that compare networks at one width: the main grid, and any at the paper's width."""
        return [runs for runs in (self.main, self.paper_width) if runs]

    @property
    def all_runs(self) -> list[Runs]:
        """The runs that the verdicts use, in which each network has one learning rate."""
        return [runs for runs in (self.main, self.paper_width, self.matched) if runs]


def is_comparable(runs: Runs, networks: list[str], injections: list[str]) -> bool:
    """Return whether the `networks` have enough runs at the `injections`, and all have one width."""
    widths = runs.results.width[runs.results.network.isin(networks)]
    return runs.has_required_runs(networks, injections) and widths.nunique() == 1


def compute_noise(runs: Runs) -> float:
    """Return the mean change in accuracy between successive evaluations of one network, from step 500 on."""
    late = runs.curves.query("head == 0 and injection == 'full' and step >= 500")
    return late.groupby("job").accuracy.diff().abs().mean()


def is_clear_lead(runs: Runs, lead: pd.Series) -> bool:
    """Return whether `lead` is positive in every seed, and its mean exceeds the noise."""
    return bool(lead.min() > 0 and lead.mean() > compute_noise(runs))


def select_capsule_networks(runs: Runs, injections: list[str]) -> list[list[str]]:
    """Return the heads of each capsule network that can be compared with the CNN."""
    candidates = [["capsnet"], MEMO_HEADS]
    return [heads for heads in candidates if is_comparable(runs, ["cnn", *heads], injections)]


def compute_few_shot_lead(runs: Runs, network: str) -> pd.Series:
    """Return, for each seed, the better peak of 50 and 100 examples minus the peak with the full set."""
    peaks = pd.concat([runs.get_values("peak_accuracy", network, each) for each in FEW_EXAMPLES], axis=1)
    return peaks.max(axis=1) - runs.get_values("peak_accuracy", network, "full")


def select_comparisons(study: Study, injections: list[str]) -> list[tuple[Runs, list[list[str]]]]:
    """Return each setting that can compare a capsule network with the CNN, and those networks' heads."""
    return [
        (runs, networks)
        for runs in study.equal_width_runs
        if (networks := select_capsule_networks(runs, injections))
    ]


def select_few_shot_runs(study: Study) -> list[Runs]:
    """Return the runs that can test C3, or nothing unless some are on each kind of set."""
    candidates = [
        runs for runs in study.all_runs if runs.has_required_runs(["cnn", "capsnet"], [*FEW_EXAMPLES, "full"])
    ]
    return candidates if len({runs.is_mismatched for runs in candidates}) == 2 else []
