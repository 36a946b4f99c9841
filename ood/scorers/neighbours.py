"""Scores from the nearest training points: the distance to them, and the local outlier factor."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sklearn.utils import gen_batches
from torch import Tensor
from torch.linalg import vector_norm

from ood.errors import UserError, make_unknown_name_error
from ood.scorers.base import Scorer, compute_score_gradient, get_tile_size, normalise_rows
from ood.scorers.search import NeighbourIndex, estimate_centre

DEFAULT_LOF_K = 20
TILE = 384  # rows at once on a CPU
METRICS = ("euclidean", "cosine")
DUPLICATE_TOLERANCE = 1e-5  # relative to the smaller of a point's norm and the radius of the data
EXTREME_RATIO = 10  # see `_find_typical_points`


class NeighbourScorer(Scorer):
    """Searches one set of reference points or, with `per_class`, one set for each class.

    With `per_class`, a query is compared with its predicted class, or else the class with the nearest mean.
    A training point is its own nearest neighbour, so set thresholds on held-out data.
    """

    k: Any
    metric: str
    per_class: bool

    @torch.inference_mode(False)
    def score_gradient(self, X: Any, classes: Any = None) -> np.ndarray:
        """Return the gradient of `outlier_score` with respect to each row of `X`, with fixed neighbours."""

        def compute_linearised_score(x: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
            return weights * self._convert_to_metric(
                vector_norm(self._prepare_rows(x)[:, None] - neighbours, dim=2)
            )

        x, class_indices = self._validate_queries(X, classes)
        gradients = torch.empty_like(x, dtype=torch.float64)
        for index, queries, distances, rows in self._find_neighbours(x, class_indices):
            weights = self._compute_distance_gradients(index, distances, rows)
            queries = torch.arange(len(x), device=x.device)[queries]
            for part in gen_batches(len(queries), TILE):
                tile = x[queries[part]], self.points_[index][rows[part]], weights[part]
                gradients[queries[part]] = compute_score_gradient(compute_linearised_score, *tile).double()
        return gradients.numpy(force=True)

    def _fit(self, x: Tensor, class_indices: np.ndarray) -> None:
        if self.metric not in METRICS:
            raise make_unknown_name_error("metric", self.metric, METRICS)
        if not self.per_class:
            self.points_ = self._fit_reference_points({"The training set": self._prepare_rows(x.clone())})
            self.means_ = None
            return
        sets = {
            f"Class {label!r}": self._prepare_rows(
                x[self._convert_to_tensor(np.flatnonzero(class_indices == index))]
            )
            for index, label in enumerate(self.classes_.tolist())
        }
        self.points_ = self._fit_reference_points(sets)
        self.means_ = torch.stack([_estimate_mean(points, self.k_) for points in self.points_])

    @property
    def k_(self) -> int:
        """The number of neighbours that a score uses."""
        return self.k

    def _fit_reference_points(self, sets: dict[str, Tensor]) -> list[Tensor]:
        """Fit each named set of training points, and return the points to search."""
        raise NotImplementedError

    def _compute_distance_gradients(self, index: int, distances: Tensor, rows: Tensor) -> Tensor:
        """Return the derivative of the score with respect to the distance to each neighbour."""
        raise NotImplementedError

    def _score_neighbours(self, index: int, distances: Tensor, rows: Tensor) -> Tensor:
        """Return the scores of queries whose neighbours in set `index` have these `distances` and `rows`."""
        raise NotImplementedError

    def _score(self, x: Tensor, class_indices: Tensor | None, exclude_self: bool = False) -> Tensor:
        scores = x.new_empty(len(x), dtype=torch.float64)
        for index, queries, distances, rows in self._find_neighbours(x, class_indices, exclude_self):
            scores[queries] = self._score_neighbours(index, distances, rows)
        return scores

    def _score_leave_one_out(self, x: Tensor, class_indices: Tensor | None) -> Tensor:
        return self._score(x, None, exclude_self=True)

    def _prepare_rows(self, x: Tensor) -> Tensor:
        return normalise_rows(x) if self.metric == "cosine" else x

    def _convert_to_metric(self, euclidean: Tensor) -> Tensor:
        """Between unit vectors, 1 - cosine is half the squared Euclidean distance."""
        return euclidean.square() / 2 if self.metric == "cosine" else euclidean

    def _find_neighbours(
        self, x: Tensor, class_indices: Tensor | None, exclude_self: bool = False
    ) -> Iterator[tuple[int, Tensor | slice, Tensor, Tensor]]:
        """Yield each set's index, the rows of `x` that it scores, and their neighbours' distances and rows."""
        x = self._prepare_rows(x)
        groups: dict[int, Tensor | slice] = {0: slice(None)}
        if self.per_class and self.means_ is not None:
            if class_indices is None:
                class_indices = self._search_points(x, self.means_, 1)[1][:, 0]
            groups = {
                index: (class_indices == index).nonzero()[:, 0] for index in class_indices.unique().tolist()
            }
        for index, queries in groups.items():
            points = self.points_[index]
            k = min(self.k_ + exclude_self, len(points))
            distances, rows = self._search_points(x[queries], points, k)
            if k > self.k_:  # a query is not its own first neighbour if it is nearest to another class's mean
                is_self = distances[:, :1] <= 1e-3 * distances[:, -1:]
                distances, rows = (each[:, 1:].where(is_self, each[:, :-1]) for each in (distances, rows))
            yield index, queries, self._convert_to_metric(distances), rows


class KNN(NeighbourScorer):
    """The distance to the `k`-th nearest training point.

    `metric` is "euclidean" or "cosine". With `per_class`, only the query's own class is searched.
    """

    _tensor_attributes = ("points_", "means_")

    def __init__(
        self,
        k: int = 5,
        *,
        metric: str = "euclidean",
        per_class: bool = False,
        false_alarm_rate: float | None = 0.05,
        device: str = "auto",
    ) -> None:
        self.k = k
        self.metric = metric
        self.per_class = per_class
        self.false_alarm_rate = false_alarm_rate
        self.device = device

    def _fit_reference_points(self, sets: dict[str, Tensor]) -> list[Tensor]:
        check_neighbour_count(self.k)
        for name, points in sets.items():
            if len(points) < self.k:
                raise UserError(f"{name} has {len(points)} points, too few for k = {self.k}.")
        return list(sets.values())

    def _score_neighbours(self, index: int, distances: Tensor, rows: Tensor) -> Tensor:
        return distances[:, -1]

    def _compute_distance_gradients(self, index: int, distances: Tensor, rows: Tensor) -> Tensor:
        gradients = torch.zeros_like(distances)
        gradients[:, -1] = 1
        return gradients


class LOF(NeighbourScorer):
    """The local outlier factor: the mean density at a query's `k` neighbours over its own. Inliers score about 1.

    `reach(x, y) = max(distance(x, y), k_distance(y))`, and a point's density is 1 / its mean reach to its
    neighbours. Duplicate training points count once: their density would otherwise be infinite, and a query
    near them would outscore any real outlier. `metric` and `per_class` are as for `KNN`.

    `k` defaults to 20. If that is too many for the whole training set, `fit` warns and uses half the number of
    distinct points, which `k_` reports. A `k` that is given, or too large for one class, is never reduced.
    """

    _tensor_attributes = ("points_", "means_", "graphs_")

    def __init__(
        self,
        k: int | None = None,
        *,
        metric: str = "euclidean",
        per_class: bool = False,
        false_alarm_rate: float | None = 0.05,
        device: str = "auto",
    ) -> None:
        self.k = k
        self.metric = metric
        self.per_class = per_class
        self.false_alarm_rate = false_alarm_rate
        self.device = device

    @property
    def k_(self) -> int:
        """The number of neighbours that a score uses."""
        return self.k or self.graphs_[0][0].shape[1]

    def scores_by_k(self, X: Any, ks: list[int], classes: Any = None) -> dict[str, np.ndarray]:
        """Return `lof` and `knn` scores from one search, with a column for each of `ks`, up to the fitted k."""
        x, class_indices = self._validate_queries(X, classes)
        if not all(1 <= k <= self.k_ for k in ks):
            raise UserError(f"Each of ks must be in [1, {self.k_}], up to the fitted k; got {ks=}.")
        lof, knn = x.new_empty(2, len(x), len(ks), dtype=torch.float64)
        for index, queries, distances, rows in self._find_neighbours(x, class_indices):
            for column, k in enumerate(ks):
                lof[queries, column] = self._score_neighbours(index, distances[:, :k], rows[:, :k])
                knn[queries, column] = distances[:, k - 1]
        return {"lof": lof.numpy(force=True), "knn": knn.numpy(force=True)}

    def _fit_reference_points(self, sets: dict[str, Tensor]) -> list[Tensor]:
        k = DEFAULT_LOF_K if self.k is None else self.k
        check_neighbour_count(k)
        self.graphs_ = []
        for name, points in sets.items():
            index, distances, rows = _index_distinct_points(points, k)
            if (count := len(index.points)) <= k:
                if self.k is not None or self.per_class or count < 2:
                    raise UserError(f"{name} has {count} distinct points; k = {k} needs more than that.")
                k = count // 2  # with all other points as neighbours, the scores would be nearly constant
                warnings.warn(f"{name} has only {count} distinct points, so LOF uses {k=}.", stacklevel=2)
            self.search_indices_[id(index.points)] = index
            neighbours = slice(1, k + 1)  # the first is the point itself
            graph = self._convert_to_metric(distances[:, neighbours]), rows[:, neighbours]
            self.graphs_.append((graph[0].contiguous(), graph[1].contiguous()))
        return [index.points for index in self.search_indices_.values()]

    def _score_neighbours(self, index: int, distances: Tensor, rows: Tensor) -> Tensor:
        k_distance, density = self._compute_densities(index, distances.shape[1])
        return density.take(rows).mean(1) * torch.maximum(distances, k_distance.take(rows)).mean(1)

    def _compute_densities(self, index: int, k: int) -> tuple[Tensor, Tensor]:
        """Return the k-distance and the local reachability density of each point of set `index`."""
        distances, rows = self.graphs_[index]
        k_distance = distances[:, k - 1].contiguous()
        return k_distance, 1 / torch.maximum(distances[:, :k], k_distance.take(rows[:, :k])).mean(1)

    def _compute_distance_gradients(self, index: int, distances: Tensor, rows: Tensor) -> Tensor:
        k_distance, density = self._compute_densities(index, self.k_)
        return density[rows].mean(1, keepdim=True) * (distances > k_distance[rows]) / self.k_


def check_neighbour_count(k: Any) -> None:
    """Raise `UserError` unless `k` is a positive integer."""
    if not isinstance(k, int | np.integer) or k < 1:
        raise UserError(f"k must be an integer of at least 1; got {k=}.")


def _index_distinct_points(points: Tensor, k: int) -> tuple[NeighbourIndex, Tensor, Tensor]:
    """Drop each point that duplicates an earlier one, and return an index of the rest.

    Also returns the distances and rows of each one's `k + 1` nearest points, or of all if there are fewer.
    """
    radius = _find_typical_points(points, k)[1].mean()
    while True:
        index = NeighbourIndex(points)
        distances, rows = index.search(points, min(k + 1, len(points)))
        tolerance = DUPLICATE_TOLERANCE * vector_norm(points, dim=1, keepdim=True).clamp(max=radius)
        is_earlier = rows < torch.arange(len(points), device=points.device)[:, None]
        is_duplicate = ((distances <= tolerance) & is_earlier).any(1)
        if not is_duplicate.any():
            return index, distances, rows
        points = points[~is_duplicate]


def _find_typical_points(points: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the rows of `points` without up to `k` extreme ones, and their distances from the median.

    A point is extreme if it is over EXTREME_RATIO times as far from the median as the (k + 1)-th farthest.
    """
    centre = estimate_centre(points)
    distances = torch.cat(
        [vector_norm(tile - centre, dim=1) for tile in points.split(get_tile_size(points, TILE))]
    )
    reference = distances.topk(min(k + 1, (len(points) + 1) // 2)).values[-1]
    rows = (distances <= EXTREME_RATIO * reference).nonzero()[:, 0]
    return rows, distances[rows]


def _estimate_mean(points: Tensor, k: int) -> Tensor:
    """Return the float64 mean of `points`, without up to `k` extreme ones."""
    rows, _ = _find_typical_points(points, k)
    sums = [points[part].sum(0, dtype=torch.float64) for part in rows.split(get_tile_size(points, TILE))]
    return torch.stack(sums).sum(0) / len(rows)
