"""The figures of `capsule_controls`. Each function of the study answers one section's question."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from ood import plots, report
from ood.chapters.capsules.claims import capsule_controls as claims
from ood.chapters.capsules.claims.capsule_controls import START_VARIANTS
from ood.chapters.capsules.figures.curves import AXIS_LABELS, BANDS, add_legend, describe_curves, plot_curves
from ood.chapters.capsules.labels import (
    COLOURS,
    NETWORK_NAMES,
    format_injection,
    format_network_label,
    format_percent,
    get_colour,
)
from ood.chapters.capsules.published import read_published_peaks
from ood.chapters.capsules.runs import Runs

PART_VARIANTS = [
    "cnn",
    "cnn_sigmoid",
    "cnn_margin",
    "cnn_reset",
    "cnn_other_digit",
    "capsnet",
    "capsnet_no_routing",
    "capsnet_no_decoder",
    "capsnet_no_spare",
    "capsnet_reset",
    "capsnet_two_digits",
    "capsnet_other_digit",
]
PRETRAINING_VARIANTS = {"memo_dense": ("_first_head", "first head"), "memo_no_warmup": ("", "second head")}


def show_withheld_scores(scores: dict[str, Tensor], labels: Tensor, withheld: int) -> None:
    """Plot histograms of each network's N x 10 `scores`, on images whose N x 2 `labels` lack `withheld`."""
    is_old_image = (labels != withheld).all(1).numpy()
    is_present = np.eye(10, dtype=bool)[labels.numpy()].any(1)[is_old_image]
    is_withheld = np.broadcast_to(np.arange(10) == withheld, is_present.shape)
    groups = {
        "present digits": (is_present, plots.KNOWN),
        "absent digits": (~is_present & ~is_withheld, "#BBBBBB"),
    }
    groups["the withheld digit"] = (is_withheld, plots.UNKNOWN)
    figure, axes = plots.create_panels(1, len(scores), height=2.8, sharey=True)
    for ax, (name, tensor) in zip(axes, scores.items(), strict=True):
        values = tensor.numpy()[is_old_image]
        bins = np.linspace(values.min(), values.max(), 30)
        for label, (mask, colour) in groups.items():
            ax.hist(
                values[mask],
                bins,
                weights=np.full(mask.sum(), 1 / mask.sum()),
                color=colour,
                alpha=0.75,
                label=label,
            )
        ax.set(title=NETWORK_NAMES[name], xlabel="length" if name == "capsnet" else "logit")
    axes[0].set_ylabel("share")
    add_legend(figure)
    plots.show(
        figure,
        """**The withheld output, just before the injection.** To be found, the new digit's score has to move from the
        dark histogram to the blue one. *Live, on the embedded digits.*""",
        alt="Histograms of the scores of present digits, absent digits and the withheld digit, for three networks.",
    )


def show_adam_steps(updates: dict[str, Tensor]) -> None:
    """Plot each series of `updates` after the injection, in units of the learning rate."""
    figure, (ax,) = plots.create_panels(height=2.6)
    for (label, values), colour in zip(updates.items(), (plots.UNKNOWN, plots.KNOWN), strict=True):
        after = values.abs().numpy()
        ax.plot(np.arange(1, len(after) + 1), after, color=colour, label=label)
    ax.set(xscale="log", xlabel="steps after the injection", ylabel="update / learning rate", ylim=(0, None))
    ax.xaxis.set_major_formatter("{x:g}")
    add_legend(figure)
    plots.show(
        figure,
        """**Adam's update to one weight whose gradient jumps a thousandfold.** With its state kept, Adam takes steps
        several times the learning rate. *Live, on a simulated gradient.*""",
        alt="One curve rises from three to over six times the learning rate and falls again. The other stays at one.",
    )


def show_variants(runs: Runs, variants: list[str], caption: str, headline: bool = False) -> None:
    """Plot the learning time and the dip of each of the `variants` that ran, with a dot for each seed."""
    (injection,) = runs.injections
    names = [name for name in variants if name in runs.networks]
    figure, (left, right) = plots.create_panels(1, 2, height=0.9 + 0.3 * len(names), sharey=True)
    left.get_gridspec().set_width_ratios([2, 1])
    for row, name in enumerate(names):
        for ax, column, scale in ((left, "learning_time", 1), (right, "dip", 100)):
            values = scale * runs.get_values(column, name, injection)
            ax.plot(values, [row] * len(values), "o", color=get_colour(name), alpha=0.6, markeredgewidth=0)
            if name in COLOURS:
                ax.axvline(values.median(), color=COLOURS[name], linestyle=":", linewidth=1)
    left.set_yticks(range(len(names)), [NETWORK_NAMES[name] for name in names])
    left.set(xscale="log", xlabel="learning time, steps", ylim=(len(names) - 0.5, -0.5))
    left.set_xlim(1, max(300, 1.2 * runs.results.learning_time.max()))
    left.xaxis.set_major_formatter("{x:g}")
    right.set(xlabel="dip, points", xlim=(-1, None))
    for ax in (left, right):
        ax.grid(axis="y", color="#EEEEEE")
    plots.show(
        figure,
        f"""{caption} Each dot is a seed, after {format_injection(injection)}, and the dotted lines are the baselines.
        {runs.format_source()}""",
        alt="The learning time and the dip on the old digits of each variant of the CNN and of CapsNet.",
        headline=headline,
    )
    rows = runs.results.set_index("network").loc[names].rename(index=NETWORK_NAMES)
    columns = {
        "nine digits, before": ("pre_old_recall", format_percent),
        "ten digits, peak": ("peak_accuracy", format_percent),
        "width": ("width", "first"),
    }
    report.table(
        rows.groupby("network", sort=False).agg(**columns).rename_axis(None), "Their accuracy, in percent"
    )


