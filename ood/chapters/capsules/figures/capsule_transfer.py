"""The study of `capsule_transfer`. Each function answers one section's question, and shows the evidence."""

import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ood import plots, report
from ood.chapters.capsules.claims import findings
from ood.chapters.capsules.claims.comparisons import Study
from ood.chapters.capsules.costs import count_flops
from ood.chapters.capsules.figures.curves import (
    AXIS_LABELS,
    BANDS,
    add_legend,
    describe_curves,
    plot_curves,
    plot_pretraining,
    set_steps_axis,
)
from ood.chapters.capsules.labels import (
    COLOURS,
    NETWORK_NAMES,
    format_injection,
    format_network_label,
    format_percent,
    format_steps,
)
from ood.chapters.capsules.published import read_published_peaks, read_published_table
from ood.chapters.capsules.runs import PAPER_WIDTH, Runs
from ood.experiments.injection import TARGET_RECALL

TABLE_3_INJECTIONS = ["1", "10", "50", "100", "full"]


def list_architectures(runs: Runs) -> list[str]:
    return [name for name in COLOURS if name in runs.networks]


def list_curves(runs: Runs) -> list[str]:
    """Return the networks that have a line in the figures: all but the equal-cost CNN."""
    return [name for name in (*COLOURS, "memo_first_head") if name in runs.networks]


def is_published_task(runs: Runs) -> bool:
    """Return whether `runs` share the paper's data set, withheld digit and test."""
    return runs.is_mismatched and bool(runs.results.eval("dataset == 'mnist' and held_out == 6").all())


def format_title_suffix(study: Study, runs: Runs) -> str:
    """Return the end of a panel's title: the width of `runs`, if the `study` has several settings."""
    return f", width {runs.results.width.max()}" * (len(study.equal_width_runs) > 1)


def format_sources(settings: list[Runs]) -> str:
    """Return the end of the caption of a figure that shows each of the `settings`."""
    return " ".join(runs.format_source(BANDS) for runs in settings)


def show_sources(study: Study, runs: Runs) -> None:
    """Tabulate the page's settings, if it has any beside `runs`, the notebook's main sweep."""
    if all(each is runs for each in study.all_runs):
        return
    table = {
        each.format_setting_and_rate(): {
            "networks": ", ".join(NETWORK_NAMES[name] for name in COLOURS if name in each.networks),
            "batch size": str(each.results.batch_size.max()),
            "steps before": f"{each.results.pre_steps.max():,}",
            "steps after": f"{each.results.post_steps.max():,}",
            "precision": report.format_list(each.results.precision.unique()),
        }
        for each in study.all_runs
    }
    report.table(pd.DataFrame(table).T)
    report.say("""
        **The settings on this page.** Within one, all networks see the same batches. The settings differ in more than
        their width, so a difference between them can come from the training too.
        """)
    if text := findings.describe_undertrained(study.paper_width):
        report.say(text)


def show_costs(runs: Runs, other_widths: pd.DataFrame) -> None:
    """Tabulate size, cost and accuracy, with the `results` of any pre-trainings at `other_widths`."""
    injection = runs.get_typical_injection()
    rows = runs.results.query("head == 0 and injection == @injection")
    if len(other_widths):
        rows = pd.concat([rows, other_widths.assign(network=other_widths.architecture)])
    table = {
        format_network_label(group.network.iloc[0], width): {
            "peak": format_percent(group.peak_accuracy),
            "validation": f"{100 * group.validation_accuracy.mean():.1f}",
            "parameters": f"{group.parameters.iloc[0] / 1e6:.2f}",
            "FLOPs": f"{count_flops(architecture, width) / 1e6:.0f}",
        }
        for name in list_architectures(runs)
        for (architecture, width), group in rows[rows.architecture == name].groupby(["architecture", "width"])
    }
    report.table(pd.DataFrame(table).T)
    report.say(f"""
        **Size and cost beside accuracy.** Parameters, decoders included, and the FLOPs of one prediction are in
        millions. *Validation* is the nine-digit accuracy before the injection, and *peak* the ten-digit test accuracy
        after {format_injection(injection)}, in percent. {runs.format_source("Brackets span the seeds.")}
        """)
    if "cnn_equal_cost" not in runs.networks:
        report.say("*Not run: a narrower CNN with CapsNet's FLOPs, which the parameter `equal_cost` adds.*")


