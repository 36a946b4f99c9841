"""Beyond Part I: one feature extractor, fitted to the known classes, under every applicable scorer."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

from ood import data
from ood.errors import UserError
from ood.experiments.autoencoder import VALIDATION_FRACTION, check_splits
from ood.experiments.descriptions import (
    AUTOENCODERS,
    FEATURE_EXTRACTORS,
    ImageFeatures,
    describe,
    fit_autoencoder,
)
from ood.experiments.embeddings import embed_views
from ood.experiments.image_scores import describe_images, tabulate_scores
from ood.metrics import evaluate
from ood.models.autoencoder import as_input
from ood.models.backbone import pretrained
from ood.scorers import KNN, LOF, Mahalanobis, fisher, scaled_sum

MAX_TRAIN = 6000  # so that several known classes cost about as much as one
COMPONENTS = (10, 20, 40, 80)
PRETRAINED_COMPONENTS = (*COMPONENTS, 160, 320)
SIZE, MAX_PRETRAINED = 168, 1000  # a pretrained network is slow, and needs few known images
COMBINATIONS: dict[str, tuple[Callable, str, str]] = {
    "hybrid": (scaled_sum, "reconstruction", "mahalanobis"),
    "hybrid_plain": (scaled_sum, "reconstruction", "mahalanobis_plain"),
    "fisher": (fisher, "reconstruction", "mahalanobis"),
    "fisher_relative": (fisher, "relative_error", "mahalanobis"),
    "fisher_knn": (fisher, "relative_error", "knn"),
    "fisher_lof": (fisher, "relative_error", "lof"),
}


def run_better_novelty(
    *,
    dataset: str,
    digit: int,
    n_known: int,
    model: str,
    seed: int,
    bottleneck: int = 0,
    epochs: int = 0,
    size: int = SIZE,
    n_fit: int = MAX_PRETRAINED,
    mirror_average: bool = False,
    device: str = "cpu",
) -> dict[str, pd.DataFrame]:
    """The known classes are `digit` and those that follow it, `n_known` in all.

    `model` is one of the `AUTOENCODERS` or `FEATURE_EXTRACTORS`, or a pretrained network's name in timm.
    That network sees at most `n_fit` known images, at `size` pixels. With `mirror_average`, its features
    are means over an image and its mirror image.
    """
    full_train, test = data.load(dataset, "train"), data.load(dataset, "test")
    indexed = data.Split(np.arange(len(full_train.labels)), full_train.labels)  # indices in place of images
    training, validation = indexed.hold_out(VALIDATION_FRACTION, seed)
    check_splits(dataset, digit, full_train.take(training.images), full_train.take(validation.images), test)
    classes = np.unique(full_train.labels)
    if n_known >= len(classes):
        raise UserError(
            f"n_known={n_known} leaves no unknown class: dataset={dataset!r} has {len(classes)} classes."
        )
    known = np.roll(classes, -classes.searchsorted(digit))[:n_known]
    rows = training.images[np.isin(training.labels, known)]
    rows = rows[: MAX_TRAIN if model in AUTOENCODERS | FEATURE_EXTRACTORS else n_fit]

    start = time.perf_counter()
    network = (
        fit_autoencoder(model, as_input(full_train.images[rows], device), bottleneck, epochs, seed)
        if model in AUTOENCODERS
        else model
    )
    trained = time.perf_counter()
    n, scored = len(rows), np.concatenate([full_train.images[validation.images], test.images])
    vectors, errors = _extract_features(
        network, [full_train.images[rows], scored], size, mirror_average, device
    )
    seconds_per_image = (time.perf_counter() - trained) / len(vectors)

    scores = {name: error[n:] for name, error in errors.items()}
    costs = dict.fromkeys(scores, (0.0, 0.0))  # seconds to fit, and to score one image
    for name, fit in _make_scorer_factories(vectors[:n], full_train.labels[rows], model, device):
        try:
            fit_start, score, fit_end = time.perf_counter(), fit(), time.perf_counter()
        except UserError:
            if name != "mahalanobis_plain":  # an exactly singular covariance has no plain inverse
                raise
            continue
        scores[name] = score(vectors[n:])
        costs[name] = fit_end - fit_start, (time.perf_counter() - fit_end) / len(scores[name])

    is_known = np.isin(np.concatenate([validation.labels, test.labels]), known)
    is_test = np.arange(len(is_known)) >= len(validation.labels)
    for name, (combine, *parts) in COMBINATIONS.items():
        if scores.keys() >= {*parts}:
            scores[name] = combine(
                [scores[p] for p in parts], [scores[p][is_known & ~is_test] for p in parts]
            )
            costs[name] = costs[parts[1]]

    results = pd.DataFrame(
        {"method": f"{model}_{name}", "score": name}
        | evaluate(score[is_test & is_known], score[is_test & ~is_known])
        | {"validation_auroc": evaluate(score[~is_test & is_known], score[~is_test & ~is_known])["auroc"]}
        | {"fit_seconds": trained - start + n * seconds_per_image + costs[name][0]}
        | {"ms_per_image": 1000 * (seconds_per_image + costs[name][1]), "n_train": n}
        for name, score in scores.items()
    )
    if errors:
        results["latent_rank"] = Mahalanobis(false_alarm_rate=None, device=device).fit(vectors[:n]).rank_
    test_images = describe_images(test.images, np.arange(len(test.labels)), test.labels, ~is_known[is_test])
    return {
        "results": results.assign(precision="float32")
        if model in ("paper", *FEATURE_EXTRACTORS)
        else results,
        "image_scores": tabulate_scores(
            test_images, {f"{model}_{name}": score[is_test] for name, score in scores.items()}
        ),
    }


def _extract_features(
    network: Any, parts: list[np.ndarray], size: int, mirror_average: bool, device: str
) -> ImageFeatures:
    if not isinstance(network, str) or network in FEATURE_EXTRACTORS:
        return describe(network, as_input(np.concatenate(parts), device))
    backbone = pretrained(network, size, device)  # all the classes' jobs share the scored images' features
    return ImageFeatures(
        np.concatenate([embed_views(backbone, part, True, mirror_average)[0] for part in parts]), {}
    )


def _make_scorer_factories(
    X: np.ndarray, y: np.ndarray, model: str, device: str
) -> Iterator[tuple[str, Callable]]:
    """Yield each score's name, with a function that fits the scorer and returns its scoring function."""

    def fit_scorer(kind: type, *arguments: Any, labels: Any = None, **options: Any) -> Callable:
        return kind(*arguments, false_alarm_rate=None, device=device, **options).fit(X, labels).outlier_score

    def fit_pca(components: int) -> Callable[[np.ndarray], np.ndarray]:
        pca = PCA(components, svd_solver="randomized", random_state=0).fit(X)
        return lambda new: np.linalg.norm(new - pca.inverse_transform(pca.transform(new)), axis=1)

    has_directions = X.shape[1] > 1  # in one dimension the cosine is only a sign
    if has_directions:
        yield "knn", partial(fit_scorer, KNN, 1, metric="cosine")
    yield "knn_euclidean", partial(fit_scorer, KNN, 5)
    if has_directions:
        yield "lof", partial(fit_scorer, LOF, min(20, len(X) - 1), metric="cosine")
    if model in AUTOENCODERS:
        yield "mahalanobis", partial(fit_scorer, Mahalanobis, inverse="pseudo")
        yield "mahalanobis_plain", partial(fit_scorer, Mahalanobis, inverse="plain")
        if np.ptp(y):
            yield "mahalanobis_per_class", partial(fit_scorer, Mahalanobis, per_class=True, labels=y)
        return
    components: tuple[int, ...] = COMPONENTS
    if model not in FEATURE_EXTRACTORS:
        components = PRETRAINED_COMPONENTS
        yield "mahalanobis_shrunk", partial(fit_scorer, Mahalanobis, shrink=True, normalise=True)
    yield from ((f"pca_{k}", partial(fit_pca, k)) for k in components if k < min(X.shape))
