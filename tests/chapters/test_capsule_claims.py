from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ood import report
from ood.chapters.capsules.claims import capsule_controls, capsule_transfer, findings
from ood.chapters.capsules.claims.capsule_transfer import build_study
from ood.chapters.capsules.claims.comparisons import Study
from ood.chapters.capsules.claims.few_examples import build_targets, select_augmentation
from ood.chapters.capsules.claims.learning_rates import (
    describe_rates,
    describe_selection,
    describe_sensitivity,
)
from ood.chapters.capsules.costs import count_flops, find_equal_cost_width
from ood.chapters.capsules.labels import format_steps
from ood.chapters.capsules.published import read_published_table
from ood.chapters.capsules.runs import collect_runs, compute_dip, compute_learning_time, drop_undertrained
from ood.sweep import grid

SETTINGS = {"dataset": "mnist", "pre_steps": 8000, "post_steps": 1000, "warmup": 1000, "seed": [0, 1, 2]}
SETTINGS |= {"rate": 0.001, "batch_size": 32, "precision": "float32"}
STEPS = np.concatenate([np.arange(-7600, 1, 400), [1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 300, 500, 1000]])
RANKS = {"cnn": 0, "capsnet": 1, "memo": 2}
SCALE = "not seen at this scale"


def build_runs(jobs, get_changes=lambda job: {}):
    """Return identical runs, except for `get_changes(job)`.

    The accuracy rises over `rise_steps` steps, and falls by `fall` once. The recall jumps at `jump_step`.
    """
    results, curves = [], []
    for index, job in enumerate(jobs):
        row = {"architecture": job.get("variant", "").partition("_")[0], "job": index, "steps_to_recover": 0}
        row |= {"peak_accuracy": 0.9, "pre_old_recall": 0.9, "final_new_recall": 0.9, "hardware": "CPU"}
        row |= {"pre_accuracy": 0.8, "steps_to_learn": 100}
        row |= {"rise_steps": 6000, "fall": 0, "jump_step": 100} | job | get_changes(job)
        results.append(row | {"first_head_peak_accuracy": row.get("first_head_peak", row["peak_accuracy"])})
        old_recall = 0.9 * np.minimum(1, (STEPS + 8000) / row["rise_steps"]) - row["fall"] * (STEPS == -400)
        curve = {
            "job": index,
            "step": STEPS,
            "old_recall": old_recall,
            "new_recall": 0.9 * (STEPS >= row["jump_step"]),
        }
        curve["accuracy"] = 0.88 + 0.005 * (STEPS == 1000)  # a noise of half a point
        curves += [pd.DataFrame(curve | {"head": head}) for head in (0, 1)]
    return collect_runs({"results": pd.DataFrame(results), "curves": pd.concat(curves)})


def build_transfer_runs(get_changes=lambda job: {}, **overrides):
    settings = SETTINGS | {"architecture": list(RANKS), "injection": [50, 100, "full"], "width": 256}
    return build_runs(grid(**settings | {"mismatched": True} | overrides), get_changes)


def relabel_as_matched(runs):
    return replace(runs, results=runs.results.assign(mismatched=False))


def judge_outcomes(module, results):
    return [verdict.outcome for verdict in report.judge_claims(module.CLAIMS, results)]


def get_claimed_changes(job):
    rank = RANKS[job["architecture"]]
    peak = 0.9 + 0.02 * rank - 0.01 * (job["injection"] == "full")
    return {"peak_accuracy": peak, "jump_step": 3 if rank else 200, "rise_steps": 2000 * (1 + rank)}


@pytest.fixture(scope="module")
def claimed():
    return build_transfer_runs(get_claimed_changes)


@pytest.fixture(scope="module")
def identical():
    return build_transfer_runs()


def test_transfer_claims_hold_on_the_claimed_results(claimed):
    assert judge_outcomes(capsule_transfer, Study(claimed, relabel_as_matched(claimed))) == ["holds"] * 4


def test_transfer_claims_fail_on_identical_networks(identical):
    assert (
        judge_outcomes(capsule_transfer, Study(identical, relabel_as_matched(identical)))
        == ["does not hold"] * 4
    )
    narrow = build_transfer_runs(width=64)
    assert judge_outcomes(capsule_transfer, Study(narrow, relabel_as_matched(narrow))) == [SCALE] * 4


def test_few_shot_claim_holds_in_part_if_only_the_authors_sets_show_it(claimed, identical):
    study = Study(claimed, relabel_as_matched(identical))
    assert judge_outcomes(capsule_transfer, study)[2] == "holds in part"
    assert "only on the authors' sets" in capsule_transfer.format_answer(study)
    assert judge_outcomes(capsule_transfer, Study(claimed))[2] == "not tested"


