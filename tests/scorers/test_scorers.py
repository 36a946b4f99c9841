"""What every scorer must do, and the scores that are plain functions."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import DEVICES, Y
from fake_cuda import FakeCudaMode
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from ood.errors import UserError
from ood.scorers import EVM, KNN, LOF, Combiner, Mahalanobis, energy, max_softmax, p_values, scaled_sum

SCORERS = [
    Mahalanobis(),
    Mahalanobis(per_class=True, shrink=True),
    Mahalanobis(normalise=True, relative=True),
    KNN(),
    KNN(metric="cosine", per_class=True),
    LOF(k=5),
    LOF(k=5, metric="cosine", per_class=True),
    EVM(tail=8),
]
for each in SCORERS:  # test_detector_interface.py covers the threshold
    each.false_alarm_rate = None


def skip_if_rows_are_normalised(scorer):
    if getattr(scorer, "normalise", False) or getattr(scorer, "metric", "") == "cosine":
        pytest.skip("this scorer sees only directions")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", SCORERS, ids=str)
class TestEveryScorer:
    @pytest.fixture
    def scorer(self, kind, device):
        return clone(kind).set_params(device=device)

    def test_distant_points_score_higher(self, scorer, points):
        skip_if_rows_are_normalised(scorer)
        X, new = points
        assert scorer.fit(X, Y).outlier_score(new + 100).min() > scorer.outlier_score(new).max()

    def test_clones_and_pickles(self, scorer, points):
        X, new = points
        expected = scorer.fit(X, Y).outlier_score(new)
        assert_allclose(clone(scorer).fit(X, Y).outlier_score(new), expected)
        assert b"torch" not in pickle.dumps(scorer)
        assert_allclose(pickle.loads(pickle.dumps(scorer)).outlier_score(new), expected)

    @pytest.mark.parametrize(
        "form", [pd.DataFrame, np.ndarray.tolist, np.float32, lambda x: torch.tensor(x, requires_grad=True)]
    )
    def test_any_container_gives_the_same_scores(self, scorer, points, form):
        X, new = points
        expected = scorer.fit(X, Y).outlier_score(new)
        assert_allclose(scorer.fit(form(X), Y).outlier_score(form(new)), expected, rtol=1e-3)

    def test_scores_are_batch_invariant(self, scorer, points):
        X, new = points
        assert_allclose(scorer.fit(X, Y).outlier_score(new[7:8]), scorer.outlier_score(new)[7:8])

    @pytest.mark.parametrize("classes", [None, Y[:30]], ids=["nearest", "predicted"])
    def test_gradient_equals_finite_differences(self, scorer, points, classes):
        if isinstance(scorer, EVM):
            pytest.skip("the EVM has no gradient")
        X, new = points
        score = scorer.fit(X, Y).outlier_score
        differences = [
            (score(new + step, classes) - score(new - step, classes)) / 2e-6 for step in 1e-6 * np.eye(4)
        ]
        assert_allclose(scorer.score_gradient(new, classes), np.transpose(differences), atol=1e-4, rtol=1e-4)
        assert np.isfinite(scorer.score_gradient(X)).all()

    def test_scores_are_translation_invariant(self, scorer, points):
        skip_if_rows_are_normalised(scorer)
        X, new = points
        expected = scorer.fit(X, Y).outlier_score(new)
        assert_allclose(scorer.fit(X + 1e8, Y).outlier_score(new + 1e8), expected, rtol=1e-5)

    def test_inputs_are_neither_modified_nor_aliased(self, scorer, points):
        X, new = points
        before = X.copy()
        expected = scorer.fit(X, Y).outlier_score(new)
        assert np.array_equal(X, before)
        X[:] = 0
        assert_allclose(scorer.outlier_score(new), expected)

    def test_change_in_constant_feature_scores_high(self, scorer, points):
        skip_if_rows_are_normalised(scorer)
        X, new = (np.c_[part, np.zeros(len(part))] for part in points)
        ordinary = scorer.fit(X, Y).outlier_score(new)
        new[:, -1] = 1000
        moved = scorer.outlier_score(new)
        assert np.isfinite(moved).all() and np.median(moved) > ordinary.max()

    def test_fewer_samples_than_features(self, scorer, rng):
        X = rng.normal(size=(40, 64)).astype(np.float32)
        scores = scorer.fit(X[:20], Y[:20]).outlier_score(X)
        assert np.isfinite(scores).all()

    def test_invalid_input_raises_descriptive_error(self, scorer, points):
        X, new = points
        with pytest.raises(NotFittedError):
            scorer.outlier_score(new)
        scorer.fit(X, Y)
        for bad, cause in [
            (new[:, :1], "expecting 4 features"),
            (new * np.nan, "NaN"),
            (new[:0], "0 sample"),
        ]:
            with pytest.raises(ValueError, match=cause):
                scorer.outlier_score(bad)

    def test_negative_strides_are_accepted_and_sparse_input_is_rejected(self, scorer, points):
        X, new = points
        assert_allclose(
            scorer.fit(X[::-1], Y[::-1]).outlier_score(new[:1][::-1]), scorer.outlier_score(new)[:1]
        )
        for sparse in csr_array(new), torch.tensor(new).to_sparse():
            with pytest.raises((TypeError, UserError), match="Sparse"):
                scorer.outlier_score(sparse)

    def test_failed_refit_leaves_scorer_unfitted(self, scorer, points):
        X, new = points
        with pytest.raises(UserError):
            scorer.fit(X, Y).fit(X[:2], [0, 1])
        with pytest.raises(NotFittedError):
            scorer.outlier_score(new)

    def test_string_labels_match_integer_labels(self, scorer, points):
        X, new = points
        names = np.array(["shirt", "coat"])
        expected = scorer.fit(X, torch.tensor(Y)).outlier_score(new, Y[:30])
        assert_allclose(scorer.fit(X, pd.Series(names[Y])).outlier_score(new, list(names[Y[:30]])), expected)
        with pytest.raises(UserError, match="Class 'hat' was not among"):
            scorer.outlier_score(new[:1], ["hat"])
        with pytest.raises(UserError, match="30 rows but 1 class labels"):
            scorer.outlier_score(new, ["coat"])


def test_scaled_sum_matches_hand_computed_values():
    scores, held_out = [np.array([4.0, 8]), np.array([10.0, 0])], [np.array([0.0, 4]), np.array([0.0, 10])]
    assert_allclose(scaled_sum(scores, held_out), [4 / 2 + 10 / 5, 8 / 2])
    assert_allclose(scaled_sum(scores, [held_out[0], np.full(3, 0.1)]), [4 / 2 + 10, 8 / 2])


@pytest.mark.parametrize("temperature", [1, 10])
def test_softmax_and_energy_follow_their_definitions(rng, temperature):
    logits = torch.tensor(rng.normal(size=(50, 5)))
    top = (logits / temperature).softmax(1).amax(1)
    assert_allclose(max_softmax(logits, temperature), ((1 - top) / top).log())
    assert_allclose(energy(logits, temperature), -temperature * (logits / temperature).exp().sum(1).log())


def test_confident_predictions_do_not_tie():
    assert max_softmax([[900, 0], [800, 0]]).tolist() == [-900, -800]


@pytest.mark.parametrize("estimator", [Mahalanobis(), KNN(), Combiner()], ids=str)
@pytest.mark.parametrize("columns", [[3, 5, 7, 9], pd.MultiIndex.from_product([["a", "b"], [0, 1]])])
def test_reordered_non_string_columns_are_rejected(estimator, columns, points):
    X, new = (pd.DataFrame(part, columns=columns) for part in points)
    assert_allclose(estimator.fit(X).outlier_score(new), estimator.outlier_score(points[1]))
    with pytest.raises(UserError, match="column names"):
        estimator.outlier_score(new.iloc[:, ::-1])


def test_scaled_sum_of_float16_scores_does_not_overflow():
    scores = np.float16([[100, 500, 900]])
    assert_allclose(scaled_sum(scores, scores), np.array([100, 500, 900]) / np.std([100, 500, 900]))


def test_bfloat16_tensors_that_require_gradients_are_accepted():
    scores = torch.tensor([[1.0, 2], [3, 6]], dtype=torch.bfloat16, requires_grad=True)
    assert_allclose(Combiner().fit(scores).outlier_score(scores), [2, 6])
    assert_allclose(scaled_sum(scores.T, scores.T), [2, 6])
    assert_allclose(p_values(scores[1], scores[0]), [1 / 3, 1 / 3])


def test_fitted_state_stays_on_the_device_and_loads_without_one(points, monkeypatch):
    X, new = points
    expected = LOF().fit(X).outlier_score(new)
    with monkeypatch.context() as patch, FakeCudaMode():
        patch.setattr(torch.cuda, "is_available", lambda: True)
        scorer = LOF().fit(X)
        assert_allclose(scorer.outlier_score(new), expected)
        (index,) = scorer.search_indices_.values()
        assert_allclose(scorer.outlier_score(torch.tensor(new, device="cuda")), expected)
        assert index.points.is_cuda and list(scorer.search_indices_.values()) == [index]
        pickled = pickle.dumps(scorer)
    assert_allclose(pickle.loads(pickled).outlier_score(new), expected)
