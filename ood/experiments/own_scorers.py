"""A user's own scorers, from a Python file, as further methods of an experiment."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ood.errors import UserError
from ood.evaluation.extraction import find_head
from ood.evaluation.methods import NO_HEAD, Head, fit_scorer, is_applicable, reads_head, select_methods
from ood.experiments.ensembles import Ensemble
from ood.experiments.your_model import load_scorers
from ood.models.backbone import Backbone
from ood.models.features import Features
from ood.scorers.head import validate_head

# Names become labels in Markdown and in figures, and columns of the table `image_scores`.
NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_ .+-]{0,39}")
RESERVED_NAMES = {
    "index",
    "label",
    "image_id",
    "is_unknown",
    "unknown",
    "tuned_on",
    "pooling",
    "split",
    "job",
}
RELATIVE_STEP = 0.01  # of a finite difference, in standard deviations of the training feature


def load_own_scorers(path: str | None, methods: Collection[str] = ()) -> dict[str, Any]:
    """Return the dict `SCORERS` of the file `path`, or none. No name may be one of the experiment's `methods`.

    Part II names a scorer's last-layer form `sNAME`, so that must be unused too.
    """
    if path is None:
        return {}
    scorers = select_methods([], load_scorers(path))
    for name in scorers:
        if not NAME_PATTERN.fullmatch(name):
            raise UserError(
                f"The scorer name {name!r} in {path} must be a letter and up to 39 letters, digits, spaces or _ . + -"
            )
        if {name, f"s{name}"} & {*methods, *RESERVED_NAMES} or f"s{name}" in scorers:
            raise UserError(
                f"The scorer name {name!r} in {path} is taken by another method or column. Rename it."
            )
    return scorers


class OwnLayers:
    """The counterpart of `PerLayer` for a user's scorer, which may be a function and need not have a gradient.

    A scorer that reads the linear `head` scores the last layer, and has that score at every layer.
    """

    def __init__(
        self, name: str, scorer: Any, train: Sequence[np.ndarray], labels: np.ndarray, head: Head, device: str
    ) -> None:
        self.head = head if reads_head(scorer) else NO_HEAD
        self.is_last_only = self.head[0] is not None
        train = train[-1:] if self.is_last_only else train
        self.scorers = [fit_scorer(name, scorer, X, labels, self.head, device) for X in train]
        self.steps = [RELATIVE_STEP * np.where(X.std(0) > 0, X.std(0), X.std()) for X in train]

    def outlier_scores(self, layers: Sequence[np.ndarray], logits: np.ndarray | None) -> np.ndarray:
        """Return scores with a row for each image and a column for each layer."""
        if self.is_last_only:
            return np.tile(self._score_layer(0, layers[-1], None)[:, None], len(layers))
        return np.column_stack([self._score_layer(index, X, logits) for index, X in enumerate(layers)])

    def score_gradients(self, layers: Sequence[np.ndarray], logits: np.ndarray | None) -> list[np.ndarray]:
        """Return the gradient of each layer's score with respect to its features, by forward differences."""
        gradients = [np.zeros_like(X) for X in layers]
        for index in range(-len(self.scorers), 0):
            scores = self._score_layer(index, layers[index], logits)
            for column in np.flatnonzero(self.steps[index]):
                X, step = layers[index].copy(), self.steps[index][column]
                X[:, column] += step
                gradients[index][:, column] = (self._score_layer(index, X, logits) - scores) / step
        return [np.nan_to_num(gradient, posinf=0, neginf=0) for gradient in gradients]

    def _score_layer(self, index: int, X: np.ndarray, logits: np.ndarray | None) -> np.ndarray:
        weight, bias = self.head
        return self.scorers[index](X, X @ weight.T + bias if self.is_last_only else logits)


