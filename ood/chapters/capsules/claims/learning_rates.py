"""Whether the comparison of the pair networks depends on their learning rate."""

from collections.abc import Callable

import pandas as pd

from ood.chapters.capsules.labels import (
    NETWORK_NAMES,
    format_factor,
    format_injection,
    format_points,
    format_steps,
)
from ood.chapters.capsules.runs import (
    MEMO_HEADS,
    Runs,
    compute_lead,
    compute_pretraining_lead,
    compute_speedup,
)
from ood.experiments.injection import TARGET_RECALL
from ood.models.pair_networks import NETWORKS
from ood.report import format_list, format_seed_count


def tabulate_by_rate(runs: Runs, column: str) -> pd.DataFrame:
    """Return the mean of `column`: a row for each rate, in ascending order, and a column for each network."""
    return runs.results.pivot_table(column, "rate", "network")


def compute_leads_by_rate(runs: Runs) -> pd.Series:
    """Return CapsNet's peak accuracy minus the CNN's, indexed by rate."""
    peaks = tabulate_by_rate(runs, "peak_accuracy")
    return peaks.capsnet - peaks.cnn


def is_order_reversed(leads: pd.Series) -> bool:
    return bool(leads.min() < 0 < leads.max())


def select_rates(runs: Runs) -> pd.Series:
    """Return the rate with the best validation accuracy, indexed by network."""
    return tabulate_by_rate(runs, "validation_accuracy").idxmax()


def tabulate_selected_peaks(runs: Runs) -> pd.DataFrame:
    """Return the peak accuracy at each network's selected rate: a row for each seed, a column for each network."""
    selected = runs.results[runs.results.rate == runs.results.architecture.map(select_rates(runs))]
    return selected.pivot_table("peak_accuracy", "seed", "network")


def is_fully_trained(runs: Runs) -> bool:
    """Return whether the CNN and CapsNet meet `REQUIRED_RUNS`, for which a control needs only one seed."""
    return runs.has_required_runs(["cnn", "capsnet"], runs.injections, seed_count=1)


def has_reversal(runs: Runs) -> bool:
    """Return whether the rate decides whether CapsNet or the CNN peaks higher, after a full training."""
    return is_fully_trained(runs) and is_order_reversed(compute_leads_by_rate(runs))


def summarise_reversal(runs: Runs | None) -> str:
    """Return the short form of `describe_reversal`, for the chapter's answer."""
    if not runs or not has_reversal(runs):
        return ""
    seeds = format_seed_count(runs.results.seed.nunique())
    return f"At one of the learning rates that we tried, the CNN peaks higher ({seeds})."


def describe_reversal(runs: Runs | None) -> str:
    """Return a sentence with the CNN's largest lead, if `has_reversal(runs)`."""
    if not runs or not has_reversal(runs):
        return ""
    leads = compute_leads_by_rate(runs)
    peaks = tabulate_selected_peaks(runs).mean()
    return (
        f"With both at a learning rate of {leads.idxmin():g}, the CNN peaks {-100 * leads.min():.1f} points above "
        f"CapsNet; at the rates that validation selects, CapsNet's lead is {100 * (peaks.capsnet - peaks.cnn):+z.1f} "
        f"({format_seed_count(runs.results.seed.nunique())})."
    )


def describe_lost_speedup(runs: Runs | None) -> str:
    """Return a sentence on the rates at which the CNN reaches `TARGET_RECALL` as soon as CapsNet, if there are any."""
    if not runs or not is_fully_trained(runs):
        return ""
    steps = (
        runs.results.fillna({"steps_to_learn": float("inf")})
        .groupby(["network", "rate"])
        .steps_to_learn.median()
    )
    rates = [f"{rate:g}" for rate, cnn in steps["cnn"].items() if cnn <= steps["capsnet", rate]]
    return (
        f"With both at a learning rate of {' or '.join(rates)}, CapsNet reaches a recall of {TARGET_RECALL} no sooner "
        f"than the CNN ({format_seed_count(runs.results.seed.nunique())})."
    ) * bool(rates)