def test_small_speedups_and_leads_within_the_noise_do_not_hold():
    def get_changes(job):
        changes = get_claimed_changes(job)
        return changes | {
            "peak_accuracy": changes["peak_accuracy"] / 10,
            "jump_step": max(20, changes["jump_step"]),
        }

    runs = build_transfer_runs(get_changes)
    study = Study(runs, relabel_as_matched(runs))
    assert judge_outcomes(capsule_transfer, study) == ["holds in part", *["does not hold"] * 3]
    assert "about 10 times sooner than a CNN (3 seeds); the paper's 25" in capsule_transfer.format_answer(
        study
    )


@pytest.mark.parametrize(
    "cnn_steps, has_factor, is_unresolved", [(50, False, True), (100, True, True), (200, True, False)]
)
def test_answer_says_whether_the_papers_measure_gives_its_factor(cnn_steps, has_factor, is_unresolved):
    def get_changes(job):
        return get_claimed_changes(job) | {
            "steps_to_recover": cnn_steps if job["architecture"] == "cnn" else 2
        }

    answer = findings.describe_speed(Study(build_transfer_runs(get_changes)))
    assert ("a factor of over 25" in answer) == has_factor
    assert ("would see no difference" in answer) == is_unresolved


def test_memo_that_is_worse_throughout_does_not_support_its_claim():
    def get_changes(job):
        return get_claimed_changes(job) | {"peak_accuracy": 0.8 if job["architecture"] == "memo" else 0.9}

    study = Study(build_transfer_runs(get_changes))
    outcome, evidence = capsule_transfer.check_generative_network(study)
    assert outcome == "does not hold" and "Memo is slower before, and not better after" in evidence


def test_claims_must_hold_at_every_width(claimed, identical):
    narrow = replace(claimed, results=claimed.results.assign(width=64))
    matched = relabel_as_matched(narrow)
    assert judge_outcomes(capsule_transfer, Study(narrow, matched, claimed)) == ["holds"] * 4
    study = Study(narrow, matched, identical)
    assert judge_outcomes(capsule_transfer, study) == ["holds in part"] * 4
    assert "It goes from 2.0 to 0.0 points with 100 examples" in findings.describe_accuracy(study)
    answer = capsule_transfer.format_answer(study)
    assert "(3 seeds there). " in answer and "points" not in answer


def test_answer_names_the_settings_that_change_with_the_width(claimed, identical):
    narrow = replace(claimed, results=claimed.results.assign(width=64))
    wide = replace(identical, results=identical.results.assign(batch_size=128, precision="bfloat16"))
    answer = capsule_transfer.format_answer(Study(narrow, None, wide))
    assert "(3 seeds there, with a change of batch size and precision too)" in answer


def test_answer_compares_memo_with_the_cnn(claimed, identical):
    answer = capsule_transfer.format_answer(Study(identical))
    assert "memo, learns no sooner than the CNN" in answer and "neither output has a clear lead" in answer
    answer = capsule_transfer.format_answer(Study(claimed))
    assert (
        "and sooner by its capsules alone; with all examples, at least one output has a clear lead" in answer
    )
    assert "memo" not in capsule_transfer.format_answer(Study(claimed.select_runs("network != 'memo'")))


def test_memo_is_judged_by_its_better_head():
    def get_changes(job):
        return get_claimed_changes(job) | (
            {"peak_accuracy": 0.5, "first_head_peak": 0.99} if job["architecture"] == "memo" else {}
        )

    outcomes = judge_outcomes(capsule_transfer, Study(build_transfer_runs(get_changes)))
    assert (outcomes[1], outcomes[3]) == ("holds", "holds")


@pytest.mark.parametrize(
    "overrides, get_changes",
    [
        ({"seed": [0, 1], "width": 64}, get_claimed_changes),
        ({"seed": 0, "pre_steps": 300}, get_claimed_changes),
        ({"seed": 0}, lambda job: get_claimed_changes(job) | {"width": 256 + 8 * RANKS[job["architecture"]]}),
    ],
    ids=["two narrow seeds", "short training", "unequal widths"],
)
def test_transfer_claims_are_untested_without_a_fair_comparison(overrides, get_changes):
    assert (
        judge_outcomes(capsule_transfer, Study(build_transfer_runs(get_changes, **overrides)))
        == ["not tested"] * 4
    )


