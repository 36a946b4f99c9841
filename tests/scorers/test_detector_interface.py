"""The scorers as scikit-learn outlier detectors."""

import numpy as np
import pytest
from conftest import Y
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils.estimator_checks import check_estimator

from ood.errors import UserError
from ood.scorers import EVM, KNN, LOF, Mahalanobis, PerLayer, Scorer, p_values


class DistanceToMean(Scorer):
    def fit(self, X, y=None):
        self.mean_ = np.mean(X, axis=0)
        return self

    def outlier_score(self, X, classes=None):
        return np.linalg.norm(X - self.mean_, axis=1)


@pytest.mark.filterwarnings("ignore:.*(LOF|EVM) (uses|was given)")
@pytest.mark.parametrize("scorer", [Mahalanobis(), KNN(), LOF(), EVM()], ids=str)
def test_scikit_learn_estimator_checks_pass(scorer):
    assert len(check_estimator(scorer, on_skip=None)) > 40


@pytest.mark.parametrize(
    "scorer",
    [Mahalanobis(), Mahalanobis(shrink=True), KNN(1), LOF(per_class=True), EVM(), DistanceToMean()],
    ids=str,
)
def test_predict_flags_new_inliers_at_the_false_alarm_rate(scorer, rng):
    X, new = rng.normal(size=(2, 1000, 60))
    assert np.mean(scorer.fit(X, np.arange(1000) % 2).predict(new) == -1) == pytest.approx(0.05, abs=0.03)
    assert (scorer.predict(new[:9] + 9) == -1).all()
    assert_allclose(scorer.decision_function(new[:9]) + scorer.offset_, -scorer.outlier_score(new[:9]))


@pytest.mark.parametrize("scorer", [Mahalanobis(), Mahalanobis(per_class=True), KNN(3)], ids=str)
def test_threshold_equals_that_of_explicit_leave_one_out_refits(scorer, points):
    X, y = points[0][:39] + Y[:39, None] / 2, Y[:39]
    threshold = -scorer.set_params(false_alarm_rate=0.25).fit(X, y).offset_
    scorer.set_params(false_alarm_rate=None)
    scores = [scorer.fit(np.delete(X, i, 0), np.delete(y, i)).outlier_score(X[[i]])[0] for i in range(39)]
    assert threshold == pytest.approx(np.sort(scores)[-10])


def test_calibrate_matches_conformal_p_values(points, rng):
    X, held_out = points
    scorer, new = KNN(false_alarm_rate=None).fit(X), rng.normal(size=(200, 4)) * 2
    with pytest.raises(NotFittedError, match="Call calibrate"):
        scorer.predict(new)
    expected = p_values(scorer.outlier_score(new), scorer.outlier_score(held_out)) <= 0.2
    assert np.array_equal(scorer.calibrate(held_out, 0.2).predict(new) == -1, expected)
    assert not hasattr(scorer.fit(X), "offset_")
    with pytest.raises(UserError, match="requires 99 held-out rows; got 30"):
        scorer.calibrate(held_out, 0.01)


def test_undersampled_pseudo_inverse_scores_but_has_no_threshold(rng):
    X = rng.normal(size=(20, 30))
    scorer = Mahalanobis(inverse="pseudo").fit(X)
    assert_allclose(scorer.outlier_score(X), np.sqrt(19))
    with pytest.raises(NotFittedError, match="fewer rows than features"):
        scorer.predict(X)


def test_pipeline_scores_transformed_features(points):
    X = points[0]
    assert_allclose(
        make_pipeline(StandardScaler(), LOF()).fit(X).score_samples(X),
        -LOF().fit(scale(X)).outlier_score(scale(X)),
        rtol=1e-6,
    )


def test_grid_search_selects_k_by_validation_auroc(points):
    X, labels = np.r_[points[0], points[1] + 3], np.r_[np.ones(100), -np.ones(30)]
    split, ks = (np.arange(70), np.arange(70, 130)), [60, 20, 2]
    search = GridSearchCV(KNN(), {"k": ks}, scoring="roc_auc", cv=[split], refit=False).fit(X, labels)
    expected = [roc_auc_score(labels[70:] < 0, KNN(k).fit(X[:70]).outlier_score(X[70:])) for k in ks]
    assert_allclose(search.cv_results_["mean_test_score"], expected)
    assert search.best_params_ == {"k": ks[np.argmax(expected)]} != {"k": 60}


def test_subclass_with_two_methods_works_per_layer(points):
    X, new = points
    scores = PerLayer(DistanceToMean()).fit([X, 2 * X]).outlier_scores([new, 2 * new])
    assert_allclose(scores, np.linalg.norm(new - X.mean(0), axis=1)[:, None] * [1, 2])
