"""Claims C5 to C8 of Gritsevskiy and Korablyov (2018), and the rule for explanations of the fast start."""

from functools import partial

import numpy as np
import pandas as pd

from ood.chapters.capsules.labels import format_percent, format_points, format_steps
from ood.chapters.capsules.runs import REQUIRED_RUNS, Runs, compute_lead, compute_speedup
from ood.report import Claim, Finding, format_list, judge_conditions, mark_untested

MIN_DIFFERENCE = 0.02  # in accuracy or recall
MIN_SPEEDUP = 2  # in learning time
MAX_ACCURACY_LOSS = 0.03  # of a variant against its baseline, before the injection
PARTS = {
    "capsnet_no_routing": "routing",
    "capsnet_no_decoder": "decoder",
    "capsnet_no_spare": "capsule that was spare all along",
}
CHANGES = {
    "cnn_reset_output": "its withheld output reset",
    "cnn_margin": "the margin loss",
    "cnn_length": "only lengths as scores",
    "cnn_direct": "no hidden layer",
    "cnn_direct_length": "a capsule-like output (lengths as scores, the margin loss, and no hidden layer)",
    "capsnet_no_squash": "no squash",
    "capsnet_logit": "logits as scores",
}
START_VARIANTS = sorted(["cnn", "capsnet", *CHANGES], key=lambda name: name.startswith("capsnet"))


def select_start_runs(runs: Runs, equal_width: Runs | None, examples: int) -> Runs:
    """Return the runs that test explanations of the fast start: `equal_width`, or else those among `runs`."""
    return equal_width or runs.select_runs(f"injection == '{examples}' and network in {START_VARIANTS}")


def classify_variants(runs: Runs) -> pd.Series:
    """Return whether each variant starts like CapsNet (`fast`) or like the CNN (`slow`), in every seed.

    The boundary is the geometric mean of the two baselines' learning times. A variant with seeds on both sides
    is `mixed`, and one that loses `MAX_ACCURACY_LOSS` before the injection is `degraded`. The result is
    empty unless both baselines are fully trained, and CapsNet is `MIN_SPEEDUP` times as fast.
    """
    (injection,) = runs.injections or ["none"]
    names = [name for name in runs.networks if runs.has_required_runs([name], [injection], seed_count=1)]
    if (
        not {"cnn", "capsnet"} <= set(names)
        or compute_speedup(runs, "capsnet", "cnn", injection).median() < MIN_SPEEDUP
    ):
        return pd.Series(dtype=str)
    log_times = {name: np.log(runs.get_values("learning_time", name, injection)) for name in names}
    boundary = (log_times["cnn"].mean() + log_times["capsnet"].mean()) / 2
    classes = {}
    for name, values in log_times.items():
        change = compute_lead(runs, name, name.partition("_")[0], injection, "pre_old_recall").mean()
        speed = "fast" if values.max() < boundary else "slow" if values.min() > boundary else "mixed"
        classes[name] = "degraded" if change < -MAX_ACCURACY_LOSS else speed
    return pd.Series(classes)


def find_missing_runs(runs: Runs, **injections: list[str]) -> Finding | None:
    """Return "not tested" unless each variant, given as a keyword, has enough runs at its `injections`."""
    if all(runs.has_required_runs([name], each) for name, each in injections.items()):
        return None
    variants = " and ".join(f"`{name}`" for name in injections)
    return mark_untested(f"the variants {variants}, with 100 examples, {REQUIRED_RUNS}")


def check_late_injection(runs: Runs) -> Finding:
    if untested := find_missing_runs(runs, memo=["100", "full"], memo_all_ten=["full"]):
        return untested
    baseline = runs.get_values("peak_accuracy", "memo_all_ten", "full")
    few, full = (runs.get_values("peak_accuracy", "memo", each) - baseline for each in ("100", "full"))
    evidence = (
        f"With ten digits throughout, memo peaks at {format_percent(baseline)} percent. A late injection changes "
        f"that by {format_points(few)} with 100 examples, and by {format_points(full)} with all."
    )
    return judge_conditions(few.min() > 0, full.min() > 0, at_paper_scale=runs.is_paper_width), evidence


