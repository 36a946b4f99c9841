"""Metrics of how well a score separates known inputs from unknown ones. A larger score is more unusual."""

from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ood.errors import UserError

RESAMPLE_COUNT = 200  # bootstrap resamples per interval
Z_95 = NormalDist().inv_cdf(0.975)  # the half-width of a 95% interval, in standard errors

METRIC_LABELS = {
    "auroc": "AUROC",
    "tnr_at_95_tpr": "TNR at 95% TPR",
    "fpr_at_95_tpr_unknown_positive": "FPR at 95% TPR",
    "detection_accuracy": "Detection accuracy",
    "aupr_in": "AUPR in",
    "aupr_out": "AUPR out",
    "lead": "AUROC lead",
}


def evaluate(known_scores: ArrayLike, unknown_scores: ArrayLike) -> dict[str, float]:
    """Return every metric of the book, each a fraction in [0, 1].

    - `auroc`: the probability that an unknown input outscores a known one; a tie counts half.
    - `auroc_low`, `auroc_high`: its 95% confidence interval.
    - `tnr_at_95_tpr`: known is positive. The unknown inputs rejected while 95% of known ones are accepted.
    - `fpr_at_95_tpr_unknown_positive`: the known inputs flagged while 95% of unknown ones are detected.
    - `detection_accuracy`: the mean of the two classes' accuracies, at the best threshold.
    - `aupr_in`, `aupr_out`: average precision with the known, or the unknown, inputs as positive.

    The arguments are two sets of scores, not scikit-learn's `(y_true, y_score)`, which raises `UserError`.
    """
    known, unknown = validate_scores(known_scores, "known"), validate_scores(unknown_scores, "unknown")
    if _are_labels_for(known, unknown) or _are_labels_for(unknown, known):
        raise UserError(
            "One argument looks like binary labels for the other, but evaluate takes (known_scores, "
            "unknown_scores). If 1 marks unknown inputs, call evaluate(scores[labels != 1], scores[labels == 1])."
        )
    return _compute_auroc(known, unknown) | _compute_threshold_metrics(*_rank_scores(known, unknown))


def compute_metric_intervals(known_scores: ArrayLike, unknown_scores: ArrayLike) -> dict[str, float]:
    """Return the metrics of `evaluate`, each with a 95% interval in `NAME_low` and `NAME_high`.

    The AUROC's interval is DeLong's. The others come from a seeded percentile bootstrap of both sets.
    """
    known, unknown = validate_scores(known_scores, "known"), validate_scores(unknown_scores, "unknown")
    ranks, rng = _rank_scores(known, unknown), np.random.default_rng(0)
    resamples = [
        _compute_threshold_metrics(*(rng.choice(each, len(each)) for each in ranks))
        for _ in range(RESAMPLE_COUNT)
    ]
    result, bound = _compute_auroc(known, unknown), _compute_perfect_score_bound(known, unknown)
    for name, value in _compute_threshold_metrics(*ranks).items():
        low, high = np.quantile([resample[name] for resample in resamples], [0.025, 0.975]).tolist()
        result |= {
            name: value,
            f"{name}_low": min(low, value, bound),
            f"{name}_high": max(high, value, 1 - bound),
        }
    return result


def compare(first: tuple[ArrayLike, ArrayLike], second: tuple[ArrayLike, ArrayLike]) -> dict[str, float]:
    """Return the `lead` of one method's AUROC over another's, and its 95% interval `lead_low`, `lead_high`.

    Each argument is (known scores, unknown scores), of the same inputs in the same order. Pairing cancels
    the sampling noise that the two methods share (DeLong et al., 1988).
    """
    placements = compute_placements(*first), compute_placements(*second)
    sizes = [[len(part) for part in method] for method in placements]
    if sizes[0] != sizes[1] or min(sizes[0]) < 2:
        raise UserError(f"Both methods must score the same inputs, two or more of each kind; got {sizes=}.")
    differences = [a - b for a, b in zip(*placements, strict=True)]
    lead = float(differences[0].mean())
    margin = float(Z_95 * np.sqrt(sum(part.var(ddof=1) / len(part) for part in differences)))
    return {"lead": lead, "lead_low": lead - margin, "lead_high": lead + margin}


