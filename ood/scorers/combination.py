"""Combine several scores into one."""

__lazy_modules__ = ["sklearn.linear_model"]  # it takes most of a second, and only `Combiner.fit` needs it

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.utils.validation import check_is_fitted

from ood.errors import UserError
from ood.metrics import convert_to_array
from ood.scorers.base import clear_on_failure, clone_without_threshold, validate_matrix


class PerLayer(BaseEstimator):
    """A copy of `scorer` for each layer of a network. `layers` is a list of feature matrices."""

    def __init__(self, scorer: Any) -> None:
        self.scorer = scorer

    def fit(self, layers: Sequence[Any], y: Any = None) -> Self:
        """Fit one copy on each layer's training features, with optional class labels `y`."""
        with clear_on_failure(self):
            self.scorers_ = [clone_without_threshold(self.scorer).fit(X, y) for X in layers]
        return self

    def outlier_scores(self, layers: Sequence[Any], classes: Any = None) -> np.ndarray:
        """Return scores with a row for each input and a column for each layer."""
        return np.column_stack([scorer.outlier_score(X, classes) for scorer, X in self._zip_layers(layers)])

    def score_gradients(self, layers: Sequence[Any], classes: Any = None) -> list[np.ndarray]:
        """Return each layer's `score_gradient`."""
        return [scorer.score_gradient(X, classes) for scorer, X in self._zip_layers(layers)]

    def _zip_layers(self, layers: Sequence[Any]) -> list[tuple[Any, Any]]:
        check_is_fitted(self)
        if len(layers) != len(self.scorers_):
            raise UserError(
                f"Expected a list of {len(self.scorers_)} layers, as in fit, but got {len(layers)}."
            )
        return list(zip(self.scorers_, layers, strict=True))


class Combiner(BaseEstimator):
    """A weighted sum of columns of scores, each in units of its standard deviation on known inputs."""

    def fit(self, known: Any, unknown: Any = None) -> Self:
        """Fit `scales_` and `weights_` on scores of inputs that the scorers were not fitted on.

        Given `unknown` examples, logistic regression sets the weights (Lee et al., 2018); the sum is its
        logit, since the probability would saturate. Without them, or with one column, every weight is 1.
        """
        with clear_on_failure(self):
            known = validate_matrix(self, known, reset=True, dtype=np.float64, ensure_min_samples=2)
            self.scales_ = np.array([_compute_scale(column, np.std) for column in known.T])
            self.weights_ = np.ones(known.shape[1])
            if unknown is not None and known.shape[1] > 1:
                scores = np.vstack([known, validate_matrix(self, unknown, reset=False)])
                is_unknown = np.arange(len(scores)) >= len(known)
                regression = LogisticRegression(solver="newton-cg")
                self.weights_ = regression.fit((scores - known.mean(0)) / self.scales_, is_unknown).coef_[0]
        return self

    def outlier_score(self, scores: Any) -> np.ndarray:
        """Return the weighted sum of each row of `scores`."""
        check_is_fitted(self)
        return validate_matrix(self, scores, reset=False) / self.scales_ @ self.weights_


def scaled_sum(
    scores: Sequence[Any], held_out: Sequence[Any], spread: Callable[[np.ndarray], float] = np.std
) -> np.ndarray:
    """Return the float64 sum of the scores, each divided by its `spread` on held-out known inputs.

    With the standard deviation, this is the hybrid of Denouden et al. (2018). A score that is constant
    on the held-out inputs is left unscaled.
    """
    scores, held_out = (
        [np.asarray(convert_to_array(x), np.float64) for x in each] for each in (scores, held_out)
    )
    return np.sum(
        [x / _compute_scale(known, spread) for x, known in zip(scores, held_out, strict=True)], axis=0
    )


def _compute_scale(known: np.ndarray, spread: Callable[[np.ndarray], float]) -> float:
    return (spread(known) if np.ptp(known) else 0) or 1