def check_spare_capsule(runs: Runs) -> Finding:
    if untested := find_missing_runs(runs, capsnet=["100"], capsnet_no_spare=["100"]):
        return untested
    spare, added = (runs.get_values("learning_time", name, "100") for name in ("capsnet", "capsnet_no_spare"))
    change = compute_lead(runs, "capsnet_no_spare", "capsnet", "100", "final_new_recall")
    evidence = (
        f"The learning time is {format_steps(spare)} steps with a spare capsule, and {format_steps(added)} with "
        f"one that is added at the injection. The final recall of the new digit changes by {format_points(change)}. "
        "We do not test the authors' further prediction, of trouble when the classes outnumber the capsules."
    )
    conditions = (added / spare).median() >= MIN_SPEEDUP, change.mean() <= -MIN_DIFFERENCE
    return judge_conditions(*conditions, at_paper_scale=runs.is_paper_width), evidence


def pivot_pretraining(runs: Runs, networks: list[str]) -> pd.DataFrame:
    """Return the nine-digit accuracy with a row for each step from the start, and a column for each run."""
    rows = runs.curves[(runs.curves.step <= 0) & runs.curves.network.isin(networks)]
    curves = rows.pivot_table("old_recall", "step", ["network", "seed"])
    return curves.set_axis(curves.index + runs.results.pre_steps.max())


def find_first_crossings(curves: pd.DataFrame) -> tuple[float, pd.Series]:
    """Return an accuracy that every column of `curves` reaches, and the interpolated step at which each does."""
    level = curves.max().min() - MIN_DIFFERENCE
    return level, curves.cummax().apply(lambda best: np.interp(level, best, best.index))


def check_convolutional_decoder(runs: Runs) -> Finding:
    if untested := find_missing_runs(runs, memo=["100"], memo_dense=["none"]):
        return untested
    convolutional, dense = "memo_first_head", "memo_dense_first_head"
    curves = pivot_pretraining(runs, [convolutional, dense])
    level, steps = find_first_crossings(curves)
    falls = (curves.cummax() - curves).max().groupby("network").max()
    evidence = (
        f"The first head reaches {level:.1%} in {format_steps(steps[convolutional])} steps with the convolutional "
        f"decoder, and in {format_steps(steps[dense])} with the dense one. Their largest falls from an earlier best "
        f"are {100 * falls[convolutional]:.1f} and {100 * falls[dense]:.1f} points."
    )
    is_faster = steps[dense].median() >= 3 * steps[convolutional].median()
    is_unstable = falls[convolutional] >= falls[dense] + MIN_DIFFERENCE
    return judge_conditions(is_faster, is_unstable, at_paper_scale=runs.is_paper_width), evidence


def check_warmup(runs: Runs) -> Finding:
    if untested := find_missing_runs(runs, memo=["100"], memo_no_warmup=["none"]):
        return untested
    level, steps = find_first_crossings(pivot_pretraining(runs, ["memo", "memo_no_warmup"]))
    warmup = runs.results.warmup.max()
    evidence = (
        f"The second head reaches {level:.1%} in {format_steps(steps.memo)} steps, of which {warmup:,} are the "
        f"warm-up, and in {format_steps(steps.memo_no_warmup)} without one."
    )
    conditions = [(steps.memo - uncounted < steps.memo_no_warmup).all() for uncounted in (0, warmup)]
    return judge_conditions(*conditions, at_paper_scale=runs.is_paper_width), evidence


LEVEL = f"{100 * MIN_DIFFERENCE:.0f} points below the lowest of the runs' best accuracies"
CLAIMS = [
    Claim(
        "C5",
        "The generative network does better with a late injection than with all ten digits from the start.",
        "after as many steps, it peaks higher in every seed, with 100 examples and with all; in part if with one.",
        check_late_injection,
    ),
    Claim(
        "C6",
        "The transfer needs a capsule that was spare all along (our reading of the authors' conjecture).",
        "with a capsule added only at the injection, the learning time doubles in the median seed, and the final "
        f"recall is {100 * MIN_DIFFERENCE:.0f} points lower; in part if only one is so.",
        check_spare_capsule,
    ),
    Claim(
        "C7",
        "The convolutional decoder converges three times sooner than a dense one, but is unstable.",
        f"the median steps to {LEVEL} are a third as many, and the largest fall is {100 * MIN_DIFFERENCE:.0f} "
        "points deeper; in part if only one is so.",
        check_convolutional_decoder,
    ),
    Claim(
        "C8",
        "Training the first half of the generative network alone at first speeds up the second.",
        f"the second head gets to {LEVEL} sooner in every seed; in part if only when the warm-up's steps are not "
        "counted.",
        check_warmup,
    ),
]