def show_learning_speed(study: Study) -> None:
    injection, row_count = study.main.get_typical_injection(), len(study.equal_width_runs)
    report.say(findings.describe_speed(study))
    figure, axes = plots.create_panels(row_count, 2, height=0.6 + 2.8 * row_count)
    for (new, old), runs in zip(axes.reshape(-1, 2), study.equal_width_runs, strict=True):
        plot_curves(new, runs, "new_recall", injection, list_curves(runs))
        plot_curves(old, runs, "old_recall", injection, list_curves(runs))
        new.axhline(100 * TARGET_RECALL, color="grey", linestyle=":", linewidth=1)
        new.set_title(f"the new digit{format_title_suffix(study, runs)}")
        old.set_title(f"the old digits{format_title_suffix(study, runs)}")
    add_legend(figure, 4)
    plots.show(
        figure,
        f"""**Learning a new digit from {format_injection(injection)}, and what it costs the old ones.** The further
        left a curve rises, the sooner that network learns. {format_sources(study.equal_width_runs)}""",
        alt="Recall of the new digit, and accuracy on the old digits, against the steps since the injection.",
        headline=True,
    )
    largest = study.main.injections[-1]
    table = {
        runs.format_network(name): {
            "learning time": format_steps(runs.get_values("learning_time", name, largest)),
            "dip, points": format_percent(runs.get_values("dip", name, largest)),
            "steps to recover": format_steps(runs.get_values("steps_to_recover", name, largest)),
        }
        for runs in study.equal_width_runs
        for name in sorted(
            runs.networks, key=lambda name: (list(COLOURS).index(name.partition("_")[0]), name)
        )
    }
    report.table(pd.DataFrame(table).T)
    spread = " Steps are medians, and brackets span the seeds." * (study.main.results.seed.nunique() > 1)
    report.say(f"""
        **Three measures, with {format_injection(largest)}.** The dip is in the nine-digit accuracy. The steps to
        recover are for the ten-digit accuracy, in which early gains on the new digit can offset a small dip.{spread}
        The dip also [depends on the learning rate](#does-the-learning-rate-decide-it).
        {findings.describe_settings(study.equal_width_runs)}
        """)


def show_accuracy(study: Study) -> None:
    injection, row_count = study.main.get_typical_injection(), len(study.equal_width_runs)
    report.say(findings.describe_accuracy(study))
    figure, axes = plots.create_panels(row_count, 2, height=0.6 + 2.8 * row_count, sharey=True)
    for (before, after), runs in zip(axes.reshape(-1, 2), study.equal_width_runs, strict=True):
        plot_curves(after, runs, "accuracy", injection, list_architectures(runs))
        plot_pretraining(before, runs, "accuracy", injection, list_architectures(runs))
        width = format_title_suffix(study, runs)
        before.set_title(f"before{width}")
        after.set(title=f"after {format_injection(injection)}{width}", ylabel="")
    curves = pd.concat(runs.curves for runs in study.equal_width_runs)
    lowest = 100 * curves.query("step >= 0 and injection == @injection and head == 0").accuracy.min()
    axes[0].set_ylim(lowest - 2, None)
    add_legend(figure)
    plots.show(
        figure,
        f"""**Accuracy through the experiment** (the paper's Figures 3 and 4). The paper evaluates every 100 steps, so
        it sees nothing before step 100. {format_sources(study.equal_width_runs)}""",
        alt="Accuracy of each network during the pre-training, and then after the injection.",
    )


