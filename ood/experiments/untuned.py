"""Beyond Part II: score a network's last layer, with no example of the unknown images."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from ood.cache import remember
from ood.data.disjoint_sets import check_disjoint_image_sets
from ood.data.selection import Selection, select_images
from ood.errors import UserError
from ood.evaluation import METHODS, compute_scores
from ood.evaluation.extraction import find_head
from ood.evaluation.methods import NO_HEAD, Head, predict_classes
from ood.experiments.embeddings import embed_views
from ood.experiments.image_scores import tabulate_scores
from ood.experiments.image_sets import ImageSets, load_image_sets, select_matching_images
from ood.experiments.networks import (
    IMAGE_SIZE,
    find_outside_weights,
    load_or_train_backbone,
    load_outside_backbone,
)
from ood.experiments.own_scorers import list_own_scorers, load_own_scorers, select_applicable_scorers
from ood.metrics import compare, evaluate
from ood.models.backbone import Backbone, pretrained
from ood.models.classifier import WEIGHT_DECAY
from ood.models.fine_tuning import fine_tune
from ood.scorers import KNN, Combiner, Mahalanobis

type Training = Literal["scratch", "outside", "frozen", "fine-tuned"]
type Embedding = tuple[np.ndarray, np.ndarray | None]  # features, and logits if the head knows the classes

EXTRA_METHODS = ("mahalanobis_pseudo", "knn_1", "sum")  # beside `METHODS`
SUM_COMPONENTS = ("mahalanobis_normalised", "knn_1", "max_softmax")  # of the method `sum`
PROTOTYPE_FRACTION = 0.3  # a prototype of the fine-tuning was scored on this first fraction of each test set
SAMPLE_COUNT = 150  # images of each test set in the table `lengths`


def run_untuned(
    *,
    known: str,
    unknown: Sequence[str],
    validation: Sequence[str],
    backbone: str,
    training: Training,
    mirror: bool,
    n_tune: int,
    seed: int,
    width: int = 0,
    epochs: int = 0,
    optimiser: str = "muon",
    weight_decay: float = WEIGHT_DECAY,
    rotations: bool = False,
    size: int = 0,
    n_fit: int = 0,
    mirror_average: bool = False,
    scorers: str | None = None,
    device: str = "cpu",
) -> dict[str, pd.DataFrame]:
    """Score every method on one network. `lead` is over Mahalanobis with normalised features.

    A ResNet from `scratch` takes the keywords from `width` to `rotations`. A pretrained network sees `n_fit`
    images at `size`. With `mirror_average`, features and logits are means over an image and its mirror image.
    `validation_auroc` compares the `n_tune` known images that are never tested with the `validation` sets.
    `scorers` is a Python file whose dict `SCORERS` adds methods.
    """
    own_scorers = load_own_scorers(scorers, [*METHODS, *EXTRA_METHODS])
    sets, validation_images = _load_images(known, unknown, validation, n_tune)
    images, labels = np.asarray(sets.train), sets.labels
    if training == "scratch":
        recipe = {"name": backbone, "width": width, "epochs": epochs, "mirror": mirror, "seed": seed}
        recipe |= {"optimiser": optimiser, "weight_decay": weight_decay, "rotations": rotations}
        network, _ = load_or_train_backbone(sets, recipe, device)
    elif training == "outside":
        network = load_outside_backbone(known, device)
    else:
        indices = np.random.default_rng(seed).permutation(len(labels))[:n_fit]
        images, labels = images[indices], labels[indices]
        network = _adapt_backbone(backbone, training, size, images, labels, mirror, seed, device)
    train_features, _ = _embed_images(network, images, training, mirror_average)
    features, logits = _embed_images(
        network, np.concatenate([sets.test, validation_images]), training, mirror_average
    )
    tune_indices, test_indices = sets.split(n_tune, 0)
    # A rotation ensemble's logits are not a linear function of its features.
    head = NO_HEAD if rotations or logits is None else find_head(network, images)
    test = features, logits
    scores = _score_features(train_features, labels, test, head, tune_indices[0], own_scorers, device)

    set_size, baseline = len(sets.test_labels), scores["mahalanobis_normalised"]
    unseen = [indices[indices % set_size >= PROTOTYPE_FRACTION * set_size] for indices in test_indices]
    results = pd.DataFrame(
        {"method": method, "unknown": name, "tuned_on": "none"}
        | evaluate(score[test_indices[0]], score[test_indices[index]])
        | compare(*((each[test_indices[0]], each[test_indices[index]]) for each in (score, baseline)))
        | {"auroc_unseen": evaluate(score[unseen[0]], score[unseen[index]])["auroc"]}
        | {"validation_auroc": evaluate(score[tune_indices[0]], score[len(sets.test) :])["auroc"]}
        for method, score in scores.items()
        for index, name in enumerate(unknown, 1)
    )
    predicted = predict_classes(train_features, labels, features, logits, device)[:set_size]
    results = results.assign(
        accuracy=np.mean(predicted == sets.test_labels),
        n_train=len(labels),
        n_test=test_indices.shape[1],
        **list_own_scorers(own_scorers),
    )
    test_images, blocks = sets.describe_test_images(), []
    for index, name in enumerate(unknown, 1):
        rows = test_indices[[0, index]].ravel()
        block_scores = {method: score[rows] for method, score in scores.items()}
        blocks.append(tabulate_scores(test_images.iloc[rows], block_scores, unknown=name, tuned_on="none"))
    return {"results": results, "image_scores": pd.concat(blocks, ignore_index=True)} | _describe_lengths(
        features, scores, dict(zip([known, *unknown], test_indices, strict=True))
    )


def run_withheld_classes(
    *,
    known: str,
    withheld: Sequence[int],
    backbone: str,
    training: Training,
    size: int,
    mirror: bool,
    mirror_average: bool,
    seed: int,
    scorers: str | None = None,
    device: str = "cpu",
) -> dict[str, pd.DataFrame]:
    """Validate a pretrained network on the training split alone: the `withheld` classes act as unknown ones.

    A tenth of the split is scored. The network and the scorers see the other classes of the rest.
    `scorers` is a Python file whose dict `SCORERS` adds methods.
    """
    own_scorers = load_own_scorers(scorers, [*METHODS, *EXTRA_METHODS])
    selection = select_images(known, "train", IMAGE_SIZE)
    images, classes = np.asarray(selection.images), np.unique(selection.labels, return_inverse=True)[1]
    class_count = int(classes.max()) + 1
    if not withheld or not set(withheld) <= set(range(class_count)) or len(set(withheld)) > class_count - 2:
        raise UserError(
            f"withheld must list class indices in [0, {class_count - 1}], and leave two classes of {known=}; "
            f"got withheld={list(withheld)}."
        )
    scored, rest = np.split(np.random.default_rng(seed).permutation(len(classes)), [len(classes) // 10])
    fitted, is_unknown = rest[~np.isin(classes[rest], withheld)], np.isin(classes[scored], withheld)
    labels = np.unique(classes[fitted], return_inverse=True)[1]
    network = _adapt_backbone(backbone, training, size, images[fitted], labels, mirror, seed, device)
    train, test = (
        _embed_images(network, images[indices], training, mirror_average) for indices in (fitted, scored)
    )
    head = find_head(network, images) if training == "fine-tuned" else NO_HEAD
    scores = _score_features(train[0], labels, test, head, np.flatnonzero(~is_unknown), own_scorers, device)
    aurocs = {
        method: evaluate(score[~is_unknown], score[is_unknown])["auroc"] for method, score in scores.items()
    }
    results = pd.DataFrame(aurocs.items(), columns=["method", "validation_auroc"])
    return {"results": results.assign(**list_own_scorers(own_scorers))}


def load_job_inputs(job: dict[str, Any]) -> tuple[ImageSets, np.ndarray, Path | None, dict[str, Any]]:
    """Return the images, the weights file and the user's scorers that a job of `run_untuned` reads."""
    weights = find_outside_weights(job["known"]) if job["training"] == "outside" else None
    return (
        *_load_images(job["known"], job["unknown"], job["validation"], job["n_tune"]),
        weights,
        load_own_scorers(job.get("scorers")),
    )