@pytest.mark.parametrize("memo_accuracy, is_dropped", [(0.6, True), (0.85, False)])
def test_failed_training_is_reported_and_supports_no_verdict(claimed, memo_accuracy, is_dropped):
    accuracies = claimed.results.network.map({"memo": memo_accuracy}).fillna(0.9)
    runs = drop_undertrained(replace(claimed, results=claimed.results.assign(pre_old_recall=accuracies)))
    assert ("memo_first_head" not in set(runs.curves.network)) == is_dropped
    assert (judge_outcomes(capsule_transfer, Study(runs))[3] == "not tested") == is_dropped
    assert ("is 60% for *memo* and 90%" in findings.describe_undertrained(runs)) == is_dropped
    assert ("its training failed" in findings.describe_settings([runs])) == is_dropped


def test_runs_on_the_authors_sets_are_the_main_ones(claimed):
    matched = build_transfer_runs(mismatched=False, seed=0, architecture="cnn")
    assert build_study(matched, None, claimed).main is claimed
    assert build_study(matched, None, None).main is matched


def build_rate_runs(low_rate_changes):
    """Return runs at two rates. Except for `low_rate_changes`, CapsNet is the faster and peaks higher."""

    def get_changes(job):
        changes = get_claimed_changes(job) | {"validation_accuracy": 0.9, "jump_step": 100}
        changes |= {"jump_step": 10, "steps_to_learn": 10} if job["architecture"] == "capsnet" else {}
        return changes | (low_rate_changes.get(job["architecture"], {}) if job["rate"] < 0.001 else {})

    return build_transfer_runs(get_changes, rate=[0.0002, 0.001], seed=0, injection=100)


def test_answer_and_verdict_report_an_order_that_depends_on_the_rate(claimed):
    sentence = "1.0 points above CapsNet; at the rates that validation selects, CapsNet's lead is +2.0"
    changes = {  # the CNN's higher peak at the low rate must not select that rate
        "cnn": {"peak_accuracy": 0.91, "validation_accuracy": 0.89},
        "capsnet": {"peak_accuracy": 0.9, "validation_accuracy": 0.89, "jump_step": 200},
    }
    reversed_order = build_rate_runs(changes)
    study = Study(claimed, rate_control=reversed_order)
    assert "rates that we tried, the CNN peaks higher" in capsule_transfer.format_answer(study)
    assert sentence in capsule_transfer.check_peak_accuracy(study)[1]
    assert "at some rates, and their order in peak accuracy changes" in describe_rates(reversed_order)
    assert "At 0.0002 its speed-up is 0.5, and its lead in peak accuracy -1.0 points" in describe_rates(
        reversed_order
    )
    short = replace(reversed_order, results=reversed_order.results.assign(pre_steps=300))
    assert "learning rate" not in capsule_transfer.format_answer(Study(claimed, rate_control=short))

    same_order = build_rate_runs({})
    assert "learning rate" not in capsule_transfer.format_answer(Study(claimed, rate_control=same_order))
    assert "at each rate tried, and their order in peak accuracy stays the same" in describe_rates(same_order)


@pytest.mark.parametrize("steps_to_learn, is_reported", [(70, False), (100, True), (np.nan, True)])
def test_answer_and_verdict_report_a_rate_without_a_speedup(claimed, steps_to_learn, is_reported):
    study = Study(claimed, rate_control=build_rate_runs({"capsnet": {"steps_to_learn": steps_to_learn}}))
    sentence = "rate of 0.0002, CapsNet reaches a recall of 0.8 no sooner than the CNN (one seed)."
    assert (sentence in capsule_transfer.format_answer(study)) == is_reported
    assert (sentence in capsule_transfer.check_learning_speed(study)[1]) == is_reported


def test_rates_are_selected_on_validation_accuracy_and_not_on_the_peak():
    changes = {
        "cnn": {"validation_accuracy": 0.89},
        "capsnet": {"validation_accuracy": 0.89, "peak_accuracy": 0.99},
        "memo": {"validation_accuracy": 0.95, "peak_accuracy": 0.87, "first_head_peak": 0.93},
    }
    runs = build_rate_runs(changes)
    assert "memo,** whose validation accuracy is 90.0% at 0.001 and 95.0% at 0.0002" in describe_sensitivity(
        runs
    )
    assert describe_selection(runs) == (
        "Validation selects 0.001 for CNN, 0.001 for CapsNet and 0.0002 for memo. At those rates, memo's peak "
        "differs from CapsNet's by -5.0 points, and its first head's by +1.0 points."
    )


