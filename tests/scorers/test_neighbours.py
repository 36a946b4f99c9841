import numpy as np
import pytest
import torch
from conftest import DEVICES, Y
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.stats import weibull_min
from sklearn.neighbors import LocalOutlierFactor

from ood.errors import UserError
from ood.scorers import EVM, KNN, LOF, search
from ood.scorers.search import CandidateSearch, find_nearest_neighbours

DISTRIBUTIONS = {
    "ordinary": lambda x: x,
    "tied": np.round,
    "tight clusters, far apart": lambda x: x + 1e5 * np.sign(x[:, :1]),
    "one code for a missing value": lambda x: (
        x + 1e10 * np.outer(np.arange(len(x)) == 0, np.arange(x.shape[1]) == 0)
    ),
    "one row that overflows": lambda x: x * np.where(np.arange(len(x)) == 0, 1e20, 1)[:, None],
    "tight clusters, very far apart": lambda x: x + 1e12 * np.sign(x[:, :1]),
    "huge": lambda x: 1e25 * x,
    "almost too small to square": lambda x: 1e-20 * x,
    "tiny": lambda x: 1e-25 * x,
}


@pytest.mark.parametrize("shape", DISTRIBUTIONS)
@settings(max_examples=20)
@given(st.integers(1, 400), st.integers(1, 40), st.integers(1, 30), st.sampled_from([np.float32, np.float64]))
def test_search_is_exact(shape, n, d, k, dtype):
    rng, k = np.random.default_rng(n), min(k, n)
    points, queries = (DISTRIBUTIONS[shape](rng.normal(size=(size, d))).astype(dtype) for size in (n, 300))
    distances, rows = find_nearest_neighbours(torch.tensor(queries), torch.tensor(points), k)
    all_distances = cdist(queries, points)
    assert_allclose(distances, np.sort(all_distances)[:, :k], rtol=1e-5)
    assert_allclose(distances, np.take_along_axis(all_distances, rows.numpy(), 1), rtol=1e-5)
    assert all(len(set(actual)) == k for actual in rows.tolist())


