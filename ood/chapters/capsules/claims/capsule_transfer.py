"""Claims C1 to C4 of Gritsevskiy and Korablyov (2018), and the chapter's answer."""

from itertools import chain

from ood.chapters.capsules.claims.comparisons import (
    CLAIMED_SPEEDUP,
    FEW_EXAMPLES,
    Study,
    compute_few_shot_lead,
    compute_noise,
    is_clear_lead,
    is_comparable,
    select_comparisons,
    select_few_shot_runs,
)
from ood.chapters.capsules.claims.findings import (
    describe_accuracy,
    describe_example_counts,
    describe_memo,
    describe_settings,
    describe_speed,
)
from ood.chapters.capsules.claims.learning_rates import (
    describe_equal_rate_leads,
    describe_equal_rate_peaks,
    describe_equal_rate_speedups,
    describe_lost_speedup,
    describe_reversal,
    summarise_reversal,
)
from ood.chapters.capsules.labels import (
    format_factor,
    format_percent,
    format_steps,
)
from ood.chapters.capsules.published import read_published_peaks
from ood.chapters.capsules.runs import (
    MEMO_HEADS,
    REQUIRED_RUNS,
    Runs,
    compute_lead,
    compute_pretraining_lead,
    compute_speedup,
)
from ood.models.pair_networks import NETWORKS
from ood.report import (
    Claim,
    Finding,
    Outcome,
    format_list,
    format_markdown_table,
    format_provenance,
    judge_conditions,
    mark_untested,
    split_sentences,
)


def build_study(
    runs: Runs, matched: Runs | None, paper_width: Runs | None, rate_control: Runs | None = None
) -> Study:
    """Return the study. If `runs` are on matched sets, any runs at the paper's width are the main ones."""
    if paper_width and not runs.is_mismatched:
        return Study(paper_width, runs, rate_control=rate_control)
    return Study(runs, matched, paper_width, rate_control)


def decide_outcome(settings: list[Runs], conditions: list[bool]) -> Outcome:
    return judge_conditions(*conditions, at_paper_scale=any(runs.is_paper_width for runs in settings))


def check_learning_speed(study: Study) -> Finding:
    if not (comparisons := select_comparisons(study, ["full"])):
        return mark_untested(f"{REQUIRED_RUNS}, the CNN and a capsule network at one width, and the full set")
    conditions, rows = [], []
    for runs, networks in comparisons:
        speedups = {name: compute_speedup(runs, name, "cnn", "full") for name in chain(["cnn"], *networks)}
        conditions += [any(speedups[name].min() > 1 for name in heads) for heads in networks]
        conditions += [
            any(speedups[name].median() >= CLAIMED_SPEEDUP for name in heads) for heads in networks
        ]
        rows += [
            [
                runs.format_network(name),
                format_factor(speedup),
                format_steps(runs.get_values("steps_to_recover", name, "full")),
            ]
            for name, speedup in speedups.items()
        ]
    settings = [runs for runs, _ in comparisons]
    evidence = (
        "The factor is the CNN's learning time divided by the network's. The paper's own measure, the steps to "
        "recover, can give a far larger one, but it mixes a dip on the old digits with gains on the new one, and is "
        f"0 for a network that learns nothing. {describe_settings(settings)} "
        + describe_equal_rate_speedups(study.main, study.rate_control)
    ).rstrip()
    evidence += f" {describe_lost_speedup(study.rate_control)}".rstrip()
    evidence += "\n\n" + format_markdown_table(["Network", "Factor", "Steps to recover"], rows)
    return decide_outcome(settings, conditions), evidence


def check_peak_accuracy(study: Study) -> Finding:
    injections = ["100", "full"]
    if not (comparisons := select_comparisons(study, injections)):
        return mark_untested(
            f"{REQUIRED_RUNS}, the CNN and a capsule network at one width, 100 examples and the full set"
        )
    conditions, rows = [], []
    for runs, networks in comparisons:
        leads = {
            name: [compute_lead(runs, name, "cnn", each) for each in injections] for name in chain(*networks)
        }
        conditions += [
            any(is_clear_lead(runs, leads[name][index]) for name in heads)
            for heads in networks
            for index in range(len(injections))
        ]
        noise = f"{100 * compute_noise(runs):.1f}"
        rows += [[runs.format_network(name), *map(format_percent, leads[name]), noise] for name in leads]
    published = read_published_peaks().eval("capsnet - cnn")
    rows.append(["CapsNet, Table 3", *(f"{published[each]:.1f}" for each in injections), "–"])
    settings = [runs for runs, _ in comparisons]
    before = [
        f"{100 * compute_lead(runs, 'capsnet', 'cnn', 'full', 'pre_accuracy').mean():+z.1f} at width "
        f"{runs.results.width.max()}"
        for runs in settings
        if "capsnet" in runs.networks
    ]
    evidence = f"The table gives the lead over the CNN's peak, in points. {describe_settings(settings)}"
    evidence += f" Before the injection, CapsNet's lead is {format_list(before)}." * bool(before)
    evidence += " The matched sets are left out, as their networks' widths differ." * bool(study.matched)
    evidence += (
        " Each network has its own loss, as in the paper; the "
        "[next chapter](capsule_controls.ipynb#can-a-cnn-gain-the-fast-start) measures that effect at one width."
    )
    evidence += f" {describe_reversal(study.rate_control)}".rstrip()
    evidence += f" {describe_equal_rate_peaks(study.main, study.rate_control)}".rstrip()
    evidence += "\n\n" + format_markdown_table(["Network", "100 examples", "All", "Noise"], rows)
    return decide_outcome(settings, conditions), evidence