def load_train_split(job: dict[str, Any]) -> tuple[Selection, dict[str, Any]]:
    """Return the images and the user's scorers that a job of `run_withheld_classes` reads."""
    return select_images(job["known"], "train", IMAGE_SIZE), load_own_scorers(job.get("scorers"))


def _load_images(
    known: str, unknown: Sequence[str], validation: Sequence[str], n_tune: int
) -> tuple[ImageSets, np.ndarray]:
    others = [("unknown", name) for name in unknown] + [("validation", name) for name in validation]
    check_disjoint_image_sets([("known", known)], others)
    sets = load_image_sets(known, unknown, IMAGE_SIZE, n_tune)
    selections = (select_matching_images(name, sets.test.shape[1:]) for name in validation)
    return sets, np.concatenate([np.asarray(selection.images[:n_tune]) for selection in selections])


def _adapt_backbone(
    name: str,
    training: Training,
    size: int,
    images: np.ndarray,
    labels: np.ndarray,
    mirror: bool,
    seed: int,
    device: str,
) -> Backbone:
    network = pretrained(name, size, device)
    if training == "frozen":
        return network
    return remember(fine_tune, network, images, labels, mirror=mirror, seed=seed).to(device)


def _embed_images(
    network: Backbone, images: np.ndarray, training: Training, mirror_average: bool
) -> Embedding:
    features, logits = embed_views(network, images, training in ("frozen", "fine-tuned"), mirror_average)
    return features, None if training == "frozen" else logits


