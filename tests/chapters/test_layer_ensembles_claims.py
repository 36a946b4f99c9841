"""The verdicts, answer and model selection of the `layer_ensembles` chapter."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from ood.chapters.lof import networks
from ood.chapters.lof.claims.layer_ensembles import correct_intervals, format_answer, judge_ensembles
from ood.chapters.lof.claims.szyc import read_published_tables
from ood.chapters.lof.claims.untuned import list_targets, select_scorers
from ood.chapters.lof.figures.recipes import compare_recipes, compute_length_effect
from ood.chapters.lof.figures.untuned import BASELINES, select_short_controls
from ood.sweep import records

MAIN_JOB, SHORT_JOB = "13b3b625", "44b6619b"  # ResNet-18 by SGD for 100 epochs, and by Muon for 18
OUTSIDE_JOB = "e602ee1d"
UNTUNED_JOBS = ["9413703d", "077f7441", "6ef058ec"]  # from scratch, frozen and fine-tuned


def read_jobs(*job_ids):
    return records.read_records("layer_ensembles", "study", job_ids)


def make_tables(is_favourable, backbone="resnet18"):
    """Return the recorded layout, with values that support every claim or none."""
    tables, sign = read_jobs(MAIN_JOB, SHORT_JOB), 1 if is_favourable else -1
    tables["results"] = tables["results"].assign(
        backbone=backbone, lead=0.1 * sign, lead_low=0.1 * sign - 0.01, lead_high=0.1 * sign + 0.01
    )
    tables["epsilons"][["lead", "lead_low", "lead_high"]] = np.array([0, -0.01, 0.01]) - 0.1 * sign
    tables["neighbours"]["auroc"] = 0.8 + tables["neighbours"].k * (0 if is_favourable else 0.001)
    tables["splits"]["tnr_at_95_tpr_std"] = 0 if is_favourable else 0.1
    tables["timing"]["ms_per_image"] = np.where(
        tables["timing"].method == "lof", 11 if is_favourable else 4, 1
    )
    return tables


def judge_tables(tables):
    return {verdict.id: verdict.outcome for verdict in judge_ensembles(networks.label_networks(tables))}


def test_published_tables_are_complete():
    table = read_published_tables().set_index(["table", "model", "unknown", "method"])
    assert table.shape == (42, 5) and table.notna().all(axis=None)
    assert table.auroc["Table 1", "ResNet-101", "cifar100", "lof_d"] == pytest.approx(0.9316)


@pytest.mark.parametrize(
    "is_favourable, backbone, expected",
    [
        (True, "resnet18", "holds"),
        (False, "resnet18", "not seen at this scale"),
        (False, "resnet101", "does not hold"),
    ],
)
def test_every_rule_can_hold_and_fail(is_favourable, backbone, expected):
    outcomes = judge_tables(make_tables(is_favourable, backbone))
    assert outcomes.pop("L8") == ("holds" if is_favourable else "does not hold")  # at any scale
    assert set(outcomes.values()) == {expected}


@pytest.mark.parametrize("change", [{"known": "mnist"}, {"epochs": 30}, {"optimiser": "muon"}, {"width": 16}])
def test_claims_are_untested_without_standard_recipe(change):
    tables = make_tables(True)
    assert set(judge_tables(tables | {"results": tables["results"].assign(**change)}).values()) == {
        "not tested"
    }


def test_short_control_does_not_affect_verdicts():
    tables = make_tables(True)
    tables["results"].loc[tables["results"].job == SHORT_JOB, ["lead", "lead_low"]] = -1
    assert set(judge_tables(tables).values()) == {"holds"}


@pytest.mark.parametrize("claim_id, unknown", [("L3", "cifar100"), ("L4", "svhn")])
def test_evidence_reports_only_a_failing_control(claim_id, unknown):
    tables = make_tables(True)
    is_failing = tables["results"].eval("job == @SHORT_JOB and method == 'lof' and unknown == @unknown")
    tables["results"].loc[is_failing, ["lead", "lead_low", "lead_high"]] = -0.02, -0.03, -0.01
    evidence = {each.id: each.evidence for each in judge_ensembles(networks.label_networks(tables))}
    expected = "fails for LOF on ResNet-18, Muon, 18 epochs, with -0.020 (-0.030 to -0.010)."
    assert expected in evidence.pop(claim_id)
    assert "short controls" not in "".join(evidence.values())


@pytest.mark.parametrize("unperturbed_auroc, is_reported", [(0.85, True), (0.75, False)])
def test_hard_pair_reports_the_lead_over_a_stronger_unperturbed_baseline(unperturbed_auroc, is_reported):
    tables = make_tables(True)
    aurocs = {"mahalanobis": 0.8, "mahalanobis_pseudo": unperturbed_auroc, "lof": 0.86, "lof_d": 0.9}
    tables["results"]["auroc"] = tables["results"].method.map(aurocs)
    evidence = judge_ensembles(networks.label_networks(tables))[0].evidence
    assert ("at ε = 0 is +0.010." in evidence) == ("ε = 0" in evidence) == is_reported


def test_second_seed_can_weaken_verdicts():
    tables = make_tables(True)
    second_seed = tables["results"].query("job == @MAIN_JOB").assign(job="second", seed=1, tnr_at_95_tpr=0.0)
    second_seed.loc[second_seed.method == "lof", ["lead", "lead_low"]] = -0.01
    outcomes = judge_tables(tables | {"results": pd.concat([tables["results"], second_seed])})
    assert outcomes["L3"] == outcomes["L4"] == outcomes["L9"] == "holds in part"


@pytest.mark.parametrize("z_score, expected", [(2.9, "holds"), (3.2, "holds in part")])
def test_perturbation_gain_must_survive_correction(z_score, expected):
    """With 24 comparisons, the two-sided threshold is z = 3.08."""
    tables = make_tables(True)
    index = tables["epsilons"].query("job == @MAIN_JOB and method == 'lof' and epsilon > 0").index[0]
    tables["epsilons"].loc[index, ["lead", "lead_low", "lead_high"]] = 0.01 * (
        z_score + np.array([0, -1.96, 1.96])
    )
    assert judge_tables(tables)["L5"] == expected


def test_corrected_intervals_match_scipy():
    low, high = norm.interval(0.95, 0.2, 0.05)
    corrected = correct_intervals(pd.DataFrame({"lead": [0.2] * 10, "lead_low": low, "lead_high": high}))
    assert corrected.loc[0, ["lead_low", "lead_high"]].tolist() == pytest.approx(
        norm.interval(0.995, 0.2, 0.05)
    )


@pytest.mark.parametrize(
    "aurocs, expected",
    [
        (
            {"lof_d": 0.88, "max_softmax": 0.95},
            "LOF_D beats the Mahalanobis ensemble, but the classifier's",
        ),
        (
            {"lof_d": 0.6, "max_softmax": 0.6},
            "trails the Mahalanobis ensemble, and the classifier's own softmax trails",
        ),
        ({"mahalanobis": 0.7, "lof_d": 0.8, "mahalanobis_normalised": 0.9}, "overtakes LOF_D"),
    ],
)
def test_answer_follows_results(aurocs, expected):
    tables = read_jobs(MAIN_JOB)
    results = tables["results"]
    results["auroc"] = results.method.map(aurocs).where(results.unknown == "cifar100").fillna(results.auroc)
    assert expected in format_answer(networks.label_networks(tables))


@pytest.mark.parametrize(("outside_auroc", "expected"), [(0.95, "the same"), (0.5, "another")])
def test_answer_compares_order_on_other_standard_networks(outside_auroc, expected):
    tables = read_jobs(MAIN_JOB, SHORT_JOB, OUTSIDE_JOB)
    results = tables["results"] = tables["results"].sort_values("epochs", ascending=False)
    results.loc[(results.job == OUTSIDE_JOB) & (results.method == "max_softmax"), "auroc"] = outside_auroc
    answer = format_answer(networks.label_networks(tables))
    assert f"On the outside ResNet-56, the three rank in {expected} order." in answer
    assert "Muon" not in answer


@pytest.mark.parametrize("has_lead", [True, False])
def test_answer_reports_the_untuned_and_energy_leads_only_if_present(has_lead):
    tables = read_jobs(MAIN_JOB)
    results = tables["results"]
    results.loc[results.method == "energy", "tnr_at_95_tpr"] = float(has_lead)
    is_changed = results.eval("method == 'lof_d' and tuned_on == 'other' and unknown == 'svhn'")
    results.loc[is_changed, "auroc"] = float(has_lead)
    answer = format_answer(networks.label_networks(tables))
    assert ("LOF_D beats Mahalanobis against every set" in answer) == has_lead
    assert ("energy score more still" in answer) == has_lead


def test_paper_records_extend_only_their_own_experiment():
    paper = records.read_records("layer_ensembles", "paper")
    ensembles = networks.label_networks(read_jobs(MAIN_JOB), paper)
    assert "ResNet-101, SGD, 30 epochs" in set(ensembles["layers"].network)
    assert not ensembles["results"].query("epochs == 30").is_standard.any()
    assert "60bf49f9" not in set(networks.label_networks(read_jobs(*UNTUNED_JOBS), paper)["results"].job)


def test_last_layer_results_count_each_network_once():
    ensembles, untuned = (networks.label_networks(read_jobs(job)) for job in (SHORT_JOB, UNTUNED_JOBS[0]))
    alone, both = (networks.collect_last_layer_results(ensembles, each) for each in ({}, untuned))
    assert set(both.job) == {UNTUNED_JOBS[0]}
    pairs = alone.merge(both, on=["method", "unknown"])
    assert len(pairs) == 14 and np.allclose(pairs.auroc_x, pairs.auroc_y, atol=1e-3)


def test_selection_ignores_test_auroc():
    results = networks.label_networks(read_jobs(*UNTUNED_JOBS))["results"]
    expected = [target.how for target in list_targets(select_scorers(results))]
    assert [
        target.how for target in list_targets(select_scorers(results.assign(auroc=1 - results.auroc)))
    ] == expected
    assert "Muon" in expected[0] and "fine-tuned" in expected[1]


def test_withheld_classes_select_scorer_of_their_network():
    results = networks.label_networks(read_jobs(*UNTUNED_JOBS))["results"]
    withheld = pd.DataFrame({"method": ["knn", "lof"], "validation_auroc": [0.8, 0.9], "size": 196})
    withheld = withheld.assign(backbone="vit_small_patch14_dinov2.lvd142m", training="fine-tuned")
    assert set(select_scorers(results, withheld).query("method == 'lof'").job) == {UNTUNED_JOBS[2]}


def test_recipe_pairs_differ_in_one_setting():
    recipes = {"weight_decay": [5e-4, 0, 5e-4, 0], "epochs": [18, 18, 100, 30], "auroc": [0.7, 0.6, 0.8, 0.5]}
    rows = pd.DataFrame(recipes).assign(network=list("abcd"), backbone="resnet18", width=64, optimiser="sgd")
    rows["precision"] = ["float32", "float32", "bfloat16", "float32"]
    assert compare_recipes(rows, "epochs").is_same_precision.tolist() == [True, False]
    assert compare_recipes(rows, "weight_decay")[["before", "after"]].to_numpy().tolist() == [[0.6, 0.7]]
    assert compare_recipes(rows, "epochs")[["before", "after"]].to_numpy().tolist() == [
        [0.6, 0.5],
        [0.7, 0.8],
    ]


@pytest.mark.parametrize(
    "changes, is_selected",
    [
        ({}, True),
        ({"epochs": 100}, False),
        ({"width": 16}, False),
        ({"optimiser": "muon"}, False),
        ({"weight_decay": 0.0}, False),
        ({"method": "energy"}, False),
    ],
)
def test_short_control_has_every_baseline_and_differs_only_in_epochs(changes, is_selected):
    recipe = {"job": "a", "backbone": "resnet18", "width": 64, "optimiser": "sgd", "epochs": 18}
    results = pd.DataFrame({"method": BASELINES}).assign(**recipe | changes)
    selected = select_short_controls(networks.label_networks({"results": results})["results"])
    assert len(selected) == is_selected * len(BASELINES)


@pytest.mark.parametrize("unknown_length, expected", [(1, 1), (2, 0.5), (8, 0)])
def test_length_effect_follows_the_unknown_length(unknown_length, expected):
    known = pd.DataFrame({"length": 2, "distance": [4.0, 5.0] * 50})
    effect = compute_length_effect(known, known.assign(length=unknown_length))
    assert (effect["length"], effect["distance"], effect["distance / length"]) == (expected, 0.5, expected)
    assert (effect["min_lead_over_distance"] > 0) == (expected == 1)
    assert effect["min_lead_over_length"] <= 0