def show_missing_variants(runs: Runs, variants: list[str]) -> None:
    if missing := [f"`{name}`" for name in variants if name not in runs.networks]:
        report.say(f"*Not run: {report.format_list(missing)}.*")


def show_parts(runs: Runs, examples: int) -> None:
    runs = runs.select_runs(f"injection == '{examples}' and network in {PART_VARIANTS}")
    if runs.networks:
        summary, *details = claims.describe_parts(runs)
        report.say(summary)
        show_variants(
            runs,
            PART_VARIANTS,
            "**One change at a time.** Compare each variant with the baseline of its colour.",
        )
        report.say("\n\n".join(details))
    show_missing_variants(runs, PART_VARIANTS)


def show_fast_start(runs: Runs) -> None:
    """Show the result of `claims.select_start_runs`."""
    if runs.networks:
        report.say(claims.describe_fast_start(runs))
        caption = "**What gives a network the fast start?** The further left a dot, the sooner the new digit is learnt."
        show_variants(runs, list(dict.fromkeys(START_VARIANTS + runs.networks)), caption, headline=True)
        report.say(claims.describe_loss_effect(runs))
    show_missing_variants(runs, START_VARIANTS)


def show_variant_slider(runs: Runs) -> None:
    """Show the curves of one variant at a time, beside the two baselines."""
    if not (variants := [name for name in claims.CHANGES if name in runs.networks]):
        return
    baselines, (injection,) = [name for name in COLOURS if name in runs.networks], runs.injections
    old_recall = 100 * runs.curves.query("step >= 0").old_recall

    def draw_frame(variant: str) -> Figure:
        figure, axes = plots.create_panels(1, 2, height=3.1)
        for ax, metric in zip(axes, ("new_recall", "old_recall"), strict=True):
            plot_curves(ax, runs, metric, injection, [*baselines, variant])
        axes[1].set_ylim(old_recall.min() - 1, old_recall.max() + 1)
        add_legend(figure)
        return figure

    plots.show_slider(
        "Variant",
        {name: draw_frame(name) for name in variants},
        f"**The curves behind those dots.** Choose a variant. {runs.format_source(BANDS)}",
        alt="Recall of the new digit and accuracy on the old ones against steps, for a variant and both baselines.",
        descriptions={name: describe_curves(runs, injection, [*baselines, name]) for name in variants},
    )


def show_placement_control(runs: Runs, examples: int, paper_width: Runs | None) -> None:
    """Tabulate the lead of `examples` examples over the full set, on each kind of set."""
    leads = claims.compute_placement_leads(runs, examples)
    if not any(name.endswith("_mismatched") for name in leads):
        show_missing_variants(runs, ["cnn_mismatched", "capsnet_mismatched"])
        return
    report.say(claims.describe_placement(leads))
    table: dict[str, dict[str, str]] = {}
    for name, lead in leads.items():
        architecture, _, change = name.partition("_")
        width = runs.results[runs.results.network == name].width.max()
        column = "the authors' sets" if change else "matched sets"
        table.setdefault(format_network_label(architecture, width), {})[column] = format_percent(lead)
    if paper_width and str(examples) in paper_width.injections:
        for name, lead in claims.compute_placement_leads(paper_width, examples).items():
            table[paper_width.format_network(name)] = {"the authors' sets": format_percent(lead)}
        for name, peaks in read_published_peaks().items():
            lead = peaks[str(examples)] - peaks["full"]
            table[f"{NETWORK_NAMES[str(name)]}, Table 3"] = {"the authors' sets": f"{lead:.1f}"}
    report.table(pd.DataFrame(table).T, missing="–")
    sources = pd.concat(
        [runs.results.query(f"network in {list(leads)}"), paper_width.results if paper_width else None]
    )
    report.say(f"""
        **The peak accuracy with {format_injection(str(examples))} minus that with all,** in points. Brackets span the
        seeds; a value without them is from one, and a dash was not run. {report.format_provenance(sources)}
        """)


def show_memo_controls(runs: Runs) -> None:
    variants = {
        name: head for name, head in PRETRAINING_VARIANTS.items() if {name, "memo"} <= set(runs.networks)
    }
    if variants:
        runs = runs.select_runs("network.str.startswith('memo')")
        report.say(claims.describe_memo_controls(runs))
        figure, axes = plots.create_panels(1, len(variants), sharey=True)
        curves = runs.curves.query("step <= 0").eval(f"step = step + {runs.results.pre_steps.max()}")
        for ax, (variant, (suffix, title)) in zip(axes, variants.items(), strict=True):
            for name, colour, style in (("memo", COLOURS["memo"], "-"), (variant, "#333333", "--")):
                rows = curves[curves.network == name + suffix]
                plots.plot_mean_and_range(ax, rows, "step", "old_recall", colour, NETWORK_NAMES[name], style)
            ax.set(title=title, xlabel="steps")
            ax.legend(loc="lower right")
        axes[0].set_ylabel(AXIS_LABELS["old_recall"])
        plots.show(
            figure,
            f"""**Memo before the injection.** The image decoder acts on the first head. The warm-up acts on the second,
            which stays at chance until it ends. {runs.format_source(BANDS)}""",
            alt="Nine-digit accuracy against steps for memo, beside variants that each lack one part.",
        )
    show_missing_variants(runs, ["memo", "memo_all_ten", *PRETRAINING_VARIANTS])
