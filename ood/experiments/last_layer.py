"""Part II on photographs: the ensembles, and one layer at a time under every pooling."""

__lazy_modules__ = ["timm.data"]

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from timm.data import ImageNetInfo

from ood.cache import remember
from ood.experiments.ensembles import EPSILONS, Ensemble, make_scorers
from ood.experiments.image_sets import ImageSets, load_image_sets
from ood.experiments.own_scorers import fit_own_ensembles, list_own_scorers, load_own_scorers
from ood.experiments.tuning import (
    Method,
    average_over_splits,
    make_precomputed_method,
    run_tuning_protocols,
    tabulate_trial_scores,
    tabulate_trials,
)
from ood.models.backbone import Backbone, pretrained
from ood.models.classifier import train_classifier
from ood.models.delf import train_attention
from ood.models.features import extract
from ood.scorers import Mahalanobis, energy, max_softmax

SMALL_CNN = "small_cnn"  # trained here, on the known images; any other backbone is timm's
SINGLE_LAYER = {  # method -> its scorer
    "slof": "lof",
    "slof_d": "lof_d",
    "smahalanobis": "mahalanobis_shrunk",
    "smahalanobis_normalised": "mahalanobis_normalised",
}


def run_last_layer(
    *,
    known: str,
    unknown: Sequence[str],
    backbone: str,
    poolings: Sequence[str],
    size: int,
    n_tune: int,
    splits: int,
    shrink: bool,
    scorers: str | None = None,
    device: str = "cpu",
) -> dict[str, pd.DataFrame]:
    """Every metric is a mean over `splits` ways to set `n_tune` images of each test set aside.

    `scorers` is a Python file whose dict `SCORERS` adds ensembles, each with a single-layer form `sNAME`.
    """
    own_scorers = load_own_scorers(
        scorers, [*make_scorers(device), *SINGLE_LAYER, "mahalanobis", "max_softmax", "energy"]
    )
    sets = load_image_sets(known, unknown, size, n_tune)
    network = _load_backbone(backbone, sets, size, device)
    attention = remember(train_attention, network, sets.train, sets.labels) if "delf" in poolings else None
    train, test = (
        remember(extract, network, images, sorted({"gap", *poolings}), attention)
        for images in (sets.train, sets.test)
    )
    outputs = _find_known_outputs(backbone, sets, test.logits.shape[1])
    logits = None if outputs is None else test.logits[:, outputs]
    last_gap = train.pooled["gap"][-1], test.pooled["gap"][-1]
    if logits is None:
        predicted = (
            Mahalanobis(shrink=True, false_alarm_rate=None, device=device)
            .fit(last_gap[0], sets.labels)
            .nearest_class(last_gap[1])
        )
    else:
        predicted = logits.argmax(1)

    def fit_ensemble(scorer: str, pooling: str) -> Ensemble:
        return Ensemble(
            make_scorers(device)[scorer], sets, train.pooled[pooling], test.pooled[pooling], predicted
        )

    def compute_accuracy(classes: np.ndarray) -> float:
        return float(np.mean(classes[: len(sets.test_labels)] == sets.test_labels))

    own_ensembles = {
        pooling: fit_own_ensembles(
            own_scorers, network, sets.labels, sets.test, (train, test), outputs, device, pooling
        )
        for pooling in dict.fromkeys(["gap", *poolings])
    }
    ensembles = {name: fit_ensemble(name, "gap") for name in make_scorers(device)}
    lee = ensembles["mahalanobis_shrunk" if shrink else "mahalanobis_pseudo"]
    perturbed_scores = lee.score_perturbed(network, np.arange(len(sets.test)), EPSILONS)  # for all splits
    every_layer: dict[str, Any] = {"pooling": "gap", "layer": 0, "accuracy": compute_accuracy(predicted)}
    methods = [
        Method(
            {"method": "mahalanobis", **every_layer},
            lambda rows, settings: np.stack(
                [perturbed_scores[EPSILONS.index(each)][rows] for each in settings]
            ),
            EPSILONS,
        ),
        *(
            make_precomputed_method(ensemble.scores, method=name, **every_layer)
            for name, ensemble in (ensembles | own_ensembles["gap"]).items()
        ),
    ]
    for rule in (max_softmax, energy) if logits is not None else ():
        methods.append(make_precomputed_method(rule(logits), method=rule.__name__, **every_layer))

    for pooling in poolings:
        fitted = {method: fit_ensemble(scorer, pooling) for method, scorer in SINGLE_LAYER.items()}
        layer_scores = {name: each.scores for name, each in fitted.items()}
        layer_scores |= {f"s{name}": each.scores for name, each in own_ensembles[pooling].items()}
        for layer, linear in enumerate(fitted["smahalanobis"].fitted.scorers_):
            labels = {"pooling": pooling, "layer": layer + 1}
            labels["accuracy"] = compute_accuracy(linear.nearest_class(test.pooled[pooling][layer]))
            methods += [
                make_precomputed_method(scores[:, layer], method=name, **labels)
                for name, scores in layer_scores.items()
            ]

    tables, score_tables, test_images = [], [], sets.describe_test_images()
    reported_layers = [0, len(train.pooled["gap"])]  # the ensembles, and the last layer
    for seed in range(splits):
        tune_indices, test_indices = sets.split(n_tune, seed)
        trials = [run_tuning_protocols(method, tune_indices, test_indices) for method in methods]
        tables.append(tabulate_trials(methods, trials, sets.unknown))
        reported = (
            pair for pair in zip(methods, trials, strict=True) if pair[0].labels["layer"] in reported_layers
        )
        score_tables.append(tabulate_trial_scores(reported, sets.unknown, test_images, test_indices))
        score_tables[-1].insert(0, "split", seed)
    table = average_over_splits(tables, ["method", "pooling", "layer", "unknown", "tuned_on"])
    sizes = {"n_train": len(sets.labels), "n_test": len(sets.test_labels) - n_tune}
    return {
        "results": table[table.layer.isin(reported_layers)]
        .drop(columns="layer")
        .assign(**sizes, **list_own_scorers(own_scorers)),
        "image_scores": pd.concat(score_tables, ignore_index=True),
        "layers": table.loc[table.layer > 0, ["method", "pooling", "layer", "unknown", "auroc", "accuracy"]],
    }


def load_job_inputs(job: dict[str, Any]) -> tuple[ImageSets, Backbone | None, dict[str, Any]]:
    sets = load_image_sets(job["known"], job["unknown"], job["size"], job["n_tune"])
    network = None if job["backbone"] == SMALL_CNN else pretrained(job["backbone"], job["size"], "cpu")
    return sets, network, load_own_scorers(job.get("scorers"))


def _load_backbone(name: str, sets: ImageSets, size: int, device: str) -> Backbone:
    if name != SMALL_CNN:
        return pretrained(name, size, device)
    settings: dict[str, Any] = {
        "name": "resnet10",
        "width": 8,
        "epochs": 3,
        "mirror": False,
        "device": device,
    }
    return Backbone(remember(train_classifier, np.asarray(sets.train), sets.labels, **settings)[0].to(device))


def _find_known_outputs(backbone: str, sets: ImageSets, output_count: int) -> list[int] | slice | None:
    """Return the indices of the network's logits for the known classes, or None if it has no such outputs."""
    if backbone == SMALL_CNN:
        return slice(None)
    names = ImageNetInfo().label_names()  # WordNet ids, such as n01440764
    if output_count == len(names) and set(sets.classes) <= set(names):
        return [names.index(name) for name in sets.classes]
    return None
