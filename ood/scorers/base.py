"""The estimator interface, input validation and device handling that all scorers share."""

import math
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, OutlierMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ood.device import select_device
from ood.errors import UserError
from ood.metrics import convert_to_array
from ood.scorers.calibration import compute_min_calibration_count, compute_threshold
from ood.scorers.search import NeighbourIndex

FLOAT_DTYPES = [np.float64, np.float32]


def _manage_fit(fit: Callable[..., Any]) -> Callable[..., Any]:
    """Make `fit` set the threshold, and leave the scorer unfitted if it raises."""

    @wraps(fit)
    def managed_fit(self: "Scorer", X: Any, *arguments: Any, **options: Any) -> "Scorer":
        if type(self).fit is not managed_fit:  # called through `super()`, by a `fit` that is itself managed
            return fit(self, X, *arguments, **options)
        with clear_on_failure(self):
            fit(self, X, *arguments, **options)
            if self.false_alarm_rate is not None:
                self._fit_threshold(X, arguments[0] if arguments else options.get("y"))
        return self

    return managed_fit


class Scorer(OutlierMixin, BaseEstimator):
    """The base class of all scorers: a scikit-learn outlier detector.

    A subclass defines `fit(X, y=None)` and `outlier_score(X, classes=None)`, and inherits the rest. After
    `fit`, held-out training rows set the threshold of `predict`, so that it flags about `false_alarm_rate` of
    new inliers. That may fit copies of the scorer on 80% of the rows; `false_alarm_rate=None` skips it.

    The built-in scorers define `_fit` and `_score` instead, which receive validated tensors on `device`.
    Their fitted tensors stay on that device and are pickled as NumPy arrays, so a pickle loads anywhere.
    """

    device: str = "auto"
    false_alarm_rate: float | None = 0.05
    _tensor_attributes: ClassVar[tuple[str, ...]] = ()  # fitted attributes that follow `device`

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "fit" in vars(cls):
            cls.fit = _manage_fit(cls.fit)  # type: ignore[method-assign]

    @_manage_fit
    @torch.inference_mode(False)
    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit on known samples `X` (an array, data frame or tensor) with optional class labels `y`."""
        x = self._validate_features(X, reset=True)
        self.has_labels_ = y is not None
        labels = validate_labels(y, len(x)) if self.has_labels_ else np.zeros(len(x))
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        self.tensor_device_ = x.device
        self.search_indices_: dict[int, NeighbourIndex] = {}
        self._fit(x, class_indices)
        return self

    def outlier_score(self, X: Any, classes: Any = None) -> np.ndarray:
        """Return one score per row of `X`; larger is more unusual. `classes` are optional predicted labels."""
        return self._score(*self._validate_queries(X, classes)).numpy(force=True)

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the negated `outlier_score`: as in scikit-learn, larger is more normal."""
        return -np.asarray(convert_to_array(self.outlier_score(X)))

    def decision_function(self, X: Any) -> np.ndarray:
        """Return `score_samples(X) - offset_`, which is negative for outliers."""
        check_is_fitted(self)
        if not hasattr(self, "offset_"):
            reason = getattr(self, "threshold_error_", "it was fitted with false_alarm_rate=None")
            raise NotFittedError(f"The scorer has no threshold ({reason}). Call calibrate(X_held_out).")
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """Return -1 for each outlier and 1 for each inlier."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def calibrate(self, X: Any, false_alarm_rate: float | None = None) -> Self:
        """Set the threshold from known samples `X` that were not given to `fit`.

        A new sample from their distribution is then flagged with probability at most `false_alarm_rate`,
        which defaults to the scorer's own, or 0.05.
        """
        rate = (self.false_alarm_rate or 0.05) if false_alarm_rate is None else false_alarm_rate
        scores = self.outlier_score(X)
        if len(scores) < (required := compute_min_calibration_count(rate)):
            raise UserError(f"false_alarm_rate={rate} requires {required} held-out rows; got {len(scores)}.")
        self.offset_ = -compute_threshold(scores, rate)
        return self

    def _fit_threshold(self, X: Any, y: Any) -> None:
        rate: Any = self.false_alarm_rate
        sample_count = max(500, 25 * compute_min_calibration_count(rate))
        try:
            X = X if hasattr(X, "shape") else np.asarray(X)
            y = None if y is None else np.asarray(convert_to_array(y))
            order = np.random.default_rng(0).permutation(len(X))
            scores = None
            if has_builtin_methods(self):
                sample = _select_rows(X, order[:sample_count]), _select_rows(y, order[:sample_count])
                scores = self._score_leave_one_out(*self._validate_queries(*sample))
            if scores is None:
                scores = self._cross_validate(X, y, order, sample_count)
            self.offset_ = -compute_threshold(scores, rate)
        except Exception as error:  # such as too few rows for k; `outlier_score` must still work
            self.threshold_error_ = f"scoring held-out rows raised {error!r}"

    def _cross_validate(self, X: Any, y: Any, order: np.ndarray, sample_count: int) -> np.ndarray:
        """Return the out-of-fold scores of as many of five folds as give a stable threshold."""
        scores: list[float] = []
        for fold in np.array_split(order, min(5, len(order))):
            scorer = clone_without_threshold(self)
            train = np.setdiff1d(order, fold[:sample_count])
            scorer.fit(_select_rows(X, train), *([] if y is None else [y[train]]))
            scores += scorer.outlier_score(_select_rows(X, fold[:sample_count])).tolist()
            if len(scores) >= 0.4 * sample_count:
                break
        return np.array(scores)

    def _score_leave_one_out(self, x: Tensor, class_indices: Tensor | None) -> Tensor | None:
        """Score training rows as if each had been left out, or return None if that requires refitting."""
        return None

    def _fit(self, x: Tensor, class_indices: np.ndarray) -> None:
        """`class_indices` index `classes_`. `x` may share the caller's memory: never modify or keep it."""
        raise NotImplementedError

    def _score(self, x: Tensor, class_indices: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _validate_features(self, X: Any, reset: bool) -> Tensor:
        # A float matrix is checked on the device, without a pass over host memory.
        if _is_float_matrix(X) and math.isfinite((x := self._convert_to_tensor(X)).sum()):
            validate_data(self, X, reset=reset, skip_check_array=True)
            if reset:
                self.columns_ = None
            return x
        array = validate_matrix(self, X, reset, dtype=FLOAT_DTYPES, ensure_min_samples=2 if reset else 1)
        return self._convert_to_tensor(array)

    @torch.inference_mode(False)
    def _validate_queries(self, X: Any, classes: Any) -> tuple[Tensor, Tensor | None]:
        """Return `X` and the index in `classes_` of each predicted class, as tensors on `device`."""
        check_is_fitted(self)
        x = self._validate_features(X, reset=False)
        if getattr(self, "tensor_device_", None) != x.device:  # after unpickling or `set_params(device=...)`
            state = {name: getattr(self, name) for name in self._tensor_attributes}
            self.__dict__.update(tree_map_only((np.ndarray, Tensor), self._convert_to_tensor, state))
            self.tensor_device_, self.search_indices_ = x.device, {}
        if classes is None:
            return x, None
        classes = validate_labels(classes, len(x))
        if unseen := set(classes.tolist()) - set(self.classes_.tolist()):
            raise UserError(f"Class {min(unseen)!r} was not among the labels y given to fit.")
        return x, self._convert_to_tensor(np.searchsorted(self.classes_, classes))

    def _search_points(self, queries: Tensor, points: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Find the `k` nearest of the fitted `points`, whose search index is built on first use."""
        if id(points) not in self.search_indices_:
            self.search_indices_[id(points)] = NeighbourIndex(points)
        return self.search_indices_[id(points)].search(queries, k)

    def _convert_to_tensor(self, array: Any) -> Tensor:
        return convert_to_tensor(array, select_device(self.device))

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        for name in ("tensor_device_", "search_indices_"):  # rebuilt by the next call that scores
            state.pop(name, None)
        names = [name for name in state if has_builtin_methods(self) or name in self._tensor_attributes]
        return state | tree_map_only(Tensor, convert_to_array, {name: state[name] for name in names})


@contextmanager
def clear_on_failure(estimator: BaseEstimator) -> Iterator[None]:
    """Wrap a fit: drop the previous threshold first, and every fitted attribute if the fit raises."""
    for name in ("offset_", "threshold_error_"):
        vars(estimator).pop(name, None)
    try:
        yield
    except BaseException:
        for name in [name for name in vars(estimator) if name.endswith("_")]:
            delattr(estimator, name)
        raise


def has_builtin_methods(scorer: Any) -> bool:
    """Return whether `scorer` has the built-in `fit` and `outlier_score`, which accept tensors."""
    return all(
        getattr(type(scorer), name, None) is getattr(Scorer, name) for name in ("fit", "outlier_score")
    )


def clone_without_threshold(scorer: Any) -> Any:
    """Return an unfitted copy of any scorer. If it is a `Scorer`, its `fit` will not compute a threshold."""
    scorer = clone(scorer, safe=False)
    if isinstance(scorer, Scorer):
        scorer.false_alarm_rate = None
    return scorer


def validate_matrix(estimator: Any, X: Any, reset: bool, **options: Any) -> np.ndarray:
    """scikit-learn's `validate_data`, extended to tensors and to column names that are not strings."""
    array = validate_data(estimator, convert_to_array(X), reset=reset, **options)
    columns = list(X.columns) if hasattr(X, "columns") else None
    if reset:
        estimator.columns_ = columns
    elif columns and (expected := getattr(estimator, "columns_", None)) and columns != expected:
        raise UserError(
            "The column names of X must match those given to fit, in the same order: "
            f"expected {reprlib.repr(expected)}, got {reprlib.repr(columns)}."
        )
    return array


def validate_labels(labels: Any, row_count: int) -> np.ndarray:
    """Return `labels` as a vector, or raise `UserError` if its length is not `row_count`."""
    labels = column_or_1d(check_array(convert_to_array(labels), dtype=None, ensure_2d=False, input_name="y"))
    if len(labels) != row_count:
        raise UserError(f"There are {row_count} rows but {len(labels)} class labels.")
    return labels


def convert_to_tensor(array: Any, device: torch.device) -> Tensor:
    """Return `array` as a contiguous tensor on `device`. It may share memory with `array`."""
    if isinstance(array, Tensor):
        return array.detach().to(device).contiguous()
    array = np.require(array, requirements=["C", "W"])
    # NumPy counts a reversed axis of length 1 as contiguous, but PyTorch rejects its negative stride.
    return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array).to(device)


def normalise_rows(x: Tensor) -> Tensor:
    """Scale each row to unit L2 norm. Rows of zeros are left unchanged."""
    return x / torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)


def get_tile_size(x: Tensor, cpu_rows: int) -> int:
    """Return the number of rows of `x` to process at once: `cpu_rows` on a CPU, 2^26 elements on a GPU."""
    return cpu_rows if x.is_cpu else max(cpu_rows, 2**26 // x.shape[1])


@torch.enable_grad()
def compute_score_gradient(score: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Return the gradient of `score(x, *arguments)` with respect to each row of `x`.

    Non-finite entries, as at a distance of 0, are set to 0.
    """
    x = x.detach().clone().requires_grad_()  # the clone of an inference tensor supports autograd
    return torch.autograd.grad(score(x, *arguments).sum(), x)[0].nan_to_num(0, 0, 0)


def _select_rows(X: Any, rows: np.ndarray) -> Any:
    return None if X is None else getattr(X, "iloc", X)[rows]


def _is_float_matrix(X: Any) -> bool:
    if isinstance(X, Tensor):
        is_float = X.layout == torch.strided and X.dtype in (torch.float32, torch.float64)
    else:
        is_float = type(X) is np.ndarray and X.dtype in FLOAT_DTYPES
    return is_float and X.ndim == 2 and min(X.shape) >= 2