def describe_parts(runs: Runs) -> list[str]:
    """Return paragraphs on whether CapsNet needs its parts, and on the roles of Adam's state and of the loss."""
    classes, (injection,) = classify_variants(runs), runs.injections
    if not (parts := {part: classes[name] for name, part in PARTS.items() if name in classes}):
        paragraphs = ["This run cannot test which parts CapsNet needs."]
    elif needed := [part for part, outcome in parts.items() if outcome != "fast"]:
        paragraphs = [
            f"**CapsNet does not reliably keep its fast start without its {' or its '.join(needed)}.**"
        ]
    else:
        paragraphs = [f"**CapsNet's fast start needs {format_list(f'no {part}' for part in parts)}.**"]
    if {"cnn_reset", "capsnet_reset"} <= set(classes.index):
        capsnet, cnn = (
            compute_speedup(runs, name, f"{name}_reset", injection).median() for name in ("capsnet", "cnn")
        )
        paragraphs.append(
            f"Resetting Adam multiplies CapsNet's learning time by {capsnet:.1f} and the CNN's by {cnn:.1f}. "
            + describe_optimiser_state(runs)
        )
    if classes.get("cnn_margin") == "slow":
        softmax, margin = (
            100 * runs.get_values("dip", name, injection).mean() for name in ("cnn", "cnn_margin")
        )
        gain = compute_lead(runs, "cnn_margin", "cnn", injection)
        paragraphs.append(
            f"The margin loss leaves the CNN slow, but takes its dip from {softmax:.0f} points to {margin:.0f}, and "
            f"changes its peak by {format_points(gain)}."
            + " So the dip, which enters the paper's measure, can be changed by the loss alone."
            * bool(softmax > 3 * margin)
        )
    return paragraphs


def describe_optimiser_state(runs: Runs) -> str:
    """Return how much of CapsNet's speed-up remains when both networks reset Adam at the injection."""
    if not {"cnn_reset", "capsnet_reset"} <= set(classify_variants(runs).index):
        return ""
    kept, reset = (
        compute_speedup(runs, f"capsnet{suffix}", f"cnn{suffix}", runs.injections[0]).median()
        for suffix in ("", "_reset")
    )
    widths = runs.results.groupby("network").width.max()
    factors = (
        f"CapsNet (width {widths['capsnet']}) learns {kept:.0f} times sooner than the CNN (width {widths['cnn']}), "
        f"and {reset:.0f} times if both reset Adam."
    )
    if reset < MIN_SPEEDUP:
        return f"The lead depends on Adam's state: {factors}"
    if reset < kept:
        return f"Adam's oversized steps enlarge the lead, but do not create it: {factors}"
    return f"The lead does not come from Adam's state: {factors}"


def describe_fast_start(runs: Runs) -> str:
    """Return which variants of the CNN gain the fast start, and which of CapsNet lose it."""
    classes = classify_variants(runs).filter(list(CHANGES))
    if classes.empty:
        return "This run cannot test whether a CNN can gain the fast start."
    times = runs.results.groupby("network").learning_time
    steps, seed_counts = times.median(), times.size()

    def select_variants(architecture: str, outcome: str) -> list[str]:
        return [name for name in classes.index[classes == outcome] if name.startswith(architecture)]

    def format_sentence(template: str, names: list[str]) -> str:
        changes = [
            f"{CHANGES[name]} ({steps[name]:.0f} steps{', one seed' * bool(seed_counts[name] == 1)})"
            for name in names
        ]
        return template.format(", or with ".join(changes)) * bool(names)

    gained, lost = select_variants("cnn", "fast"), select_variants("capsnet", "slow")
    slow = select_variants("cnn", "slow")
    helped = [name for name in slow if steps["cnn"] / steps[name] >= MIN_SPEEDUP]
    answer = "No variant of the CNN that was run gains the fast start"
    compared = [f"{steps['cnn']:.0f} steps for the plain CNN", f"{steps['capsnet']:.0f} for CapsNet"]
    if gained:
        changes = ", or with ".join(CHANGES[name] for name in gained)
        answer = f"A CNN gains over half of the fast start, on a logarithmic scale, with {changes}"
        compared.insert(1, " or ".join(f"{steps[name]:.0f}" for name in gained) + " with that change")
    sentences = [
        f"**{answer}.** At width {runs.results.width.max()}, the median learning time is {format_list(compared)}.",
        format_sentence("The CNN gains a smaller part with {}.", helped),
        format_sentence("Some of the CNN's seeds are fast with {}.", select_variants("cnn", "mixed")),
        format_sentence("The CNN stays slow with {}.", [name for name in slow if name not in helped]),
        format_sentence("CapsNet loses its fast start with {}.", lost),
        format_sentence("CapsNet loses it in some seeds with {}.", select_variants("capsnet", "mixed")),
        format_sentence("CapsNet stays fast with {}.", select_variants("capsnet", "fast")),
        format_sentence(
            "With {}, the network trains too poorly for a fair test.", select_variants("", "degraded")
        ),
    ]
    if not any(seed_counts[name] >= 3 for name in gained + lost):
        sentences.append(
            "More seeds are needed to settle it." if gained or lost else "So its source is still open."
        )
    return " ".join(filter(None, sentences))


