"""The findings of `capsule_transfer` as sentences, for its sections, verdicts and answer."""

import pandas as pd

from ood.chapters.capsules.claims.comparisons import (
    CLAIMED_SPEEDUP,
    Study,
    compute_few_shot_lead,
    compute_noise,
    is_clear_lead,
    is_comparable,
    select_few_shot_runs,
)
from ood.chapters.capsules.labels import (
    NETWORK_NAMES,
    format_injection,
    format_points,
    format_steps,
)
from ood.chapters.capsules.published import read_published_peaks
from ood.chapters.capsules.runs import (
    MEMO_HEADS,
    PAPER_WIDTH,
    Runs,
    compute_lead,
    compute_speedup,
)
from ood.report import (
    format_list,
    format_seed_count,
)

PAPER_EVALUATION_INTERVAL = 100  # steps
MIN_REPORTED_SPEEDUP = 1.5  # below this, the answer says "no sooner"
TRAINING_SETTINGS = {"pre_steps": "training length", "batch_size": "batch size", "precision": "precision"}
NEEDS_BOTH = "A comparison needs both the CNN and CapsNet."


def describe_settings(settings: list[Runs]) -> str:
    """Return the width and seeds of each of the `settings`, and whether memo is missing or has its own rate."""
    sentences = []
    for runs in settings:
        reason = "not run" if runs.undertrained is None else "its training failed"
        sentences.append(
            runs.format_setting_and_rate() + f" (memo: {reason})" * ("memo" not in runs.networks)
        )
    return " ".join(f"{sentence}." for sentence in sentences)


def describe_undertrained(runs: Runs | None) -> str:
    """Return a paragraph on the networks that `runs` leave out because their training failed."""
    if not runs or runs.undertrained is None:
        return ""
    rows = runs.undertrained
    names = format_list(NETWORK_NAMES[name] for name in rows.architecture.unique())
    accuracies = format_list(
        f"{accuracy:.0%} for *{NETWORK_NAMES[name]}*"
        for name, accuracy in rows.groupby("network").pre_old_recall.mean().items()
    )
    return (
        f"**At width {rows.width.max()}, our training of {names} failed, so no figure or "
        f"verdict uses it.** After {rows.pre_steps.max():,} steps in {format_list(rows.precision.unique())} at a "
        f"learning rate of {rows.rate.max():g}, the only one tried, the nine-digit accuracy is {accuracies} "
        f"({format_seed_count(rows.seed.nunique())}). The other "
        f"networks average {runs.results.pre_old_recall.mean():.0%}. That is no evidence against the paper's "
        "network, which trained far longer."
    )


def describe_speed(study: Study) -> str:
    """Return whether CapsNet learns the new digit sooner than the CNN, in a sentence."""
    runs = study.main
    speedup = compute_speedup(runs, "capsnet", "cnn", runs.injections[-1]).median()
    if pd.isna(speedup):
        return NEEDS_BOTH
    if speedup < MIN_REPORTED_SPEEDUP:
        return "**In this run CapsNet learns the new digit no sooner than the CNN, or hardly.**"
    finding = f"CapsNet learns a new digit about {speedup:.0f} times sooner than a CNN"
    if not is_comparable(runs, ["cnn", "capsnet"], ["full"]):
        return f"**{finding} in this run.**"
    capsnet, cnn = (runs.get_values("steps_to_recover", name, "full") for name in ("capsnet", "cnn"))
    text = (
        f"**{finding} ({format_seed_count(runs.results.seed.nunique())}); the paper's {CLAIMED_SPEEDUP} is by another "
        "measure.** We time the rise in the new digit's recall, with all examples. The paper counts the steps to "
        f"regain the old accuracy, here {format_steps(capsnet)} for CapsNet and {format_steps(cnn)} for the CNN."
    )
    # The first evaluation is at step 1, so 0 steps count as 1.
    if cnn.median() > CLAIMED_SPEEDUP * max(capsnet.median(), 1):
        text += f" That is a factor of over {CLAIMED_SPEEDUP}."
    if (pd.concat([capsnet, cnn]) <= PAPER_EVALUATION_INTERVAL).all():
        text += f" But the paper evaluates every {PAPER_EVALUATION_INTERVAL} steps, and would see no difference here."
    return text


def _describe_confounds(first: Runs, second: Runs) -> str:
    """Return a clause that names the `TRAINING_SETTINGS` in which the runs differ, if there are any."""
    names = [
        name
        for column, name in TRAINING_SETTINGS.items()
        if set(first.results[column]) != set(second.results[column])
    ]
    return f", with a change of {format_list(names)} too" * bool(names)