def _score_features(
    train_features: np.ndarray,
    labels: np.ndarray,
    test: Embedding,
    head: Head,
    calibration_indices: np.ndarray,
    own_scorers: dict[str, Any],
    device: str,
) -> dict[str, np.ndarray]:
    """Return each method's scores. `sum` scales its parts on the known images at `calibration_indices`.

    Like a built-in method, one of `own_scorers` is left out if it requires logits or a head and there is none.
    """
    weight, bias = head
    score = partial(compute_scores, train_features, labels, *test, weight=weight, bias=bias, device=device)
    scores = score(scorers={"mahalanobis": Mahalanobis(inverse="pseudo"), "knn_1": KNN(1, metric="cosine")})
    # In this chapter's tables, `mahalanobis` is the full method of Lee et al.
    scores = {"mahalanobis_pseudo" if name == "mahalanobis" else name: each for name, each in scores.items()}
    scores["mahalanobis_normalised"] **= 2
    parts = np.column_stack([scores[name] for name in SUM_COMPONENTS if name in scores])
    scores["sum"] = Combiner().fit(parts[calibration_indices]).outlier_score(parts)
    if applicable := select_applicable_scorers(own_scorers, test[1] is not None, weight is not None):
        scores |= score(methods=[], scorers=applicable)
    return scores


def _describe_lengths(
    features: np.ndarray, scores: dict[str, np.ndarray], test_indices: dict[str, np.ndarray]
) -> dict[str, pd.DataFrame]:
    """Relate the length of the feature vector to the Mahalanobis distance, in each test set (the known one first).

    `shorter_auroc` is the chance that an image of the set has a shorter vector than a known one.
    """
    lengths, distances = np.linalg.norm(features, axis=1), scores["mahalanobis_pseudo"]
    known_lengths = lengths[next(iter(test_indices.values()))]
    statistics = pd.DataFrame(
        {
            "set": name,
            "mean_length": lengths[indices].mean(),
            "length_std": lengths[indices].std(),
            "shorter_auroc": evaluate(-known_lengths, -lengths[indices])["auroc"],
            "rank_correlation": spearmanr(lengths[indices], distances[indices]).statistic,
        }
        for name, indices in test_indices.items()
    )
    samples = pd.concat(
        pd.DataFrame({"set": name, "length": lengths[indices], "distance": distances[indices]}).head(
            SAMPLE_COUNT
        )
        for name, indices in test_indices.items()
    )
    return {"length_statistics": statistics, "lengths": samples}