def show_published_comparison(study: Study) -> None:
    """Tabulate our peaks beside the paper's Tables 2 and 3, if they are from the same task."""
    if not is_published_task(study.main):
        report.say(
            "This run differs from the paper in its data, its withheld digit or its test, so we do not compare."
        )
        return
    our_runs = study.equal_width_runs[::-1]
    report.say(findings.describe_replication(our_runs[0]))
    table: dict[tuple[str, str], pd.Series] = {}
    published = (
        read_published_table().query("metric != 'iterations_to_recover'").fillna({"injection": "before"})
    )
    for architecture in list_architectures(study.main):
        rows = published[published.architecture == architecture]
        rows = rows[rows.table == rows.table.max()]  # Table 2 only for memo, which Table 3 lacks
        name = NETWORK_NAMES[architecture]
        table[name, f"paper, {rows.table.iloc[0]}"] = rows.set_index("injection").value.str.removesuffix("%")
        for runs in our_runs:
            for network, group in runs.results.query("architecture == @architecture").groupby("network"):
                means = group.groupby("injection").peak_accuracy.mean()
                means["before"] = group.pre_accuracy.mean()
                label = f"width {group.width.iloc[0]}" + NETWORK_NAMES[str(network)].removeprefix(name)
                table[name, label] = (100 * means).map("{:.1f}".format)
    frame = pd.DataFrame(table).reindex(["before", *TABLE_3_INJECTIONS]).T
    report.table(
        frame.rename(columns=lambda name: f"ld-{name}" if name.isdigit() else name).rename_axis(columns=None)
    )
    sources = " ".join(
        f"{runs.format_setting_and_rate()}: {runs.results.pre_steps.max():,} steps before the "
        f"injection and {runs.results.post_steps.max():,} after. {report.format_provenance(runs.results)}"
        for runs in our_runs
    )
    report.say(f"""
        **Ten-digit accuracy in percent,** before the injection and at the peak after it. The paper's width is
        {PAPER_WIDTH}, and Table 2 is not comparable, for the reasons below. {sources}
        """)
    widest = our_runs[0]
    if widest.undertrained is not None:
        report.say("*Memo at the paper's width is left out: its training failed.*")
    elif not widest.is_paper_width or "memo" not in widest.networks:
        report.say("*Not run: memo at the paper's width.*")


def plot_peaks(axes: Axes, runs: Runs, injections: list[str]) -> None:
    """Plot the peak accuracy of each architecture against the position of its injection in `injections`."""
    rows = runs.results.assign(position=runs.results.injection.map(injections.index))
    for name in list_architectures(runs):
        own = rows[rows.network == name]
        plots.plot_mean_and_range(axes, own, "position", "peak_accuracy", COLOURS[name], NETWORK_NAMES[name])
        axes.plot(100 * own.groupby("position").peak_accuracy.mean(), ".", color=COLOURS[name])
    axes.set_xticks(range(len(injections)), injections, rotation=90 * (len(injections) > 6))
    axes.set(title=runs.format_setting().replace(", ", ",\n", 1), xlabel="examples of the new digit")


def show_example_counts(study: Study) -> None:
    report.say(findings.describe_example_counts(study))
    panels = study.all_runs
    figure, axes = plots.create_panels(1, len(panels), height=3.6, sharey=True)
    for ax, runs in zip(axes, panels, strict=True):
        plot_peaks(ax, runs, runs.injections)
    if is_published_task(study.main):
        widest = len(study.equal_width_runs) - 1
        for name, peaks in read_published_peaks().reindex(panels[widest].injections).items():
            label = f"{NETWORK_NAMES[str(name)]}, Table 3"
            plots.plot_published_values(axes[widest], range(len(peaks)), peaks, COLOURS[str(name)], label)
    axes[0].set_ylabel(f"peak {AXIS_LABELS['accuracy']}")
    add_legend(figure, 5)
    control = "The panels differ in their tests and networks, so compare the slopes and not the levels. "
    source = report.format_provenance(pd.concat(runs.results for runs in panels))
    if rate := study.main.memo_rate:
        source = f"In the first panel, memo has a learning rate of {rate:g}. {source}"
    plots.show(
        figure,
        f"""**Peak accuracy by the number of examples.** Look at the last segment of each line, to the full set.
        {control * (len(panels) > 1)}Any bands are ranges over the seeds. {source}""",
        alt="Peak accuracy against the number of injected examples, for each network.",
    )
    if not study.matched:
        report.say("*The control on matched sets was not run. It needs the parameter `matched_injections`.*")


def show_every_injection(runs: Runs) -> None:
    architectures = list_architectures(runs)
    figure, axes = plots.create_panels(1, len(architectures), height=3.4, sharey=True)
    shades = colormaps["viridis_r"].resampled(len(runs.injections) + 1)
    for ax, name in zip(axes, architectures, strict=True):
        means = runs.curves.query("step >= 0 and network == @name").pivot_table(
            "accuracy", "step", "injection"
        )
        for index, injection in enumerate(runs.injections, 1):
            ax.plot(100 * means[injection], color=shades(index), linewidth=1.3, label=injection)
        set_steps_axis(ax, means.index.max())
        ax.set_title(NETWORK_NAMES[name])
    axes[0].set_ylabel(AXIS_LABELS["accuracy"])
    add_legend(figure, len(runs.injections))
    plots.show(
        figure,
        f"""**Every injection, by its number of examples** (the paper's Figure 5). Where a curve with few examples turns
        down, the network is overfitting them. {runs.format_source("Lines are means.")}""",
        alt="Accuracy against the steps after the injection, for each number of examples and each network.",
    )