def describe_rates(runs: Runs) -> str:
    """Return how CapsNet's speed and accuracy, relative to the CNN's, change with the rate."""
    times, leads = tabulate_by_rate(runs, "learning_time"), compute_leads_by_rate(runs)
    factors = times.cnn / times.capsnet
    steps = runs.results.groupby(["network", "rate"]).steps_to_learn.agg(format_steps)
    speed = (
        "at each rate tried" if factors.min() > 1 else "at some rates" if factors.max() > 1 else "at no rate"
    )
    order = "changes" if is_order_reversed(leads) else "stays the same"
    cases = " ".join(
        f"At {rate:g} its speed-up is {factors[rate]:.1f}, and its lead in peak accuracy {100 * lead:+z.1f} points; "
        f"its steps to learn are {steps['capsnet', rate]}, and the CNN's {steps['cnn', rate]}."
        for rate, lead in leads.items()
    )
    return (
        f"**CapsNet has a shorter learning time than the CNN {speed}, and their order in peak accuracy "
        f"{order}.** {cases}"
    )


def describe_sensitivity(runs: Runs) -> str:
    """Return which network's validation accuracy depends most on the rate."""
    accuracies = tabulate_by_rate(runs, "validation_accuracy")[list(NETWORKS)]
    name = str((accuracies.max() - accuracies.min()).idxmax())
    own = accuracies[name]
    return (
        f"**The rate matters most to {NETWORK_NAMES[name]},** whose validation accuracy is {own.min():.1%} at "
        f"{own.idxmin():g} and {own.max():.1%} at {own.idxmax():g}."
    )


def describe_selection(runs: Runs) -> str:
    """Return the rate with each network's best validation accuracy, and memo's lead over CapsNet at those rates."""
    rates, peaks = select_rates(runs), tabulate_selected_peaks(runs)
    choices = format_list(f"{rates[name]:g} for {NETWORK_NAMES[name]}" for name in NETWORKS)
    return (
        f"Validation selects {choices}. At those rates, memo's peak differs from CapsNet's by "
        f"{format_points(peaks.memo - peaks.capsnet)}, and its first head's by "
        f"{format_points(peaks.memo_first_head - peaks.capsnet)}."
    )


def describe_equal_rate(
    main: Runs, control: Runs | None, template: str, format_head: Callable[[Runs, str, str], str]
) -> str:
    """Fill `template` from the runs of `control` at the rate that only memo has in `main`, if there are any.

    In `main` that rate is confounded with the network. The template's fields are the `setting`, and
    `format_head(runs, head, injection)` for memo's `second` and `first` heads.
    """
    if not control or main.memo_rate not in set(control.results.rate):
        return ""
    runs = control.select_runs(f"rate == {main.memo_rate}")
    injection = runs.injections[0]
    setting = f"{format_injection(injection)}, {format_seed_count(runs.results.seed.nunique())}"
    second, first = (format_head(runs, head, injection) for head in MEMO_HEADS)
    return template.format(setting=setting, second=second, first=first)


def describe_equal_rate_speedups(main: Runs, control: Runs | None) -> str:
    """Return memo's speed-ups over a CNN with the same rate."""
    return describe_equal_rate(
        main,
        control,
        "With the CNN at memo's rate too ({setting}), the factor is {second} for memo and {first} for its "
        "first head.",
        lambda runs, head, injection: format_factor(compute_speedup(runs, head, "cnn", injection)),
    )


def describe_equal_rate_peaks(main: Runs, control: Runs | None) -> str:
    """Return memo's leads in peak accuracy over a CNN with the same rate."""
    return describe_equal_rate(
        main,
        control,
        "With the CNN at memo's rate too ({setting}), memo's lead is {second}, and its first head's {first}.",
        lambda runs, head, injection: format_points(compute_lead(runs, head, "cnn", injection)),
    )


def describe_equal_rate_leads(main: Runs, control: Runs | None) -> str:
    """Return memo's leads over a CapsNet with the same rate, before the injection and in the peak after it."""

    def format_leads(runs: Runs, head: str, injection: str) -> str:
        before = 100 * compute_pretraining_lead(runs, head, "capsnet", injection).mean()
        after = 100 * compute_lead(runs, head, "capsnet", injection).mean()
        return f"{before:+z.1f} before and {after:+z.1f} after"

    return describe_equal_rate(
        main,
        control,
        "Part of a gap can come from memo's own rate. With CapsNet at that rate too ({setting}), memo's lead is "
        "{second}, and its first head's {first}.",
        format_leads,
    )
