"""The control of `capsule_transfer` that trains each network at several learning rates."""

import pandas as pd

from ood import plots, report
from ood.chapters.capsules.claims.learning_rates import (
    describe_rates,
    describe_selection,
    describe_sensitivity,
)
from ood.chapters.capsules.figures.curves import add_legend, plot_pretraining
from ood.chapters.capsules.labels import (
    COLOURS,
    NETWORK_NAMES,
    format_injection,
    format_percent,
    format_steps,
)
from ood.chapters.capsules.runs import Runs


def show_learning_rates(runs: Runs | None) -> None:
    if not runs:
        report.say("*Not run. It needs the parameter `tried_rates`.*")
        return
    report.say(describe_rates(runs))
    report.say(f"{describe_sensitivity(runs)} {describe_selection(runs)}")
    show_pretraining_by_rate(runs)
    table = {
        (NETWORK_NAMES[name], f"rate {rate:g}"): {
            "validation": format_percent(group.validation_accuracy.where(group["head"] == 0)),
            "peak": format_percent(group.peak_accuracy),
            "learning time": format_steps(group.learning_time),
            "dip": format_percent(group.dip),
        }
        for name in NETWORK_NAMES
        for rate, group in runs.results[runs.results.network == name].groupby("rate")
    }
    report.table(pd.DataFrame(table).T)
    report.say(f"""
        **Each network at each rate,** with {format_injection(runs.injections[0])}. A network keeps its rate after the
        injection. Accuracies are in percent, and the dip is in points. {runs.format_source()}
        """)


def show_pretraining_by_rate(runs: Runs) -> None:
    rates = sorted(runs.results.rate.unique())
    figure, axes = plots.create_panels(1, len(rates), height=3.2, sharey=True)
    for ax, rate in zip(axes, rates, strict=True):
        at_rate = runs.select_runs(f"rate == {rate}")
        plot_pretraining(ax, at_rate, "old_recall", runs.injections[0], list(COLOURS))
        ax.set_title(f"rate {rate:g}")
        ax.label_outer()
    add_legend(figure)
    plots.show(
        figure,
        f"""**Before the injection, at each rate.** All have the same number of steps, so a lower rate can leave a
        network further from convergence. Memo's line is its second head, which is untrained until the warm-up ends.
        {runs.format_source()}""",
        alt="Accuracy of each network during the pre-training, in one panel for each learning rate.",
    )
