"""The Mahalanobis distance from Gaussians fitted to the known classes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.utils import gen_batches
from torch import Tensor

from ood.device import check_memory, full_precision, reuse_freed_memory
from ood.errors import UserError, make_unknown_name_error
from ood.scorers.base import Scorer, compute_score_gradient, get_tile_size, normalise_rows

INVERSES = ("floored", "pseudo", "plain")
FLOOR = 1e-6  # on the correlation matrix's eigenvalues: far above float32 rounding, far below real variance
TILE = 1024  # rows held in float64 at once
STRIP = 192  # columns of a symmetric matrix at once, so that products can skip its upper triangle
FLOAT32_MIN_FEATURES = 128  # with fewer, float32 products save little time
FLOAT32_MAX_NORM = 2e3  # of the inverse correlation matrix, which multiplies float32's rounding of 1e-7


class Gaussians(NamedTuple):
    """One or more Gaussians that share a covariance."""

    means: Tensor
    precision: Tensor  # the inverse of the covariance
    rank: int
    is_well_conditioned: bool = False  # enough for float32 products

    def compute_squared_distances(self, x: Tensor) -> Tensor:
        """Return a column for each mean. Expanding the square lets one matrix product serve all means."""
        centre = self.means.mean(0)
        means, x = self.means - centre, x - centre
        if self.is_well_conditioned and len(means) == 1 and not x.requires_grad:
            with full_precision(x.device):
                squared = _compute_quadratic_form(x.float(), self.precision)
            if squared.isfinite().all():
                return squared[:, None]
        weighted_means = means @ self.precision
        offsets = torch.linalg.vecdot(weighted_means, means)
        return (
            _compute_quadratic_form(x, self.precision)[:, None] - 2 * x @ weighted_means.T + offsets
        ).clamp(min=0)


class Mahalanobis(Scorer):
    """`sqrt((x - mean)' inverse(covariance) (x - mean))`, to the nearest class or the predicted one.

    - `per_class`: a maximum-likelihood covariance for each class, instead of one shared covariance.
    - `shrink`: Ledoit-Wolf shrinkage of the within-class covariance.
    - `normalise`: scale every row to unit norm first.
    - `relative`: the squared distance minus that to one Gaussian over all classes. It may be negative.
    - `inverse` matters only for a singular covariance. `floored` gives directions without variance a tiny
      one, so a step along them is finite and very unusual. `pseudo` ignores them. `plain` inverts the matrix
      as it is, which amplifies rounding error; negative squared distances count as 0. It reproduces papers.

    The arithmetic is float64. Only for many float32 rows of 128 features or more, whose covariance proves
    well conditioned, does a CPU compute the large products in float32.
    """

    _tensor_attributes = ("gaussians_", "background_")

    def __init__(
        self,
        *,
        per_class: bool = False,
        shrink: bool = False,
        normalise: bool = False,
        relative: bool = False,
        inverse: str = "floored",
        false_alarm_rate: float | None = 0.05,
        device: str = "auto",
    ) -> None:
        self.per_class = per_class
        self.shrink = shrink
        self.normalise = normalise
        self.relative = relative
        self.inverse = inverse
        self.false_alarm_rate = false_alarm_rate
        self.device = device

    @torch.inference_mode(False)
    def score_gradient(self, X: Any, classes: Any = None) -> np.ndarray:
        """Return the gradient of `outlier_score` with respect to each row of `X`."""
        gradient = partial(compute_score_gradient, self._score_tile)
        return _map_tiles(gradient, *self._validate_queries(X, classes)).numpy(force=True)

    def nearest_class(self, X: Any) -> np.ndarray:
        """Return the label of each row's nearest class. With a shared covariance, this is LDA."""
        x, _ = self._validate_queries(X, None)
        indices = _map_tiles(lambda tile, _: self._compute_class_distances(tile).argmin(1), x, None)
        return self.classes_[indices.numpy(force=True)]

    def _fit(self, x: Tensor, class_indices: np.ndarray) -> None:
        if self.inverse not in INVERSES:
            raise make_unknown_name_error("inverse", self.inverse, INVERSES)
        class_sizes = np.bincount(class_indices)
        if self.relative and len(class_sizes) < 2:
            raise UserError("relative=True requires labels y of two classes or more.")
        if (class_sizes.min() if self.per_class else class_sizes.max()) < 2:
            label = self.classes_.tolist()[class_sizes.argmin()]
            raise UserError(f"Class {label!r} has only one point, which gives no covariance.")
        members = self._convert_to_tensor(np.argsort(class_indices, kind="stable")).split(
            class_sizes.tolist()
        )
        groups = [[rows] for rows in members] if self.per_class else [list(members)]
        check_memory(
            8 * x.shape[1] ** 2 * (len(groups) + 3),  # each precision matrix, and the workspace for one
            f"{'A covariance for each class' if self.per_class else 'A covariance'} of {x.shape[1]:,} features",
            "Use fewer features, or KNN or LOF.",
        )
        self.gaussians_: list[Gaussians] = []
        within_class: Any = 0
        for group in groups:
            gaussians, covariance = self._fit_gaussians(x, group)
            self.gaussians_.append(gaussians)
            if self.relative:
                within_class = within_class + covariance * (sum(map(len, group)) / len(x))
        self.class_sizes_ = class_sizes
        self.rank_ = min(gaussians.rank for gaussians in self.gaussians_)
        self.background_ = self._fit_background(within_class, class_sizes) if self.relative else None
        if (
            self.background_
            and self.per_class
            and self.inverse == "pseudo"
            and self.rank_ < self.background_.rank
        ):
            raise UserError(
                f"A class's covariance has rank {self.rank_} and that of all classes {self.background_.rank}, so "
                "with inverse='pseudo' their distances are not comparable. Use shrink=True or per_class=False."
            )

    def _fit_gaussians(self, x: Tensor, members: list[Tensor]) -> tuple[Gaussians, Tensor]:
        """Return the Gaussians of the classes in `members` (row indices), and their pooled covariance."""
        is_large = FLOAT32_MIN_FEATURES <= x.shape[1] <= sum(map(len, members)) / 4
        # A relative distance is a small difference between large terms.
        if is_large and x.is_cpu and x.dtype == torch.float32 and not self.relative:
            with full_precision(x.device):
                means, covariance = self._estimate_moments(x, members, torch.float32)
            if (precision := _invert_if_well_conditioned(covariance, means)) is not None:
                return Gaussians(means, precision, len(precision), is_well_conditioned=True), covariance
        means, covariance = self._estimate_moments(x, members, torch.float64)
        return Gaussians(means, *_invert_covariance(covariance, means, self.inverse)), covariance

    def _estimate_moments(
        self, x: Tensor, members: list[Tensor], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Return each class's mean and the pooled covariance, whose products are computed in `dtype`."""

        def iterate_tiles(rows: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
            return (
                self._prepare_rows(x.index_select(0, part).to(dtype))
                for part in rows.split(get_tile_size(x, TILE))
            )

        reuse_freed_memory()
        means = x.new_zeros(len(members), x.shape[1], dtype=torch.float64)
        for rows, mean in zip(members, means, strict=True):
            for tile in iterate_tiles(rows, torch.float64):
                mean += tile.sum(0)
            mean /= len(rows)
        n, d = sum(map(len, members)), x.shape[1]
        strip = STRIP if x.is_cpu else d
        covariance, fourth_moment = means.new_zeros(d, d), means.new_zeros(())
        for rows, mean in zip(members, means, strict=True):
            for tile in iterate_tiles(rows, dtype):
                tile -= mean.to(dtype)
                for j in range(0, d, strip):
                    covariance[j:, j : j + strip] += tile[:, j:].T @ tile[:, j : j + strip]
                if self.shrink:
                    fourth_moment += torch.linalg.vector_norm(tile, dim=1).double().pow(4).sum() / n
        covariance = covariance.tril_().div_(n) + covariance.tril(-1).T
        return means, _shrink_covariance(covariance, fourth_moment, n) if self.shrink else covariance

    def _fit_background(self, within_class: Tensor, class_sizes: np.ndarray) -> Gaussians:
        """Fit one Gaussian to all classes: total covariance = within-class + between-class covariance.

        Only the within-class part is shrunk, so the two distances still cancel where the class means agree.
        """
        means = torch.cat([gaussians.means for gaussians in self.gaussians_])
        weights = self._convert_to_tensor(class_sizes / class_sizes.sum())
        mean = (weights @ means)[None]
        covariance = within_class + (means - mean).T * weights @ (means - mean)
        return Gaussians(mean, *_invert_covariance(covariance, mean, self.inverse))

    def _score(self, x: Tensor, class_indices: Tensor | None) -> Tensor:
        return _map_tiles(self._score_tile, x, class_indices)

    def _score_leave_one_out(self, x: Tensor, class_indices: Tensor | None) -> Tensor | None:
        """Remove each row from its class's mean and covariance by the Sherman-Morrison formula."""
        sizes = self.class_sizes_
        sample_counts = sizes if self.per_class else np.full_like(sizes, sizes.sum())
        is_undersampled = sample_counts.min() < x.shape[1] + 2 * len(sizes)
        if is_undersampled and self.inverse != "floored" and not self.shrink:
            raise UserError(f"with fewer rows than features, inverse={self.inverse!r} has no stable scale")
        if is_undersampled or self.shrink or self.relative or sizes.min() < 2:
            return None
        own = x.new_zeros(len(x), dtype=torch.long) if class_indices is None else class_indices
        n, a = (self._convert_to_tensor(values)[own, None] for values in (sample_counts, sizes / (sizes - 1)))
        by_class = self._compute_class_distances(x.double())
        to_own = by_class.gather(1, own[:, None])
        gain = a / (n - a * to_own).clamp(min=FLOOR)
        if not self.per_class:  # a shared covariance changes the distances to the other classes too
            between_means = self.gaussians_[0].compute_squared_distances(self.gaussians_[0].means)[own]
            by_class = (by_class + gain * ((by_class + to_own - between_means) / 2).square()) * (n - 1) / n
        to_own = a.square() * (to_own + gain * to_own.square()) * (n - 1) / n
        return by_class.scatter(1, own[:, None], to_own).amin(1).sqrt()

    def _score_tile(self, tile: Tensor, class_indices: Tensor | None) -> Tensor:
        by_class = self._compute_class_distances(tile)
        squared = (
            by_class.amin(1) if class_indices is None else by_class.gather(1, class_indices[:, None])[:, 0]
        )
        if self.background_:
            return squared - self.background_.compute_squared_distances(self._prepare_rows(tile))[:, 0]
        return squared.sqrt()

    def _compute_class_distances(self, tile: Tensor) -> Tensor:
        tile = self._prepare_rows(tile)
        return torch.hstack([gaussians.compute_squared_distances(tile) for gaussians in self.gaussians_])

    def _prepare_rows(self, tile: Tensor) -> Tensor:
        return normalise_rows(tile) if self.normalise else tile


def _map_tiles(function: Callable[..., Tensor], x: Tensor, class_indices: Tensor | None) -> Tensor:
    return torch.cat(
        [
            function(x[rows].double(), None if class_indices is None else class_indices[rows])
            for rows in gen_batches(len(x), get_tile_size(x, TILE))
        ]
    )


def _compute_quadratic_form(x: Tensor, matrix: Tensor) -> Tensor:
    """Return `row @ matrix @ row` for each row of `x`, in half the products, as `matrix` is symmetric."""
    total, strip = x.new_zeros(len(x), dtype=torch.float64), STRIP if x.is_cpu else len(matrix)
    for start in range(0, len(matrix), strip):
        columns, stop = matrix[start:, start : start + strip].to(x.dtype), start + strip
        weighted = torch.addmm(x[:, start:stop] @ columns[:strip], x[:, stop:], columns[strip:], alpha=2)
        total = total + torch.linalg.vecdot(weighted, x[:, start:stop])
    return total


def _invert_if_well_conditioned(covariance: Tensor, means: Tensor) -> Tensor | None:
    """Return the precision matrix, or None if float32 rounding or range could have distorted it."""
    std = covariance.diagonal().sqrt()
    scales = torch.outer(std, std)
    factor, failed = torch.linalg.cholesky_ex(covariance / scales)
    min_std = 1e-10 + 1e-4 * means.abs().amax(0)  # below it, squares underflow or centring adds variance
    if failed or not ((min_std < std) & (std < 1e10)).all():
        return None
    precision = torch.cholesky_inverse(factor)
    return precision / scales if torch.linalg.matrix_norm(precision) < FLOAT32_MAX_NORM else None


def _shrink_covariance(covariance: Tensor, fourth_moment: Tensor, n: int) -> Tensor:
    """Apply Ledoit-Wolf shrinkage towards a multiple of the identity matrix."""
    target = torch.diag(covariance.diagonal().mean().expand(len(covariance)))
    noise = (fourth_moment - covariance.square().sum()) / n
    shrinkage = noise / (covariance - target).square().sum()
    return covariance.lerp(target, shrinkage.nan_to_num().clamp(0, 1))


def _invert_covariance(covariance: Tensor, means: Tensor, inverse: str) -> tuple[Tensor, int]:
    """Return the precision matrix and the rank. Inverting the correlation matrix makes both unit-free."""
    if inverse == "plain":
        precision, is_singular = torch.linalg.inv_ex(covariance)
        if is_singular:
            raise UserError("The covariance is singular, so inverse='plain' fails. Use inverse='floored'.")
        return precision, len(covariance)
    std = covariance.diagonal().sqrt()
    varies = std > 1e-12 * means.abs().amax(0)  # the mean of a constant feature has rounding error
    scale = torch.where(varies, std, std[varies].median() if varies.any() else 1.0)
    scales = torch.outer(scale, scale)
    factor, failed = torch.linalg.cholesky_ex(covariance / scales)
    if not failed and (precision := torch.cholesky_inverse(factor)).trace() < 1 / FLOOR:
        return precision / scales, len(covariance)  # the trace proves that no eigenvalue is below FLOOR
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance / scales)
    above_floor = eigenvalues > FLOOR
    weights = torch.where(above_floor, 1 / eigenvalues, 1 / FLOOR if inverse == "floored" else 0.0)
    return (eigenvectors * weights) @ eigenvectors.T / scales, int(above_floor.sum())