@pytest.mark.parametrize("shape", DISTRIBUTIONS)
@pytest.mark.parametrize("n, d", [(3000, 40), (17_000, 3)], ids=["convolution", "tree"])
def test_large_search_is_exact(rng, shape, n, d, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(search, "BLOCK", 2976)  # the last block is almost all padding
    points, queries = (
        DISTRIBUTIONS[shape](rng.normal(size=(size, d))).astype(np.float32) for size in (n, 400)
    )
    distances, rows = find_nearest_neighbours(torch.tensor(queries), torch.tensor(points), 7)
    all_distances = cdist(queries, points)
    assert_allclose(distances, np.sort(all_distances)[:, :7], rtol=1e-5)
    assert_allclose(distances, np.take_along_axis(all_distances, rows.numpy(), 1), rtol=1e-5)


@pytest.mark.parametrize("shape", DISTRIBUTIONS)
@pytest.mark.parametrize("k", [1, 70])
def test_symmetric_search_is_exact(rng, shape, k, monkeypatch):
    monkeypatch.setattr(search, "SQUARE_BLOCK", 192)
    points = torch.tensor(DISTRIBUTIONS[shape](rng.normal(size=(390, 256))).astype(np.float32))
    distances, rows = find_nearest_neighbours(points, points, k + 1)
    all_distances = cdist(points, points)
    assert_allclose(distances, np.sort(all_distances)[:, : k + 1], rtol=1e-5)
    assert_allclose(distances, np.take_along_axis(all_distances, rows.numpy(), 1), rtol=1e-5)


@pytest.mark.parametrize("n, d", [(900, 20), (2100, 20), (2100, 256)])
def test_float32_verifies_ordinary_queries(rng, n, d):
    points = torch.tensor(rng.normal(size=(n, d)), dtype=torch.float32)
    assert CandidateSearch(points, torch.float32).search(points, 5)[2].float().mean() < 0.01


@pytest.mark.parametrize("shape", DISTRIBUTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_lower_bounds_do_not_exceed_distances(rng, shape, dtype):
    # Every coordinate rounds the same way in bfloat16, which is the worst case.
    signs = rng.choice([-1, 1], (96, 512)) * np.where(rng.random((96, 1)) < 0.5, 1.0039, 1.004)
    x = DISTRIBUTIONS[shape](np.r_[signs, -signs, rng.normal(size=(192, 512))]).astype(np.float32)
    x[288:] = -x[192:288]  # the centre is 0
    candidates = CandidateSearch(torch.tensor(x), dtype)
    bounds = candidates.compute_bounds(candidates.rounded, candidates.squared_norms, slice(None))
    assert (~bounds.isfinite() | (bounds <= torch.tensor(cdist(x, x, "sqeuclidean")))).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", ["ordinary", "tight clusters, far apart"])
def test_bfloat16_search_is_exact(rng, shape, device, monkeypatch):
    monkeypatch.setattr(search, "_select_dtypes", lambda *_: [torch.bfloat16, torch.float32, torch.float64])
    x = DISTRIBUTIONS[shape](rng.normal(size=(800, 128))).astype(np.float32)
    points = torch.tensor(x, device=device)
    assert_allclose(
        find_nearest_neighbours(points, points, 9)[0].cpu(),
        np.sort(cdist(x, x))[:, :9],
        rtol=1e-5,
    )


def test_search_is_exact_under_autocast(rng):
    points = torch.tensor(rng.normal(size=(500, 64)), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert_allclose(
            find_nearest_neighbours(points, points, 5)[0], np.sort(cdist(points, points))[:, :5], rtol=1e-5
        )


def compute_reference_lof(X, new, k, metric="euclidean"):
    return -LocalOutlierFactor(k, metric=metric, novelty=True).fit(X).score_samples(new)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_lof_and_knn_match_references_for_every_k(rng, metric):
    X, new = np.split(np.float32(rng.normal(size=(700, 30)) ** 2), [400])
    together = LOF(20, metric=metric).fit(X).scores_by_k(new, [1, 7, 20])
    for column, k in enumerate([1, 7, 20]):
        lof, knn = compute_reference_lof(X, new, k, metric), np.sort(cdist(new, X, metric))[:, k - 1]
        assert_allclose(LOF(k, metric=metric).fit(X).outlier_score(new), lof, rtol=1e-5)
        assert_allclose(KNN(k, metric=metric).fit(X).outlier_score(new), knn, rtol=1e-5)
        assert_allclose([together["lof"][:, column], together["knn"][:, column]], [lof, knn], rtol=1e-5)


def test_per_class_lof_uses_the_predicted_class_or_else_the_nearest(points):
    X, new = points
    X = X + Y[:, None]
    each = np.stack([compute_reference_lof(X[Y == c], new, 10) for c in (0, 1)])
    closest = cdist(new, [X[Y == c].mean(0) for c in (0, 1)]).argmin(1)
    fitted = LOF(10, per_class=True).fit(X, Y)
    assert_allclose(fitted.outlier_score(new, Y[:30]), each[Y[:30], np.arange(30)])
    assert_allclose(fitted.outlier_score(new), each[closest, np.arange(30)])


@pytest.mark.parametrize("copies", [10, 500])
@pytest.mark.parametrize("rounding", [0, 1e-7])
def test_duplicates_count_once(rng, copies, rounding):
    X = rng.normal(size=(51, 2))
    repeated = np.r_[X, X[0] + rounding * rng.normal(size=(copies - 1, 2))]
    new = [X[0] + 0.01, [100, 100]]
    beside, far = scores = LOF(5).fit(repeated).outlier_score(new)
    assert far > 10 * beside
    assert_allclose(scores, compute_reference_lof(X, new, 5), rtol=1e-4)


@pytest.mark.parametrize("kind", [KNN, LOF])
def test_k_above_class_size_raises_user_error(points, kind):
    with pytest.raises(UserError, match=r"Class 'rare' has 5 .*k = 20"):
        kind(20, per_class=True).fit(points[0], ["rare"] * 5 + ["common"] * 95)


def test_evm_matches_direct_implementation_with_scipy(points):
    X, new = points
    margins = np.sort(np.where(Y[:, None] != Y, cdist(X, X), np.inf))[:, :12] / 2
    shapes, _, scales = np.transpose([weibull_min.fit(row, floc=0) for row in margins])
    fitted = EVM(12, log=False).fit(X, Y)
    assert_allclose(torch.stack([fitted.shapes_, fitted.scales_]), [shapes, scales], rtol=1e-3)
    inclusion = weibull_min.sf(cdist(new, X), shapes, scale=scales)
    assert_allclose(fitted.outlier_score(new), 1 - inclusion.max(1), atol=1e-3)
    assert_allclose(fitted.outlier_score(new, np.ones(30)), 1 - inclusion[:, Y == 1].max(1), atol=1e-3)


def test_evm_log_score_has_no_ties_when_probability_underflows(points):
    X, new = points
    assert len(set(EVM(12, log=False).fit(X, Y).outlier_score(new + 1000))) == 1
    assert len(set(EVM(12).fit(X, Y).outlier_score(new + 1000))) == 30


@pytest.mark.parametrize(
    "X", [np.eye(8), np.r_[np.eye(4), np.eye(4)[::-1]], np.zeros((8, 2))], ids=["equal", "zero", "all zero"]
)
def test_degenerate_margins_give_finite_scores(X):
    assert np.isfinite(EVM(3).fit(X, Y[:8]).outlier_score(np.r_[X, X + 5])).all()


def test_default_lof_warns_and_halves_k_on_few_points(points):
    X, new = points
    with pytest.warns(UserWarning, match="only 20 distinct points, so LOF uses k=10"):
        scorer = LOF().fit(np.r_[X[:20], X[:20]])
    assert scorer.k_ == 10 and LOF().fit(X[:21]).k_ == 20
    assert_allclose(scorer.outlier_score(new), compute_reference_lof(X[:20], new, 10))
    with pytest.raises(UserError, match="20 distinct points; k = 20"):
        LOF(20).fit(X[:20])
    with pytest.raises(UserError, match=r"Class 'rare' has 5 .*k = 20"):
        LOF(per_class=True).fit(X, ["rare"] * 5 + ["common"] * 95)


def test_default_evm_warns_and_shortens_its_tail_on_few_points(points):
    X, new = points
    with pytest.warns(UserWarning, match="tail=15"):
        actual = EVM().fit(X[:30], Y[:30]).outlier_score(new)
    assert_allclose(actual, EVM(15).fit(X[:30], Y[:30]).outlier_score(new))


def test_evm_without_labels_warns_and_gives_each_sample_a_class(points):
    X, new = points
    with pytest.warns(UserWarning, match="no labels y"):
        scorer = EVM().fit(X)
        assert EVM().fit_predict(np.r_[X, X[:1] + 100])[-1] == -1
    labelled = EVM(false_alarm_rate=None).fit(X, np.arange(100))
    by_point = labelled.shapes_.numpy() * np.log(cdist(new, X) / labelled.scales_.numpy())
    assert_allclose(scorer.outlier_score(new), np.sort(by_point)[:, 1])


def test_evm_rejects_one_class_and_large_tail(points):
    with pytest.raises(UserError, match="only one class"):
        EVM().fit(points[0], np.ones(100))
    with pytest.raises(UserError, match=r"\[2, 50\].*tail=51"):
        EVM(51).fit(points[0], Y)


@pytest.mark.parametrize("code", [1e10, 1e20])
def test_evm_is_exact_with_one_extreme_value(points, code):
    X, new = points
    X[0, 0] = code
    fitted = EVM(12).fit(X, Y)
    direct = (fitted.shapes_.numpy() * np.log(cdist(new, X) / fitted.scales_.numpy())).min(1)
    assert_allclose(fitted.outlier_score(new), direct, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("extreme_value", [1e10, 1e20])
def test_one_extreme_value_changes_neither_duplicates_nor_nearest_class(points, extreme_value):
    X, new = points
    X, new = X + 10 * Y[:, None] + 1e6, new + 10 * Y[:30, None] + 1e6
    expected = LOF(5, per_class=True).fit(X[1:], Y[1:]).outlier_score(new)
    X[0, 0] = extreme_value
    assert_allclose(LOF(5, per_class=True).fit(X, Y).outlier_score(new), expected)
