"""The extreme value machine of Rudd et al., with every training point kept."""

import warnings

import numpy as np
import torch
from sklearn.utils import gen_batches
from torch import Tensor

from ood.errors import UserError
from ood.scorers.base import Scorer, get_tile_size
from ood.scorers.search import estimate_centre, find_nearest_neighbours

DEFAULT_TAIL = 50
TILE = 384  # queries compared with all points at once on a CPU
SHAPE_LIMITS = (1e-2, 1e4)  # of the Weibull shape: equal margins would make it infinite
TINY = 1e-150  # replaces a distance of zero, whose logarithm is not finite


class EVM(Scorer):
    """The extreme value machine (Rudd et al., 2018).

    Each point fits a Weibull to its margins: half the distances to its `tail` nearest points of other
    classes. It includes an input at distance d with probability `exp(-(d / scale)^shape)`. The score is
    `log(-log(the highest such probability))`. With `log=False` it is 1 - that probability, which ranks
    inputs in the same order until it rounds to 1 and they all tie.

    `tail` defaults to 50 or, with a warning, to all points outside the largest class if there are fewer. The
    fitted value is `tail_`. Without labels `y`, `fit` warns and treats each point as a class of its own. The
    score then uses the second highest probability, so that an outlier among the training points does not include
    itself. This form is not the published method.
    """

    _tensor_attributes = ("points_", "codes_", "shapes_", "scales_")
    has_labels_ = True  # for pickles that predate the attribute

    def __init__(
        self,
        tail: int | None = None,
        *,
        log: bool = True,
        false_alarm_rate: float | None = 0.05,
        device: str = "auto",
    ) -> None:
        self.tail = tail
        self.log = log
        self.false_alarm_rate = false_alarm_rate
        self.device = device

    def _fit(self, x: Tensor, class_indices: np.ndarray) -> None:
        if not self.has_labels_:
            warnings.warn("EVM was given no labels y, so each sample is a class of its own.", stacklevel=2)
        elif len(self.classes_) < 2:
            raise UserError("EVM measures margins between classes, but the labels y contain only one class.")
        max_tail = len(x) - (int(np.bincount(class_indices).max()) if self.has_labels_ else 1)
        self.tail_ = min(DEFAULT_TAIL, max_tail) if self.tail is None else self.tail
        if not 2 <= self.tail_ <= max_tail:
            raise UserError(
                f"tail must be in [2, {max_tail}], the number of samples outside the largest class; "
                f"got tail={self.tail}."
            )
        if self.tail is None and self.tail_ < DEFAULT_TAIL:
            warnings.warn(f"EVM uses tail={max_tail}, all samples outside the largest class.", stacklevel=2)
        self.points_, self.codes_ = x.clone(), self._convert_to_tensor(class_indices)
        if self.has_labels_:
            distances = x.new_empty(len(x), self.tail_, dtype=torch.float64)
            for in_class in (self.codes_ == index for index in range(len(self.classes_))):
                distances[in_class], _ = find_nearest_neighbours(x[in_class], x[~in_class], self.tail_)
        else:
            distances = find_nearest_neighbours(x, x, self.tail_ + 1)[0][:, 1:]
        self.shapes_, self.scales_ = fit_weibull(distances / 2)

    def _score_leave_one_out(self, x: Tensor, class_indices: Tensor | None) -> Tensor:
        return self._score(x, None, exclude_self=True)

    def _score(self, x: Tensor, class_indices: Tensor | None, exclude_self: bool = False) -> Tensor:
        rank = (1 if self.has_labels_ else 2) + exclude_self  # of the inclusion probability that counts
        centre = estimate_centre(self.points_).double()
        points = self.points_ - centre
        squared_norms, scores = torch.linalg.vecdot(points, points), points.new_empty(len(x))
        for rows in gen_batches(len(x), get_tile_size(points.T, TILE)):
            tile = x[rows] - centre
            query_norms = tile.square().sum(1, keepdim=True)
            squared = torch.addmm(squared_norms, tile, points.T, alpha=-2).add_(query_norms)
            squared.clamp_(min=1e-13 * query_norms + TINY**2)  # smaller values are rounding error
            by_point = squared.log_().sub_(2 * self.scales_.log()).mul_(self.shapes_ / 2)
            if class_indices is not None:
                by_point.masked_fill_(class_indices[rows, None] != self.codes_, torch.inf)
            scores[rows] = by_point.amin(1) if rank == 1 else by_point.topk(rank, largest=False).values[:, -1]
        return scores if self.log else -torch.expm1(-scores.exp())


def fit_weibull(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maximum-likelihood Weibull shape and scale of each row of `samples`.

    The shape k solves mean(log x, weighted by x^k) - mean(log x) = 1 / k. The left side grows with k and
    the right side falls, so bisection finds it.
    """
    largest = samples.amax(1, keepdim=True).clamp(min=TINY)
    logs = (samples / largest).clamp(min=1e-6).log()  # one margin of zero must not dominate the fit
    excess = logs - logs.mean(1, keepdim=True)
    low, high = (torch.full_like(largest, limit) for limit in SHAPE_LIMITS)
    for _ in range(32):
        shape = (low * high).sqrt()
        too_large = ((shape * logs).softmax(1) * excess).sum(1, keepdim=True) > 1 / shape
        low, high = torch.where(too_large, low, shape), torch.where(too_large, shape, high)
    scale = largest * (shape * logs).exp().mean(1, keepdim=True) ** (1 / shape)
    return shape[:, 0], scale[:, 0].clamp(min=TINY)