class OwnEnsemble(Ensemble):
    """An `Ensemble` of a user's scorer, which is given the logits in place of the predicted classes."""

    def __init__(
        self, fitted: OwnLayers, images: np.ndarray, test: list[np.ndarray], logits: np.ndarray | None
    ) -> None:
        self.fitted, self.images, self.test, self.logits = fitted, images, test, logits  # type: ignore[assignment]
        self.scores = fitted.outlier_scores(test, logits)

    def select_inputs(self, indices: np.ndarray | slice) -> tuple[list[np.ndarray], np.ndarray | None]:
        return [layer[indices] for layer in self.test], None if self.logits is None else self.logits[indices]


def fit_own_ensembles(
    scorers: dict[str, Any],
    network: Backbone,
    labels: np.ndarray,
    images: np.ndarray,
    features: tuple[Features, Features],
    outputs: list[int] | slice | None,
    device: str,
    pooling: str = "gap",
) -> dict[str, OwnEnsemble]:
    """Fit each of `scorers` to every layer of the (training, test) `features`. `images` are the test ones.

    `outputs` selects the network's logits for the known classes, and is None if it has none. A scorer that
    reads the head gets average-pooled features under every `pooling`, as the head does.
    """
    train, test = features
    logits, head = None if outputs is None else test.logits[:, outputs], NO_HEAD
    if outputs is not None and any(map(reads_head, scorers.values())):
        head = _find_pooled_head(network, images, test, outputs)
    ensembles = {}
    for name, scorer in scorers.items():
        key = "gap" if reads_head(scorer) else pooling
        fitted = OwnLayers(name, scorer, train.pooled[key], labels, head, device)
        ensembles[name] = OwnEnsemble(fitted, images, test.pooled[key], logits)
    return ensembles


def score_live_points(
    path: str | None, train: np.ndarray, labels: np.ndarray, points: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the scores of `points` in a chapter's live example, under each scorer of the file `path`."""
    return _score_live_example(
        path, lambda name, scorer: fit_scorer(name, scorer, train, labels, NO_HEAD, "auto")(points, None)
    )


def score_live_layers(
    path: str | None,
    network: Backbone,
    labels: np.ndarray,
    images: np.ndarray,
    features: tuple[Features, Features],
    pooling: str = "gap",
) -> dict[str, np.ndarray]:
    """Like `score_live_points`, with a column of scores for each layer. See `fit_own_ensembles`."""
    inputs = network, labels, images, features, slice(None), "auto", pooling
    return _score_live_example(path, lambda name, each: fit_own_ensembles({name: each}, *inputs)[name].scores)


def select_applicable_scorers(scorers: dict[str, Any], has_logits: bool, has_head: bool) -> dict[str, Any]:
    """Return `scorers` without those that require logits or a head that the network lacks."""
    return {name: each for name, each in scorers.items() if is_applicable(each, has_logits, has_head)}


def list_own_scorers(scorers: dict[str, Any]) -> dict[str, str]:
    """Return the column `own_scorers` of `results`, by which a chapter finds them. Without any, there is none."""
    return {"own_scorers": ",".join(scorers)} if scorers else {}


def _score_live_example(path: str | None, score: Callable[[str, Any], np.ndarray]) -> dict[str, np.ndarray]:
    """A scorer that suits the study may reject the example's few samples or classes, which must not end the run."""
    scores = {}
    for name, scorer in load_own_scorers(path).items():
        try:
            scores[f"{name} (yours)"] = score(name, scorer)
        except UserError as error:
            logging.getLogger(__name__).warning("Left out of this live example. %s", error)
    return scores


def _find_pooled_head(
    network: Backbone, images: np.ndarray, test: Features, outputs: list[int] | slice
) -> Head:
    """Return the rows `outputs` of the head, if its input is the average-pooled last layer. A ViT's is not."""
    weight, bias = find_head(network, images)
    features = test.pooled["gap"][-1]
    if weight is None or weight.shape[1] != features.shape[1]:
        return NO_HEAD
    weight, bias = validate_head(weight, bias, features.shape[1])
    is_pooled = np.allclose(features @ weight.T + bias, test.logits, atol=1e-3 * np.abs(test.logits).max())
    return (weight[outputs], bias[outputs]) if is_pooled else NO_HEAD