def describe_loss_effect(runs: Runs) -> str:
    """Return CapsNet's lead in peak accuracy over the CNN, with the CNN's own loss and with CapsNet's."""
    if not {"cnn", "cnn_margin", "capsnet"} <= set(classify_variants(runs).index):
        return "This run cannot test how much of CapsNet's accuracy is due to its loss."
    own, equal = (compute_lead(runs, "capsnet", name, runs.injections[0]) for name in ("cnn", "cnn_margin"))
    return (
        f"The loss also bears on accuracy. CapsNet's lead in peak accuracy over the CNN is {format_points(own)}, and "
        f"{format_points(equal)} when both use the margin loss."
    )


def compute_placement_leads(runs: Runs, examples: int) -> dict[str, pd.Series]:
    """Return the peak with `examples` examples minus that with all, for the baselines on each kind of set."""
    names = [
        name for name in ("cnn", "cnn_mismatched", "capsnet", "capsnet_mismatched") if name in runs.networks
    ]
    peaks = partial(runs.get_values, "peak_accuracy")
    return {name: peaks(name, str(examples)) - peaks(name, "full") for name in names}


def describe_placement(leads: dict[str, pd.Series]) -> str:
    """Return whether the lead of few examples is positive, and larger, on the authors' sets in every seed."""
    pairs = [(leads[name], leads[f"{name}_mismatched"]) for name in leads if f"{name}_mismatched" in leads]
    if pairs and all(authors.min() > max(matched.max(), 0) for matched, authors in pairs):
        caveat = " That rests on one seed of each." * all(len(authors) == 1 for _, authors in pairs)
        return (
            f"**Because of how the sets were built.** On the authors' sets, "
            f"the same networks do better with few examples.{caveat}"
        )
    return "This run does not show that the way the sets were built favours few examples."


def describe_memo_controls(runs: Runs) -> str:
    outcomes = [check(runs)[0] for check in (check_convolutional_decoder, check_warmup)]
    if "not tested" in outcomes:
        return "This run cannot test both the decoder and the warm-up."
    if "holds" in outcomes:
        return "**At least one of the two helps as the paper says.** See the verdicts on C7 and C8."
    return f"**Neither helps as the paper says,** at a width of {runs.results.width.max()}."


def format_answer(runs: Runs, start_runs: Runs, examples: int) -> str:
    few_shot = runs.select_runs(f"injection == '{examples}'")
    if classify_variants(few_shot).empty and classify_variants(start_runs).empty:
        times = start_runs.results.groupby("network", sort=False).learning_time
        listed = "; ".join(f"`{name}`, {format_steps(values)}" for name, values in times)
        text = (
            "This run cannot test where the fast start comes from."
            + f" The learning times: {listed}." * bool(listed)
        )
    else:
        sentences = (
            [describe_parts(few_shot)[0], describe_optimiser_state(few_shot)] if few_shot.networks else []
        )
        text = " ".join(filter(None, [*sentences, describe_fast_start(start_runs)]))
    return f"**Our answer.** {text.replace('**', '')}"