def describe_accuracy(study: Study) -> str:
    """Return whether CapsNet peaks above the CNN, in a sentence."""
    runs, injection = study.main, study.main.get_typical_injection()
    if (lead := compute_lead(runs, "capsnet", "cnn", injection)).empty:
        return NEEDS_BOTH
    if not is_comparable(runs, ["cnn", "capsnet"], [injection, "full"]):
        return f"This run cannot test whether CapsNet ends more accurate. Its peak differs by {format_points(lead)}."
    examples, size = format_injection(injection), f"{100 * abs(lead.mean()):.1f} points"
    if (wide := study.paper_width) and injection in wide.injections:
        wide_lead = compute_lead(wide, "capsnet", "cnn", injection)
        if is_clear_lead(runs, lead) and wide_lead.mean() < lead.mean() - compute_noise(wide):
            changes = format_list(
                f"from {100 * compute_lead(runs, 'capsnet', 'cnn', each).mean():.1f} to "
                f"{100 * compute_lead(wide, 'capsnet', 'cnn', each).mean():.1f} points with {format_injection(each)}"
                for each in (injection, "full")
            )
            change = "shrinks" if wide_lead.mean() > 0 else "vanishes"
            return (
                f"**CapsNet's lead in peak accuracy {change} from width {runs.results.width.max()} to the paper's "
                f"{PAPER_WIDTH}** ({format_seed_count(len(wide_lead))} there{_describe_confounds(runs, wide)}). "
                f"It goes {changes}."
            )
    if is_clear_lead(runs, lead):
        return f"**CapsNet ends more accurate than a CNN of equal width,** by {size} with {examples}."
    if is_clear_lead(runs, -lead):
        return f"**CapsNet ends less accurate than a CNN of equal width,** by {size} with {examples}."
    return f"**With {examples} CapsNet ends about as accurate as a CNN of equal width.**"


def describe_memo(runs: Runs) -> str:
    """Return whether each of memo's heads learns sooner than the CNN, and whether either peaks above it."""
    if not is_comparable(runs, ["cnn", *MEMO_HEADS], ["full"]):
        return ""
    speedups = [compute_speedup(runs, head, "cnn", "full").median() for head in MEMO_HEADS]
    second, first = ("no sooner" if each < MIN_REPORTED_SPEEDUP else "sooner" for each in speedups)
    is_better = any(is_clear_lead(runs, compute_lead(runs, head, "cnn", "full")) for head in MEMO_HEADS)
    return (
        f"The paper's best network, memo{' (here at a learning rate of its own)' if runs.memo_rate else ''}, learns "
        f"{second} than the CNN when it classifies its own drawings, and {first} by its capsules alone; "
        f"with all examples, {'at least one' if is_better else 'neither'} output has a clear lead in peak accuracy."
    )


def describe_example_counts(study: Study) -> str:
    """Return whether 50 to 100 examples are better than all, in a sentence."""
    if not (settings := select_few_shot_runs(study)):
        return "This run cannot test whether few examples are better than all."
    with_lead = [
        runs
        for runs in settings
        if any(is_clear_lead(runs, compute_few_shot_lead(runs, name)) for name in ("cnn", "capsnet"))
    ]
    if not with_lead:
        return "**Few examples are no better than all.**"
    if all(runs.is_mismatched for runs in with_lead):
        return (
            "**50 to 100 examples beat the full set only on the authors' sets,** whose full set is built "
            "differently from the test set."
        )
    return "**Few examples can be better than all, even when every set is built in the same way.**"


def describe_replication(runs: Runs) -> str:
    """Return how far our peaks lie from Table 3's, for each of its two networks."""
    published, sentences = read_published_peaks() / 100, []
    for name in published.columns.intersection(runs.networks):
        ours = runs.results[runs.results.network == name].groupby("injection").peak_accuracy.mean()
        if len(errors := 100 * (ours - published[name]).dropna()):
            direction = "above" if errors.min() > 0 else "below" if errors.max() < 0 else ""
            size = f"{errors.abs().min():.1f} to {errors.abs().max():.1f} points {direction}"
            size = size if direction else f"within {errors.abs().max():.1f} points of"
            sentences.append(f"our {NETWORK_NAMES[name]} peaks {size} Table 3's")
    return f"**At a width of {runs.results.width.max()}, {format_list(sentences)}.**" * bool(sentences)
