"""The scorers and metrics against scikit-learn, pytorch-ood and scipy: python benchmarks/scorers.py"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from pytorch_ood import detector
from scipy.stats import weibull_min
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from timing import ResultTable

from ood import data
from ood.metrics import evaluate
from ood.scorers import EVM, KNN, LOF, Mahalanobis

SMALL_SHAPES = [(300, 32), (700, 200), (1000, 32), (2000, 6), (2500, 768), (4000, 48)]
LARGE_SHAPES = [(40_000, 4), (20_000, 24), (12_000, 256), (14_000, 1536)]
MAHALANOBIS_SHAPES = [(1000, 32, 1), (1000, 32, 10), (10_000, 384, 1), (50_000, 2048, 1), (20_000, 768, 10)]
rng = np.random.default_rng(1)


def sample_gaussian(n: int, d: int) -> list[np.ndarray]:
    """Return `n` points to fit and `n // 2` to score, in `d` dimensions."""
    return np.split(rng.standard_normal((n + n // 2, d), np.float32), [n])


def run_our_scorer(scorer: type, X: np.ndarray, new: np.ndarray) -> np.ndarray:
    return scorer(false_alarm_rate=None).fit(X).outlier_score(new)


def run_sklearn_lof(X: np.ndarray, new: np.ndarray, **options: object) -> np.ndarray:
    return -LocalOutlierFactor(20, novelty=True, **options).fit(X).score_samples(new)


def run_sklearn_knn(X: np.ndarray, new: np.ndarray, **options: object) -> np.ndarray:
    return NearestNeighbors(n_neighbors=5, **options).fit(X).kneighbors(new)[0][:, -1]


def compare_neighbour_scorer(
    table: ResultTable, name: str, X: np.ndarray, new: np.ndarray, description: str = "", rtol: float = 1e-3
) -> None:
    """scikit-learn's brute force always has every core. Its k-d tree competes below 16 dimensions."""
    scorer, baseline = {"LOF": (LOF, run_sklearn_lof), "kNN": (KNN, run_sklearn_knn)}[name]
    settings: dict[str, Callable] = {"brute force": partial(baseline, algorithm="brute")}
    if X.shape[1] < 16:
        settings["k-d tree"] = partial(baseline, algorithm="kd_tree")
        settings["k-d tree on every core"] = partial(baseline, algorithm="kd_tree", n_jobs=-1)
    case, ours = f"{len(X):,} × {X.shape[1]:,}{description}", partial(run_our_scorer, scorer)
    table.add_comparison(
        name, case, ours, settings, X, new, rtol=rtol, with_profile=X.shape == LARGE_SHAPES[-1]
    )


def run_our_mahalanobis(X: np.ndarray, new: np.ndarray, y: np.ndarray) -> np.ndarray:
    return Mahalanobis(false_alarm_rate=None).fit(X, y).outlier_score(new) ** 2


def run_sklearn_mahalanobis(X: np.ndarray, new: np.ndarray, y: np.ndarray) -> np.ndarray:
    means = np.stack([X[y == c].mean(0) for c in np.unique(y)])
    fitted = EmpiricalCovariance(assume_centered=True).fit(X - means[y])
    return np.min([fitted.mahalanobis(new - mean) for mean in means], axis=0)


def run_pytorch_ood_mahalanobis(X: np.ndarray, new: np.ndarray, y: np.ndarray) -> np.ndarray:
    """pytorch-ood halves the squared distance, and does not divide its covariance by the number of points."""
    fitted = detector.Mahalanobis(None).fit_features(torch.from_numpy(X), torch.from_numpy(y))
    return 2 * len(X) * fitted.predict_features(torch.from_numpy(new)).numpy()


def fit_plain_weibull_shapes(X: np.ndarray, y: np.ndarray) -> list[float]:
    """Return each point's Weibull shape, for the labels 0 and 1 in that order."""
    distances = [NearestNeighbors(n_neighbors=50).fit(X[y != c]).kneighbors(X[y == c])[0] for c in (0, 1)]
    # From its default start, scipy's optimiser sometimes stops far from the maximum.
    return [weibull_min.fit(row, 10, floc=0, scale=row.mean())[0] for row in np.vstack(distances) / 2]


def compute_our_metrics(scores: np.ndarray, y: np.ndarray) -> list[float]:
    return [*map(evaluate(scores[~y], scores[y]).get, ["auroc", "aupr_out", "aupr_in"])]


def compute_sklearn_metrics(scores: np.ndarray, y: np.ndarray) -> list[float]:
    return [
        roc_auc_score(y, scores),
        average_precision_score(y, scores),
        average_precision_score(~y, -scores),
    ]


if __name__ == "__main__":
    table = ResultTable("scorers")
    pixels = data.load("cifar100", "test").images[:9000].reshape(9000, -1) / np.float32(255)
    for name, shapes in {"LOF": SMALL_SHAPES + LARGE_SHAPES, "kNN": SMALL_SHAPES}.items():
        for n, d in shapes:
            compare_neighbour_scorer(table, name, *sample_gaussian(n, d))
        compare_neighbour_scorer(table, name, *np.split(pixels, [6000]), ", CIFAR-100's pixels", rtol=1e-2)

    for n, d, class_count in MAHALANOBIS_SHAPES:
        baselines = {"pytorch-ood": run_pytorch_ood_mahalanobis}
        if n <= 1000:  # scikit-learn scores without matrix products, which takes minutes on large inputs
            baselines["scikit-learn"] = run_sklearn_mahalanobis
        case = f"{n:,} × {d:,}, {class_count} class{'es' * (class_count > 1)}"
        inputs = *sample_gaussian(n, d), np.arange(n) % class_count
        table.add_comparison(
            "Mahalanobis", case, run_our_mahalanobis, baselines, *inputs, rtol=1e-3, with_profile=n == 50_000
        )

    for n in (200, 600):
        X, y = rng.normal(size=(n, 64)), np.arange(n) // (n // 2)
        sides = lambda X, y: EVM(false_alarm_rate=None).fit(X, y).shapes_, fit_plain_weibull_shapes
        table.add_comparison("EVM fit", f"{n:,} × 64", *sides, X, y, rtol=1e-3)
    for n in (1000, 1_000_000):
        scores, y = rng.normal(size=n), rng.random(n) < 0.9
        table.add_comparison(
            "Metrics", f"{n:,} scores", compute_our_metrics, compute_sklearn_metrics, scores, y
        )
    table.save_records()