def test_captions_and_verdicts_name_a_rate_that_only_memo_has(claimed):
    runs = build_transfer_runs(lambda job: {"rate": 0.0002} if job["architecture"] == "memo" else {})
    expected = "3 seeds (memo at a learning rate of 0.0002)."
    assert expected in runs.format_source()
    for check in (capsule_transfer.check_learning_speed, capsule_transfer.check_generative_network):
        assert expected in check(Study(runs))[1]
    for same_rates in (claimed, build_rate_runs({}), runs.select_runs("network == 'memo'")):
        assert "learning rate" not in same_rates.format_source()


def test_verdicts_on_memo_give_the_comparison_at_an_equal_rate(claimed):
    main = build_transfer_runs(lambda job: {"rate": 0.0002} if job["architecture"] == "memo" else {})
    changes = {
        "capsnet": {"rise_steps": 1},
        "memo": {"jump_step": 10, "rise_steps": 1, "fall": 0.18, "first_head_peak": 0.91},
    }  # a fall of 18 points at one of the 18 evaluations after the warm-up
    control = build_rate_runs(changes)
    study = Study(main, rate_control=control)
    assert (
        "(100 examples, one seed), the factor is 10.0 for memo"
        in capsule_transfer.check_learning_speed(study)[1]
    )
    assert (
        "memo's lead is -1.0 before and +2.0 after, and its first head's -1.0 before and -1.0 after"
        in (capsule_transfer.check_generative_network(study)[1])
    )
    assert (
        "memo's lead is +4.0 points, and its first head's +1.0"
        in capsule_transfer.check_peak_accuracy(study)[1]
    )
    other_rate = control.select_runs("rate == 0.001")
    for without_comparison in (Study(claimed, rate_control=control), Study(main, rate_control=other_rate)):
        assert "memo's rate" not in capsule_transfer.check_generative_network(without_comparison)[1]


def build_control_runs(changes, width=256):
    jobs = grid(**SETTINGS, width=width, variant=["memo_dense", "memo_no_warmup"], injection="none")
    jobs += grid(**SETTINGS, width=width, variant=["capsnet", "capsnet_no_spare"], injection=100)
    jobs += grid(**SETTINGS, width=width, variant=["memo", "memo_all_ten"], injection=[100, "full"])
    return build_runs(jobs, lambda job: changes.get(job["variant"], {}))


def test_control_claims_can_hold_and_fail():
    claimed = {"memo": {"rise_steps": 1600, "fall": 0.1}, "memo_all_ten": {"peak_accuracy": 0.85}}
    claimed["capsnet_no_spare"] = {"jump_step": 500, "final_new_recall": 0.5}
    assert judge_outcomes(capsule_controls, build_control_runs(claimed)) == ["holds"] * 4
    contrary = {"memo_no_warmup": {"rise_steps": 4000}}
    assert judge_outcomes(capsule_controls, build_control_runs(contrary)) == ["does not hold"] * 4
    narrow = build_control_runs({}, width=16)  # C8 holds here if the warm-up's steps are not counted
    assert judge_outcomes(capsule_controls, narrow) == [SCALE] * 3 + ["holds in part"]
    assert judge_outcomes(capsule_controls, narrow.select_runs("seed < 2")) == ["not tested"] * 4


def test_variants_are_classified_against_both_baselines():
    changes = {
        "cnn": {},
        "capsnet": {"jump_step": 5},
        "cnn_direct": {"jump_step": 10},
        "cnn_length": {"jump_step": 50},
        "capsnet_logit": {"jump_step": 100},
        "capsnet_no_squash": {"jump_step": 100, "pre_old_recall": 0.8},
    }
    jobs = grid(**SETTINGS, width=32, injection=100, variant=[*changes, "cnn_margin"])
    runs = build_runs(jobs, lambda job: changes.get(job["variant"], {"jump_step": 100 if job["seed"] else 5}))
    assert capsule_controls.classify_variants(runs).tolist() == [
        "slow",
        "fast",
        "fast",
        "slow",
        "slow",
        "degraded",
        "mixed",
    ]
    text = capsule_controls.describe_fast_start(runs)
    assert "logarithmic scale, with no hidden layer" in text and "loses its fast start with logits" in text
    helped = build_runs(
        jobs, lambda job: {"jump_step": {"capsnet": 2, "cnn_length": 30}.get(job["variant"], 100)}
    )
    assert "gains a smaller part with only lengths" in capsule_controls.describe_fast_start(helped)
    assert "0.0 points" in capsule_controls.describe_loss_effect(runs)
    assert "cannot test" in capsule_controls.describe_loss_effect(runs.select_runs("network != 'cnn_margin'"))
    unexplained = runs.select_runs("network not in ['cnn_direct', 'capsnet_logit']")
    assert "still open" in capsule_controls.describe_fast_start(unexplained) and "still open" not in text
    assert capsule_controls.classify_variants(build_runs(jobs)).empty  # there is no fast start to explain


