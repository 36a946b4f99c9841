from itertools import product

import numpy as np
import pytest
import torch
from conftest import Y
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.covariance import EmpiricalCovariance, LedoitWolf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from ood.errors import UserError
from ood.scorers import Mahalanobis


@pytest.mark.parametrize("inverse", ["floored", "pseudo", "plain"])
def test_mahalanobis_matches_scipy(points, inverse):
    X, new = points
    expected = cdist(new, [X.mean(0)], "mahalanobis", VI=np.linalg.inv(np.cov(X.T, bias=True)))[:, 0]
    assert_allclose(Mahalanobis(inverse=inverse).fit(X).outlier_score(new), expected)


def test_mahalanobis_is_invariant_to_feature_scale(points):
    X, new = points
    units = np.array([1e-6, 1, 1e3, 1e6])
    assert_allclose(
        Mahalanobis().fit(X * units).outlier_score(new * units), Mahalanobis().fit(X).outlier_score(new)
    )


def test_redundant_features_affect_only_the_plain_inverse(points, rng):
    X, new = points
    widen = rng.normal(size=(4, 40))
    wide, wide_new = (np.float32(part @ widen) for part in points)
    expected = Mahalanobis().fit(X).outlier_score(new)
    for inverse in ("floored", "pseudo"):
        fitted = Mahalanobis(inverse=inverse).fit(wide)
        assert fitted.rank_ == 4
        assert_allclose(fitted.outlier_score(wide_new), expected, rtol=1e-3)
    assert not np.allclose(Mahalanobis(inverse="plain").fit(wide).outlier_score(wide_new), expected, rtol=0.5)


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("shrink", [False, True])
def test_class_distances_match_scikit_learn_across_tiles(points, per_class, shrink, monkeypatch):
    monkeypatch.setattr("ood.scorers.mahalanobis.TILE", 16)
    monkeypatch.setattr("ood.scorers.mahalanobis.STRIP", 3)
    X, new = points
    X = X + Y[:, None]
    means = np.stack([X[Y == c].mean(0) for c in (0, 1)])
    residuals = X - means[Y]
    estimator = (LedoitWolf if shrink else EmpiricalCovariance)(assume_centered=True)
    expected = np.sqrt(
        [
            estimator.fit(residuals[Y == c] if per_class else residuals).mahalanobis(new - means[c])
            for c in (0, 1)
        ]
    )
    fitted = Mahalanobis(per_class=per_class, shrink=shrink).fit(X, Y)
    assert_allclose(fitted.outlier_score(new), expected.min(0))
    assert_allclose(fitted.outlier_score(new, Y[:30]), expected[Y[:30], np.arange(30)])


FLOAT32_CASES = {  # how the features are changed, and whether float32 products still suffice
    "independent": (lambda x: x, True),
    "mixed units": (lambda x: x * np.logspace(-6, 6, 200), True),
    "nearly collinear": (lambda x: np.c_[x[:, 1:], x[:, 1] + 1e-3 * x[:, 0]], False),
    "constant feature": (lambda x: np.c_[x[:, 1:], np.ones(len(x))], False),
    "far from the origin": (lambda x: x + 1e7, False),
    "tiny": (lambda x: 1e-22 * x, False),
    "huge": (lambda x: 1e22 * x, False),
}


@pytest.mark.parametrize("case", FLOAT32_CASES)
def test_float32_products_are_used_only_where_they_match_float64(rng, case):
    transform, expected_flag = FLOAT32_CASES[case]
    X, new = np.split(np.float32(transform(rng.normal(size=(850, 200)))), [800])
    new[0, 0] = 1e30  # its square overflows in float32
    with torch.autocast("cpu", torch.bfloat16):
        scorer = Mahalanobis(false_alarm_rate=None).fit(X)
        actual = scorer.outlier_score(new)
    assert scorer.gaussians_[0].is_well_conditioned == expected_flag
    assert_allclose(actual, clone(scorer).fit(np.float64(X)).outlier_score(new), rtol=1e-5)


