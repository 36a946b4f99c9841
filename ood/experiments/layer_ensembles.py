"""Part II on small images: train a ResNet, then score unknown images at each of its layers."""

import timeit
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ood.cache import remember
from ood.evaluation import METHODS
from ood.experiments.ensembles import EPSILONS, Ensemble, K, make_scorers
from ood.experiments.image_sets import ImageSets, load_image_sets
from ood.experiments.networks import (
    IMAGE_SIZE,
    OUTSIDE_BACKBONE,
    find_outside_weights,
    load_or_train_backbone,
    load_outside_backbone,
)
from ood.experiments.own_scorers import fit_own_ensembles, list_own_scorers, load_own_scorers
from ood.experiments.tuning import (
    Method,
    Setting,
    average_over_splits,
    evaluate_methods,
    evaluate_setting,
    make_precomputed_method,
    run_tuning_protocols,
    tabulate_trial_scores,
    tabulate_trials,
)
from ood.experiments.untuned import EXTRA_METHODS
from ood.metrics import compare, evaluate
from ood.models.backbone import Backbone
from ood.models.features import extract
from ood.models.perturbation import odin
from ood.scorers import LOF, PerLayer, energy, max_softmax

NEIGHBOUR_COUNTS = (5, 10, 20, 50, 100)
SPLIT_COUNT = 20
PAPER_METHODS = ("mahalanobis_pseudo", "lof", "lof_d")
ODIN_SETTINGS: list[Setting] = [
    {"temperature": temperature, "epsilon": epsilon}
    for temperature in (1, 10, 100, 1000)
    for epsilon in (*(setting["epsilon"] for setting in EPSILONS), 0.05, 0.1, 0.2)
]


def run_layer_ensembles(
    *,
    known: str,
    unknown: Sequence[str],
    backbone: str,
    n_tune: int,
    width: int = 0,
    epochs: int = 0,
    mirror: bool = False,
    seed: int = 0,
    optimiser: str = "muon",
    scorers: str | None = None,
    device: str = "cpu",
) -> dict[str, pd.DataFrame]:
    """Train one network, and evaluate every ensemble on it under each tuning protocol.

    `seed` affects the training, but not which `n_tune` images are held out from each test set.
    The outside backbone is pretrained, and ignores the keywords from `width` to `optimiser`.
    `scorers` is a Python file whose dict `SCORERS` adds ensembles, each with a last-layer form `sNAME`.
    """
    # The last-layer results are shown beside those of `run_untuned`, so its names are taken too.
    own_scorers = load_own_scorers(
        scorers,
        [
            *make_scorers(device),
            *(f"s{name}" for name in make_scorers(device)),
            "odin",
            *METHODS,
            *EXTRA_METHODS,
        ],
    )
    sets = load_image_sets(known, unknown, IMAGE_SIZE, n_tune)
    tables = {}
    if backbone == OUTSIDE_BACKBONE:
        network = load_outside_backbone(known, device)
    else:
        recipe = {"name": backbone, "width": width, "epochs": epochs, "mirror": mirror, "seed": seed}
        network, tables["history"] = load_or_train_backbone(sets, recipe | {"optimiser": optimiser}, device)
    train, test = (remember(extract, network, images) for images in (sets.train, sets.test))
    predicted = test.logits.argmax(1)
    ensembles = {
        name: Ensemble(scorer, sets, train.pooled["gap"], test.pooled["gap"], predicted)
        for name, scorer in make_scorers(device).items()
    }
    own_ensembles = fit_own_ensembles(
        own_scorers, network, sets.labels, sets.test, (train, test), slice(None), device
    )
    layer_scores = {name: ensemble.scores for name, ensemble in (ensembles | own_ensembles).items()}

    tune_indices, test_indices = sets.split(n_tune, 0)
    methods = [
        Method(
            {"method": "mahalanobis"},
            partial(ensembles["mahalanobis_pseudo"].score_perturbed, network),
            EPSILONS,
        ),
        *(make_precomputed_method(scores, method=name) for name, scores in layer_scores.items()),
        *(make_precomputed_method(scores[:, -1], method=f"s{name}") for name, scores in layer_scores.items()),
        *(make_precomputed_method(rule(test.logits), method=rule.__name__) for rule in (max_softmax, energy)),
        Method({"method": "odin"}, partial(_score_odin, network, sets.test), ODIN_SETTINGS),
    ]
    metadata = {
        "accuracy": np.mean(predicted[: len(sets.test_labels)] == sets.test_labels),
        "n_train": len(sets.labels),
        "n_test": test_indices.shape[1],
        "classes": len(sets.classes),
    } | list_own_scorers(own_scorers)
    trials = [run_tuning_protocols(method, tune_indices, test_indices) for method in methods]
    main = [make_precomputed_method(ensembles[name].scores, method=name) for name in PAPER_METHODS]
    split_results = [
        evaluate_methods(main, sets.unknown, *sets.split(n_tune, each)) for each in range(SPLIT_COUNT)
    ]
    by_k = [
        each
        for name in PAPER_METHODS[1:]
        for each in _make_methods_by_k(name, ensembles[name], train.pooled["gap"], sets)
    ]
    perturbed = {name: ensembles[name] for name in PAPER_METHODS} | own_ensembles
    keys = ["method", "unknown", "tuned_on"]
    return tables | {
        "results": tabulate_trials(methods, trials, sets.unknown).assign(**metadata),
        "image_scores": tabulate_trial_scores(
            zip(methods, trials, strict=True), sets.unknown, sets.describe_test_images(), test_indices
        ),
        "layers": pd.DataFrame(_evaluate_layers(layer_scores, sets.unknown, test_indices)),
        "epsilons": pd.DataFrame(_evaluate_epsilons(perturbed, network, sets.unknown, tune_indices)),
        "neighbours": evaluate_methods(by_k, sets.unknown, tune_indices, test_indices)[[*keys, "k", "auroc"]],
        "splits": average_over_splits(split_results, keys)[
            [*keys, "auroc", "auroc_std", "tnr_at_95_tpr_std"]
        ],
        "timing": time_scoring(ensembles, tune_indices.ravel()),
    }


