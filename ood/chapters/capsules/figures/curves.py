"""The learning curves and the folded tables that both chapters on capsules use."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ood import plots, report
from ood.chapters.capsules.labels import NETWORK_NAMES, format_percent, format_steps, get_colour
from ood.chapters.capsules.runs import Runs

BANDS = "Lines are means, and bands are ranges."
AXIS_LABELS = {
    "accuracy": "ten-digit accuracy, %",
    "new_recall": "recall of the new digit, %",
    "old_recall": "nine-digit accuracy, %",
}
FOLDED_TABLES = {
    "steps": {
        "learning time": ("learning_time", format_steps),
        "steps to learn": ("steps_to_learn", format_steps),
        "steps to recover": ("steps_to_recover", format_steps),
    },
    "accuracy in percent": {
        "before": ("pre_accuracy", format_percent),
        "peak": ("peak_accuracy", format_percent),
        "final": ("final_accuracy", format_percent),
    },
    "final recall in percent": {
        "both digits": ("final_both_digits", format_percent),
        "new digit": ("final_new_recall", format_percent),
        "old digits": ("final_old_recall", format_percent),
    },
}


def set_steps_axis(axes: Axes, last_step: int) -> None:
    """Make the x axis logarithmic, with a linear part that includes step 0."""
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    ticks = [0, *(10**power for power in range(len(str(last_step))))]
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set(xlim=(0, last_step), xlabel="steps after the injection")


def plot_curves(axes: Axes, runs: Runs, metric: str, injection: str, networks: list[str]) -> None:
    """Plot `metric` after `injection` for each of the `networks`. A variant has a dashed line."""
    curves = runs.curves[(runs.curves.step >= 0) & (runs.curves.injection == injection)]
    for name in networks:
        rows, style = curves[curves.network == name], "--" if "_" in name else "-"
        plots.plot_mean_and_range(axes, rows, "step", metric, get_colour(name), NETWORK_NAMES[name], style)
    set_steps_axis(axes, curves.step.max())
    axes.set_ylabel(AXIS_LABELS[metric])
    if metric == "new_recall":
        axes.set_ylim(-2, 100)


def plot_pretraining(axes: Axes, runs: Runs, metric: str, injection: str, networks: list[str]) -> None:
    """Plot `metric` from the first step up to `injection`, for each of the `networks`."""
    curves = runs.curves[(runs.curves.step <= 0) & (runs.curves.injection == injection)]
    curves = curves.assign(step=curves.step + runs.results.pre_steps.max())
    for name in networks:
        rows = curves[curves.network == name]
        plots.plot_mean_and_range(axes, rows, "step", metric, get_colour(name), NETWORK_NAMES[name])
    axes.set(xlabel="steps", ylabel=AXIS_LABELS[metric])


def describe_curves(runs: Runs, injection: str, networks: list[str]) -> str:
    """Return the median learning time and the mean peak accuracy of each of the `networks` after `injection`."""
    summaries = [
        f"{NETWORK_NAMES[name]}: {runs.get_values('learning_time', name, injection).median():,.0f} steps, "
        f"{runs.get_values('peak_accuracy', name, injection).mean():.1%}"
        for name in networks
    ]
    return f"Learning time and peak accuracy. {'; '.join(summaries)}."


def add_legend(figure: Figure, column_count: int = 3) -> None:
    """Put one legend below the figure, with each label of its panels once."""
    handles = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=column_count)


def show_all_runs(runs: Runs, title: str) -> None:
    """Show every network and injection in folded tables, with the range over seeds."""
    rows = runs.results[runs.results.injection != "none"]
    rows = rows[rows.network.isin(NETWORK_NAMES)].replace({"network": NETWORK_NAMES})
    if len(rows):
        groups = rows.groupby(["network", "injection"], sort=False)
        for name, columns in FOLDED_TABLES.items():
            report.table(groups.agg(**columns).rename_axis([None, "examples"]), f"{title}: {name}")