def show_injection_slider(runs: Runs) -> None:
    accuracy = 100 * runs.curves.query("step >= 0").accuracy

    def draw_frame(injection: str) -> Figure:
        figure, axes = plots.create_panels(1, 2, height=3.1)
        for ax, metric in zip(axes, ("new_recall", "accuracy"), strict=True):
            plot_curves(ax, runs, metric, injection, list_architectures(runs))
        axes[1].set_ylim(accuracy.min() - 1, accuracy.max() + 1)
        add_legend(figure)
        return figure

    plots.show_slider(
        "Examples",
        {injection: draw_frame(injection) for injection in runs.injections},
        f"""**Choose the injection,** and see which part of each curve depends on the number of examples.
        {runs.format_source(BANDS)}""",
        alt="Recall of the new digit and accuracy against steps for each network, at the chosen number of examples.",
        descriptions={
            each: describe_curves(runs, each, list_architectures(runs)) for each in runs.injections
        },
    )


def show_shifts(runs: Runs) -> None:
    injection = runs.get_typical_injection()
    rows = runs.shifts.query("injection == @injection")
    rows = rows.melt(["network", "step", "seed"], rows.filter(like="shift_").columns, "shift")
    rows["shift"] = rows["shift"].str.removeprefix("shift_").astype(int)
    if {"cnn", "capsnet"} <= set(runs.networks):
        final = rows.query("step > 0").pivot_table("value", "shift", "network")
        lead = 100 * (final.capsnet - final.cnn)
        verdict = "Yes" if lead[0] > max(lead[8], 0) + 1 else "Not in this run"
        report.say(
            f"**{verdict}.** At the end, CapsNet's lead over the CNN is {lead[0]:+z.1f} points where the digits lie "
            f"on top of each other, and {lead[8]:+z.1f} where they are furthest apart."
        )
    figure, axes = plots.create_panels(1, 2, height=3.2, sharey=True)
    for ax, (step, group) in zip(axes, rows.groupby("step"), strict=True):
        for name in list_architectures(runs):
            own = group[group.network == name]
            plots.plot_mean_and_range(ax, own, "shift", "value", COLOURS[name], NETWORK_NAMES[name])
        title = f"after {format_injection(injection)}" if step else "before the injection"
        ax.set(title=title, xlabel=f"{'largest ' * runs.is_mismatched}shift, pixels", xticks=range(0, 9, 2))
    axes[0].set_ylabel(AXIS_LABELS["accuracy"])
    add_legend(figure)
    plots.show(
        figure,
        f"""**Accuracy by shift.** Each point rests on {runs.results.n_test.max():,} images, the same for every
        network. {runs.format_source(BANDS)}""",
        alt="Accuracy against the shift between the two digits, before and after the injection, for each network.",
    )


def show_published_curves() -> None:
    figure, (ax,) = plots.create_panels(height=3.2)
    curves = read_published_table("appendix-2").query("step >= 122_000")
    for (name, injection), rows in curves.groupby(["architecture", "injection"]):
        label = f"{NETWORK_NAMES[name]}, {injection.replace('100', 'ld-100')}"
        style = {
            "color": COLOURS[name],
            "markevery": 5,
            "mfc": "white",
            "ms": 4,
            "mew": 0.7,
            "linewidth": 1.1,
        }
        ax.plot(
            rows.step - 125_000,
            100 * rows.value,
            "o-" if injection == "full" else "s--",
            label=label,
            **style,
        )
    ax.axhline(20, color="grey", linestyle=":", linewidth=1)
    ax.text(10_700, 21, "chance", color="dimgrey", ha="right")
    ax.set(xlabel="steps after the injection", ylabel="accuracy, %")
    ax.legend(loc="center right")
    plots.show(
        figure,
        """**The paper's Appendix II,** around the injection. Both CNN curves fall almost to chance, although nine
        tenths of the digits are unchanged. *Published values.*""",
        alt="Four published accuracy curves. The CNN's two fall below 30% at the injection and then climb back.",
    )