def load_job_inputs(job: dict[str, Any]) -> tuple[ImageSets, Path | None, dict[str, Any]]:
    """Return the images, the weights file and the user's scorers that a job reads."""
    weights = find_outside_weights(job["known"]) if job["backbone"] == OUTSIDE_BACKBONE else None
    return (
        load_image_sets(job["known"], job["unknown"], IMAGE_SIZE, job["n_tune"]),
        weights,
        load_own_scorers(job.get("scorers")),
    )


def time_scoring(ensembles: dict[str, Ensemble], indices: np.ndarray) -> pd.DataFrame:
    """Return the minimum of three timings of scoring every layer's features, excluding the forward pass."""
    times = {}
    for name, ensemble in ensembles.items():
        score = partial(ensemble.fitted.outlier_scores, *ensemble.select_inputs(indices))
        times[name] = 1000 * min(timeit.repeat(score, number=1, repeat=3)) / len(indices)
    return pd.DataFrame(times.items(), columns=["method", "ms_per_image"])


def _score_odin(
    network: Backbone, images: np.ndarray, indices: np.ndarray, settings: list[Setting]
) -> np.ndarray:
    scores = [
        remember(odin, network, images[indices.ravel()], temperature, [each["epsilon"] for each in group])
        for temperature, group in groupby(settings, lambda setting: setting["temperature"])
    ]
    return np.vstack(scores).reshape(len(settings), *indices.shape, 1)


def _evaluate_layers(
    layer_scores: dict[str, np.ndarray], unknown: list[str], indices: np.ndarray
) -> Iterator[dict]:
    for method, by_layer in layer_scores.items():
        for layer, scores in enumerate(by_layer.T, 1):
            for name, each in zip(unknown, indices[1:], strict=True):
                auroc = evaluate(scores[indices[0]], scores[each])["auroc"]
                yield {"method": method, "unknown": name, "layer": layer, "auroc": auroc}


def _evaluate_epsilons(
    ensembles: Mapping[str, Ensemble], network: Backbone, unknown: list[str], tune_indices: np.ndarray
) -> Iterator[dict]:
    """Yield metrics on the half of the tuning images that selects epsilon. `lead` is over epsilon = 0."""
    for method, ensemble in ensembles.items():
        scores = ensemble.score_perturbed(network, tune_indices, EPSILONS)
        for target, name in enumerate(unknown, 1):
            pairs = [evaluate_setting(each[0], each[target])[1] for each in scores]
            for setting, pair in zip(EPSILONS, pairs, strict=True):
                metrics = {key: evaluate(*pair)[key] for key in ("auroc", "tnr_at_95_tpr")}
                yield {"method": method, "unknown": name} | setting | metrics | compare(pair, pairs[0])


def _make_methods_by_k(
    method: str, ensemble: Ensemble, train: list[np.ndarray], sets: ImageSets
) -> Iterator[Method]:
    """Yield a method for each k, from one neighbour search at the largest k."""
    min_point_count = min(len(points) for scorer in ensemble.fitted.scorers_ for points in scorer.points_)
    ks = [k for k in NEIGHBOUR_COUNTS if k <= K or k < min_point_count]
    fitted = PerLayer(LOF(**ensemble.fitted.scorer.get_params() | {"k": ks[-1]})).fit(train, sets.labels)
    layers, classes = ensemble.select_inputs(slice(None))
    scores = [lof.scores_by_k(X, ks, classes)["lof"] for lof, X in zip(fitted.scorers_, layers, strict=True)]
    return (
        make_precomputed_method(each, method=method, k=k)
        for k, each in zip(ks, np.transpose(scores), strict=True)
    )