def convert_to_array(values: Any) -> Any:
    """Return a PyTorch tensor of any dtype or device as a NumPy array, and any other value unchanged."""
    if not hasattr(type(values), "detach"):  # duck typing, so that this module does not import torch
        return values
    if "sparse" in str(values.layout):
        raise UserError("Sparse tensors are not supported. Convert the input with `.to_dense()`.")
    return (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy(force=True)


def validate_scores(scores: ArrayLike, kind: str) -> np.ndarray:
    """Return `scores` as a non-empty float64 vector without NaN. `kind` names them in the error message."""
    if isinstance(scores, list | tuple):
        scores = [convert_to_array(score) for score in scores]
    array = np.asarray(convert_to_array(scores), dtype=np.float64)
    if array.ndim != 1 or not len(array):
        raise UserError(f"The {kind} scores must be a non-empty vector, but have shape {array.shape}.")
    if np.isnan(array).any():
        raise UserError(f"{np.isnan(array).sum()} of the {len(array)} {kind} scores are NaN.")
    return array


def _are_labels_for(labels: np.ndarray, scores: np.ndarray) -> bool:
    if len(labels) != len(scores) or len(labels) < 4:
        return False
    return np.unique(labels).tolist() in ([0, 1], [-1, 1], [1, 2]) and len(np.unique(scores)) > 2


def _rank_scores(known: np.ndarray, unknown: np.ndarray) -> list[np.ndarray]:
    """Replace each score by its index among the sorted distinct scores of both sets."""
    return np.split(np.unique(np.concatenate([known, unknown]), return_inverse=True)[1], [len(known)])


def _compute_threshold_metrics(known_ranks: np.ndarray, unknown_ranks: np.ndarray) -> dict[str, float]:
    rank_count = max(known_ranks.max(), unknown_ranks.max()) + 1
    known, unknown = (np.bincount(ranks, minlength=rank_count) for ranks in (known_ranks, unknown_ranks))
    tpr_minus_fpr = np.cumsum(known) / len(known_ranks) - np.cumsum(unknown) / len(unknown_ranks)
    return {
        "tnr_at_95_tpr": 1 - _compute_fpr_at_95_tpr(known, unknown),
        "fpr_at_95_tpr_unknown_positive": _compute_fpr_at_95_tpr(unknown[::-1], known[::-1]),
        "detection_accuracy": float(1 + tpr_minus_fpr.max()) / 2,
        "aupr_in": _compute_average_precision(known, unknown),
        "aupr_out": _compute_average_precision(unknown[::-1], known[::-1]),
    }


def _compute_fpr_at_95_tpr(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The arguments are counts per distinct score, ordered from the most to the least positive-like."""
    threshold = np.argmax(100 * np.cumsum(positives) >= 95 * positives.sum())
    return float(negatives[: threshold + 1].sum() / negatives.sum())


def _compute_average_precision(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Sum the precision-recall curve as a step function. The trapezoidal rule would reward ties."""
    precision = np.cumsum(positives) / np.cumsum(positives + negatives).clip(min=1)
    return float(np.average(precision, weights=positives))


def compute_placements(known_scores: ArrayLike, unknown_scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each input, the fraction of the other set that it is ranked correctly against."""
    known, unknown = validate_scores(known_scores, "known"), validate_scores(unknown_scores, "unknown")

    def compute_fraction_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
        others = np.sort(others)
        return (others.searchsorted(values, "left") + others.searchsorted(values, "right")) / (
            2 * len(others)
        )

    return 1 - compute_fraction_below(known, unknown), compute_fraction_below(unknown, known)


def _compute_auroc(known: np.ndarray, unknown: np.ndarray) -> dict[str, float]:
    """Return the AUROC with the interval of DeLong et al. (1988), on the logit scale to stay within [0, 1]."""
    known, unknown = compute_placements(np.sort(known), np.sort(unknown))
    auroc, low, high = float(unknown.mean()), 0.0, 1.0
    if min(len(known), len(unknown)) >= 2:
        if auroc in (0, 1):
            bound = _compute_perfect_score_bound(known, unknown)
            low, high = (bound, 1.0) if auroc else (0.0, 1 - bound)
        else:
            variance = known.var(ddof=1) / len(known) + unknown.var(ddof=1) / len(unknown)
            margin = Z_95 * np.sqrt(variance) / (auroc * (1 - auroc))
            odds = auroc / (1 - auroc) * np.exp([-margin, margin])
            low, high = (odds / (1 + odds)).tolist()
    return {"auroc": auroc, "auroc_low": low, "auroc_high": high}


def _compute_perfect_score_bound(known: np.ndarray, unknown: np.ndarray) -> float:
    """Return the Clopper-Pearson lower bound on a rate observed as 1, where the sample variance is 0."""
    return float(0.025 ** (1 / min(len(known), len(unknown))))