@pytest.mark.parametrize(
    "reset_step, expected", [(100, "depends on"), (20, "enlarge the lead"), (5, "does not come from")]
)
def test_answer_states_the_effect_of_resetting_adam(reset_step, expected):
    steps = {"cnn": 100, "cnn_reset": 100, "capsnet": 5, "capsnet_reset": reset_step}
    jobs = grid(**SETTINGS, width=32, injection=100, variant=list(steps))
    runs = build_runs(jobs, lambda job: {"jump_step": steps[job["variant"]]})
    assert expected in capsule_controls.format_answer(runs, runs, 100)


def test_placement_is_the_explanation_only_if_it_raises_the_lead():
    small, large = pd.Series([-0.002, 0.001]), pd.Series([0.01])
    assert "Because" in capsule_controls.describe_placement({"cnn": small, "cnn_mismatched": large})
    assert "does not show" in capsule_controls.describe_placement({"cnn": large, "cnn_mismatched": large})


def test_learning_time_matches_closed_forms():
    steps = np.unique(np.geomspace(1, 1000, 2000).round())
    assert compute_learning_time(pd.Series(0.9 * (steps >= 40), steps)) == pytest.approx(40, rel=0.02)
    assert compute_learning_time(pd.Series(0.0, [0, 1, 1000, 2000])) == pytest.approx(1000)
    ramp = pd.Series([0, 0, 0.8, 1], [1, 10, 90, 1000])  # linear in log(step): the geometric mean of its ends
    assert compute_learning_time(ramp) == pytest.approx(30)


def test_learning_time_hardly_depends_on_the_first_crossing():
    steps = [1, 30, 100, 200, 300, 500, 700, 1000]
    early, late = ([0, 0, 0.6, recall, 0.78, 0.79, 0.85, 0.9] for recall in (0.81, 0.79))  # at 200 and at 700
    assert compute_learning_time(pd.Series(late, steps)) == pytest.approx(
        compute_learning_time(pd.Series(early, steps)), rel=0.01
    )


def test_dip_ignores_the_pretraining():
    assert compute_dip(pd.Series([0.1, 0.9, 0.7, 0.95], [-9, 0, 5, 10])) == pytest.approx(0.2)


def test_first_crossings_are_interpolated():
    curves = pd.DataFrame(
        {"rising": [0.2, 0.6, 0.8, 0.82], "noisy": [0.6, 0.5, 1.0, 0.7]}, [100, 200, 300, 400]
    )
    level, steps = capsule_controls.find_first_crossings(curves)
    assert (level, *steps) == pytest.approx((0.8, 300, 250))


def test_a_level_that_is_not_reached_sorts_last():
    assert format_steps(pd.Series([np.nan, 1000, 5])) == "1,000 (5 to not reached)"
    assert format_steps(pd.Series([np.nan])) == "not reached"


def test_flops_match_a_count_by_hand():
    multiplications = 81 * (32 * 28**2 + 32 * 64 * 20**2 + 64 * 64 * 6**2) + 6**2 * 64 * 256 + 256 * 10
    assert count_flops("cnn", 64) == 2 * multiplications
    assert find_equal_cost_width(64) == 48


def test_appendix_2_has_the_values_that_the_chapter_describes():
    rows = read_published_table("appendix-2").query("architecture == 'cnn' and step > 125_009")
    values = rows.groupby("injection").value
    assert values.size()["full"] == 46 and (values.first() < 0.3).all()


def test_augmentation_is_selected_on_the_first_seeds_validation_accuracy():
    rows = pd.DataFrame({"seed": [0, 0, 1], "bend": [False, True, True], "final_accuracy": [1, 0.97, 0.97]})
    rows = rows.assign(validation_final_accuracy=[0.8, 0.9, 0.1], pre_old_recall=0.98, final_old_recall=0.96)
    rows = rows.assign(dataset="mnist", held_out=6, examples=100, imprint=True)
    assert select_augmentation(rows).bend.tolist() == [True, True]
    assert build_targets(rows, rows[:0])[0].ours.startswith("97.0%")
    assert build_targets(rows.assign(member_count=3), rows[:0])[0].how == "an ensemble of 3 residual CNNs"
    assert build_targets(rows.assign(held_out=3), rows[:0])[0].ours == "not run"
    (target,) = build_targets(rows[:0], rows)
    assert target.ours == "not run" and "97.0%" in target.how