def test_normalised_and_relative_follow_their_definitions(points):
    X, new = points
    expected = Mahalanobis().fit(normalize(X), Y).outlier_score(normalize(new))
    assert_allclose(Mahalanobis(normalise=True).fit(X, Y).outlier_score(new), expected)
    expected = Mahalanobis().fit(X, Y).outlier_score(new) ** 2 - EmpiricalCovariance().fit(X).mahalanobis(new)
    assert_allclose(Mahalanobis(relative=True).fit(X, Y).outlier_score(new), expected)


def test_change_in_constant_feature_dominates_score(points):
    X, new = (np.c_[part, np.zeros(len(part))] for part in points)
    fitted = Mahalanobis().fit(X)
    assert fitted.outlier_score([[0, 0, 0, 0, 1000]]) > 1000 * fitted.outlier_score(new).max()


@pytest.mark.parametrize("inverse", ["floored", "pseudo", "plain"])
def test_singular_covariance_gives_no_negative_or_nan_distance(rng, inverse):
    X = rng.normal(size=(40, 64)).astype(np.float32)
    assert (Mahalanobis(inverse=inverse).fit(X[:20]).outlier_score(X) >= 0).all()


def test_invalid_options_raise_user_error(points):
    X = points[0]
    with pytest.raises(UserError, match="Did you mean 'pseudo'"):
        Mahalanobis(inverse="psuedo").fit(X)
    with pytest.raises(UserError, match="two classes"):
        Mahalanobis(relative=True).fit(X)
    with pytest.raises(UserError, match="Class 7 has only one point"):
        Mahalanobis(per_class=True).fit(X, [7] + [0] * 99)


def test_nearest_class_matches_linear_discriminant_analysis(points):
    X, new = points
    names = np.array(["shirt", "coat"])[Y]
    expected = LinearDiscriminantAnalysis().fit(X, names).predict(new)
    assert np.array_equal(Mahalanobis().fit(X, names).nearest_class(new), expected)


def test_relative_distance_shrinks_only_the_within_class_covariance(points):
    X, new = points
    X = X + 3 * Y[:, None]
    means = np.stack([X[Y == c].mean(0) for c in (0, 1)])
    within = LedoitWolf(assume_centered=True).fit(X - means[Y]).covariance_
    total = within + np.cov(means[Y].T, bias=True)
    to_class = cdist(new, means, "mahalanobis", VI=np.linalg.inv(within)).min(1)
    to_all = cdist(new, [X.mean(0)], "mahalanobis", VI=np.linalg.inv(total))[:, 0]
    assert_allclose(
        Mahalanobis(relative=True, shrink=True).fit(X, Y).outlier_score(new), to_class**2 - to_all**2
    )


@pytest.mark.parametrize("inverse", ["floored", "pseudo", "plain"])
def test_every_option_combination_detects_an_unseen_class(rng, inverse):
    labels, scales = np.arange(800) % 4, np.logspace(0, -1, 20)
    means = 3 * rng.normal(size=(4, 20))
    means[3] = means[:3].mean(0)
    X = (means[labels] + rng.normal(size=(800, 20))) * scales
    train = (labels < 3) & (np.arange(800) < 600)
    for values in product([False, True], repeat=4):
        options = dict(zip(["per_class", "shrink", "normalise", "relative"], values, strict=True))
        scorer = Mahalanobis(**options, inverse=inverse, false_alarm_rate=None).fit(X[train], labels[train])
        assert roc_auc_score(labels[600:] == 3, scorer.outlier_score(X[600:])) > 0.99, options


def test_relative_pseudo_inverse_rejects_classes_of_lower_rank(rng):
    with pytest.raises(UserError, match="rank 9 and that of all classes 19"):
        Mahalanobis(per_class=True, relative=True, inverse="pseudo").fit(rng.normal(size=(20, 30)), Y[:20])
