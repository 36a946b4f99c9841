import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit
from scipy.stats import norm
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from ood.errors import UserError
from ood.metrics import compare, compute_metric_intervals, evaluate

tied_scores = st.lists(st.integers(-8, 8), min_size=1, max_size=60)


@given(tied_scores, tied_scores)
def test_metrics_match_scikit_learn(known, unknown):
    scores, is_unknown = np.r_[known, unknown], np.r_[np.zeros(len(known)), np.ones(len(unknown))]
    fpr, tpr, _ = roc_curve(is_unknown, scores, drop_intermediate=False)
    fpr_in, tpr_in, _ = roc_curve(1 - is_unknown, -scores, drop_intermediate=False)
    actual_values = evaluate(known, unknown)
    assert (
        0 <= actual_values.pop("auroc_low") <= actual_values["auroc"] <= actual_values.pop("auroc_high") <= 1
    )
    assert actual_values == pytest.approx(
        {
            "auroc": roc_auc_score(is_unknown, scores),
            "tnr_at_95_tpr": 1 - fpr_in[tpr_in >= 0.95][0],
            "fpr_at_95_tpr_unknown_positive": fpr[tpr >= 0.95][0],
            "detection_accuracy": (tpr + 1 - fpr).max() / 2,
            "aupr_in": average_precision_score(1 - is_unknown, -scores),
            "aupr_out": average_precision_score(is_unknown, scores),
        }
    )


def test_large_scores_do_not_saturate():
    assert evaluate([20, 21], [30, 31])["auroc"] == 1


def test_constant_scores_give_class_prevalence_as_aupr():
    metrics = evaluate(np.ones(90), np.ones(10))
    assert (metrics["aupr_in"], metrics["aupr_out"], metrics["auroc"]) == pytest.approx((0.9, 0.1, 0.5))


def test_both_conventions_for_fpr95_are_given():
    metrics = evaluate(np.arange(1, 101), [0] * 10 + [200] * 90)
    assert metrics["tnr_at_95_tpr"] == pytest.approx(0.9)
    assert metrics["fpr_at_95_tpr_unknown_positive"] == 1


def test_interval_uses_delongs_variance():
    rng = np.random.default_rng(0)
    known, unknown = rng.integers(0, 9, 40), rng.integers(3, 12, 25)
    wins = (unknown[:, None] > known) + 0.5 * (unknown[:, None] == known)
    error = np.sqrt(wins.mean(0).var(ddof=1) / 40 + wins.mean(1).var(ddof=1) / 25)
    metrics, auroc = evaluate(known, unknown), wins.mean()
    half_width = (logit(metrics["auroc_high"]) - logit(metrics["auroc_low"])) / 2
    assert half_width * auroc * (1 - auroc) == pytest.approx(norm.ppf(0.975) * error)


def test_auroc_interval_has_nominal_coverage():
    rng, truth = np.random.default_rng(0), norm.cdf(2 / np.sqrt(2))
    runs = [evaluate(rng.normal(size=100), rng.normal(2, size=300)) for _ in range(1000)]
    assert np.mean([m["auroc_low"] <= truth <= m["auroc_high"] for m in runs]) == pytest.approx(
        0.95, abs=0.02
    )


def test_perfect_auroc_interval_narrows_with_sample_size():
    few, many = (evaluate(np.zeros(n), np.ones(n))["auroc_low"] for n in (3, 3000))
    assert few < 0.5 < 0.99 < many < 1


@pytest.mark.parametrize("bad, cause", [([], "non-empty"), ([[1, 2]], "shape"), ([1, np.nan], "NaN")])
def test_invalid_scores_raise_user_error(bad, cause):
    with pytest.raises(UserError, match=f"unknown scores.*{cause}"):
        evaluate([1, 2], bad)


def test_paired_interval_has_nominal_coverage_and_is_narrower(rng):
    true, covered = norm.cdf(1.2 / 2**0.5) - norm.cdf(1 / 2**0.5), []
    for _ in range(500):
        actual_values, reference = rng.multivariate_normal(
            [0, 0], [[1, 0.95], [0.95, 1]], (2, 200)
        ).transpose(2, 0, 1)
        actual = compare((actual_values[0], actual_values[1] + 1.2), (reference[0], reference[1] + 1))
        covered.append(actual["lead_low"] < true < actual["lead_high"])
    assert np.mean(covered) == pytest.approx(0.95, abs=0.025)
    alone = evaluate(reference[0], reference[1] + 1)
    assert actual["lead_high"] - actual["lead_low"] < (alone["auroc_high"] - alone["auroc_low"]) / 2
    with pytest.raises(UserError, match="same inputs"):
        compare(([1, 2], [3, 4]), ([1, 2, 3], [3, 4]))


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [False, False, True, True], [1.0, 1.0, -1.0, -1.0]])
def test_scikit_learn_argument_order_raises_user_error(labels):
    with pytest.raises(UserError, match="binary labels"):
        evaluate(labels, [0.1, 0.4, 0.35, 0.8])


def test_binary_scores_are_not_mistaken_for_labels():
    assert evaluate([0, 0, 0, 1], [0, 1, 1, 1])["auroc"] == 0.75


def test_bfloat16_tensors_that_require_gradients_are_accepted():
    known, unknown = torch.tensor([[1.0, 3], [2, 4]], dtype=torch.bfloat16, requires_grad=True)
    assert evaluate(known, unknown) == evaluate(list(known), unknown) == evaluate([1, 3], [2, 4])
    assert compare((known, unknown), (unknown, known))["lead"] == 0.5


def test_bootstrap_interval_matches_binomial_interval():
    metrics = compute_metric_intervals(np.zeros(500), np.r_[-np.ones(100), np.ones(300)])
    expected = 0.75 + norm.ppf([0.025, 0.975]) * np.sqrt(0.75 * 0.25 / 400)
    assert [metrics["tnr_at_95_tpr_low"], metrics["tnr_at_95_tpr_high"]] == pytest.approx(expected, abs=0.01)
    assert compute_metric_intervals([0, 0, 0], [1, 1, 1])["aupr_in_low"] < 0.5


def test_import_loads_neither_torch_nor_scipy():
    code = "import sys, ood.metrics; print(any(name in sys.modules for name in ('torch', 'scipy')))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(__file__).parents[1])
        == "False\n"
    )


def test_labels_that_count_from_one_raise_user_error():
    with pytest.raises(UserError, match="binary labels"):
        evaluate([1, 1, 2, 2], [0.1, 0.4, 0.35, 0.8])