def check_few_shot_accuracy(study: Study) -> Finding:
    if not (settings := select_few_shot_runs(study)):
        return mark_untested(
            f"{REQUIRED_RUNS}, and the CNN and CapsNet with 50, 100 and all examples, on the authors' sets and "
            "on matched sets"
        )
    conditions, rows = [], []
    for runs in settings:
        sets, noise = "the authors'" if runs.is_mismatched else "matched", f"{100 * compute_noise(runs):.1f}"
        for name in NETWORKS:
            if runs.has_required_runs([name], [*FEW_EXAMPLES, "full"]):
                lead = compute_few_shot_lead(runs, name)
                conditions.append(is_clear_lead(runs, lead))
                rows.append([runs.format_network(name), sets, format_percent(lead), noise])
    evidence = (
        f"{describe_example_counts(study).replace('**', '')} The table gives the lead of few examples over all, in "
        f"points. {describe_settings(settings)} "
        "The [next chapter](capsule_controls.ipynb#why-did-less-data-look-better) compares the two kinds "
        "of set at equal widths.\n\n"
    )
    evidence += format_markdown_table(["Network", "Sets", "Lead", "Noise"], rows)
    return decide_outcome(settings, conditions), evidence


def check_generative_network(study: Study) -> Finding:
    networks = ["capsnet", *MEMO_HEADS]
    settings = [
        runs.select_runs(f"network in {networks}")
        for runs in study.all_runs
        if is_comparable(runs, networks, ["100"])
    ]
    if not settings:
        return mark_untested(f"{REQUIRED_RUNS}, CapsNet and memo at one width, and 100 examples")
    is_slower, is_better, rows = [], [], []
    for runs in settings:
        before = [compute_pretraining_lead(runs, head, "capsnet", "100") for head in MEMO_HEADS]
        after = [compute_lead(runs, head, "capsnet", "100") for head in MEMO_HEADS]
        is_slower.append(all(lead.max() < 0 for lead in before))
        is_better.append(any(is_clear_lead(runs, lead) for lead in after))
        rows += [
            [runs.format_network(head), *map(format_percent, leads)]
            for head, *leads in zip(MEMO_HEADS, before, after, strict=True)
        ]
    slower, better = (
        "" if all(flags) else "not always " if any(flags) else "not " for flags in (is_slower, is_better)
    )
    evidence = (
        f"Memo is {slower}slower before, and {better}better after. The table gives its lead over CapsNet, in points: "
        "in the mean nine-digit accuracy from the warm-up to the injection, and in the peak after 100 examples. "
        f"{describe_settings(settings)} {describe_equal_rate_leads(study.main, study.rate_control)}"
    ).rstrip()
    evidence += "\n\n" + format_markdown_table(["Network", "Before", "After"], rows)
    return decide_outcome(settings, is_better + is_slower * any(is_better)), evidence


CLAIMS = [
    Claim(
        "C1",
        f"Capsule networks adapt to the new digit {CLAIMED_SPEEDUP} times sooner than a CNN.",
        "with the full set, each capsule network has a shorter learning time (our measure, not the paper's) than the "
        f"CNN in every seed, and a median factor of {CLAIMED_SPEEDUP}, at every width; in part if some of that "
        "is so. Memo may use either head.",
        check_learning_speed,
    ),
    Claim(
        "C2",
        "Capsule networks reach a higher accuracy than a CNN.",
        "each capsule network has a clear lead in peak accuracy, with 100 examples and with all, at every width; "
        "in part if in some of those cases. Memo may use either head.",
        check_peak_accuracy,
    ),
    Claim(
        "C3",
        "50 to 100 examples of the new digit are better than the full training set.",
        "the better of the two has a clear lead in peak accuracy over the full set, for each network and width, both "
        "on the authors' sets and on matched sets; in part if in some of those cases.",
        check_few_shot_accuracy,
    ),
    Claim(
        "C4",
        "The generative network learns more slowly than CapsNet before the injection, and beats it after.",
        "both of memo's heads average below CapsNet before the injection in every seed, and one has a clear lead "
        "in peak accuracy after 100 examples, at every width; in part if there is such a lead at some width. "
        "Being slower does not count alone, since a network that is worse throughout is slower too.",
        check_generative_network,
    ),
]


def format_answer(study: Study) -> str:
    """Join the first sentence of each finding. The chapter's sections and verdicts give their figures."""
    findings = [
        describe_speed(study),
        describe_lost_speedup(study.rate_control),
        describe_accuracy(study),
        summarise_reversal(study.rate_control),
        describe_memo(study.main),
        describe_example_counts(study),
    ]
    sentences = (split_sentences(each.replace("**", ""))[0] for each in findings if each)
    text = " ".join(dict.fromkeys(sentences))
    return f"**Our answer.** {text} ({study.main.format_setting()}.) {format_provenance(study.main.results)}"
