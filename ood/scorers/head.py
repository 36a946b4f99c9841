"""Post-hoc scores that combine a classifier's penultimate features with its linear head."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from ood.errors import UserError
from ood.metrics import convert_to_array
from ood.scorers.base import Scorer, get_tile_size, normalise_rows
from ood.scorers.neighbours import check_neighbour_count

TILE = 2048  # rows held in float64 at once on a CPU
TINY = 1e-30  # lower bound on denominators


class HeadScorer(Scorer):
    """A scorer of the features `x` that feed the logits `x @ weight.T + bias`.

    `weight` has shape (classes, features) and `bias` is optional. `ood.evaluation` supplies both.
    """

    _tensor_attributes = ("weight_", "bias_", "state_")

    def __init__(
        self,
        weight: Any = None,
        bias: Any = None,
        *,
        false_alarm_rate: float | None = 0.05,
        device: str = "auto",
    ) -> None:
        self.weight = weight
        self.bias = bias
        self.false_alarm_rate = false_alarm_rate
        self.device = device

    def _fit(self, x: Tensor, class_indices: np.ndarray) -> None:
        weight, bias = validate_head(self.weight, self.bias, x.shape[1])
        self.weight_, self.bias_ = self._convert_to_tensor(weight), self._convert_to_tensor(bias)
        self.state_ = self._fit_state(x)

    def _score(self, x: Tensor, class_indices: Tensor | None) -> Tensor:
        return torch.cat([self._score_tile(tile) for tile in _iterate_tiles(x)])

    def _fit_state(self, x: Tensor) -> Any:
        """Return the tensors that `_score_tile` needs from the training features."""
        raise NotImplementedError

    def _score_tile(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _compute_logits(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight_, self.bias_)

    def _compute_energy(self, x: Tensor) -> Tensor:
        return -self._compute_logits(x).logsumexp(1)


class PercentileScorer(HeadScorer):
    """A `HeadScorer` with a `percentile`, from 0 to 100."""

    def __init__(
        self,
        weight: Any = None,
        bias: Any = None,
        *,
        percentile: float = 90,
        false_alarm_rate: float | None = 0.05,
        device: str = "auto",
    ) -> None:
        super().__init__(weight, bias, false_alarm_rate=false_alarm_rate, device=device)
        self.percentile = percentile

    def _fit(self, x: Tensor, class_indices: np.ndarray) -> None:
        if not (self.percentile == 0 or 1 <= self.percentile <= 100):  # 0.9 would be a mistaken fraction
            raise UserError(
                f"percentile must be 0 or in [1, 100], such as 90; got percentile={self.percentile}."
            )
        super()._fit(x, class_indices)

    def _compute_percentile(self, values: Tensor) -> Tensor:
        """Return the percentile of all elements. `torch.quantile` is limited to 2^24 of them."""
        return values.new_tensor(float(np.percentile(values.numpy(force=True), self.percentile))).double()


class ReAct(PercentileScorer):
    """The energy after clipping each activation at the `percentile` of all training ones (Sun et al., 2021)."""

    def _fit_state(self, x: Tensor) -> Tensor:
        return self._compute_percentile(x)

    def _score_tile(self, x: Tensor) -> Tensor:
        return self._compute_energy(x.clamp(max=self.state_))


class DICE(PercentileScorer):
    """The energy of a sparsified head (Sun and Li, 2022).

    A weight is kept if its product with the mean training activation exceeds the `percentile` of all such
    products.
    """

    def _fit_state(self, x: Tensor) -> Tensor:
        contributions = self.weight_ * _compute_mean(x)
        return self.weight_ * (contributions > self._compute_percentile(contributions))

    def _score_tile(self, x: Tensor) -> Tensor:
        return -F.linear(x, self.state_, self.bias_).logsumexp(1)


class ASH(PercentileScorer):
    """The energy after activation shaping (ASH-S; Djurisic et al., 2023).

    Each sample's activations below its own `percentile` are set to 0, and the rest are multiplied by
    `exp(sum of all / sum of the rest)`.
    """

    def _fit_state(self, x: Tensor) -> None:
        return None

    def _score_tile(self, x: Tensor) -> Tensor:
        pruned, factor = self._prune_activations(x)
        return self._compute_energy(pruned * factor)

    def _prune_activations(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = x.topk(max(1, x.shape[1] - round(x.shape[1] * self.percentile / 100)), sorted=False)
        ratio = x.sum(1, keepdim=True) / values.sum(1, keepdim=True).clamp(min=TINY)
        return torch.zeros_like(x).scatter_(1, indices, values), ratio.clamp(max=500).exp()  # stays finite


class SCALE(ASH):
    """The energy after scaling all activations by the factor of `ASH`, without pruning (Xu et al., 2024)."""

    def __init__(
        self,
        weight: Any = None,
        bias: Any = None,
        *,
        percentile: float = 85,
        false_alarm_rate: float | None = 0.05,
        device: str = "auto",
    ) -> None:
        super().__init__(
            weight, bias, percentile=percentile, false_alarm_rate=false_alarm_rate, device=device
        )

    def _score_tile(self, x: Tensor) -> Tensor:
        return self._compute_energy(x * self._prune_activations(x)[1])


class ViM(HeadScorer):
    """Virtual-logit matching (Wang et al., 2022): the energy plus a feature's scaled residual norm.

    The residual is the component outside the principal subspace of the training features. Its `dimension`
    defaults to 1,000 from 2,048 features and 512 from 768, as in the authors' code, and otherwise to half of
    them. It is at most half the number of training samples.
    """

    def __init__(
        self,
        weight: Any = None,
        bias: Any = None,
        *,
        dimension: int | None = None,
        false_alarm_rate: float | None = 0.05,
        device: str = "auto",
    ) -> None:
        super().__init__(weight, bias, false_alarm_rate=false_alarm_rate, device=device)
        self.dimension = dimension

    def _fit_state(self, x: Tensor) -> tuple[Tensor, Tensor]:
        n, d = x.shape
        dimension = self.dimension
        if dimension is None:
            dimension = min(n // 2, 1000 if d >= 2048 else 512 if d >= 768 else d // 2)
        if not 0 <= dimension < min(n, d):
            raise UserError(
                f"dimension must be below both the {n} samples and {d} features; got {dimension=}."
            )
        origin = -torch.linalg.pinv(self.weight_) @ self.bias_
        second_moment = sum((tile - origin).T @ (tile - origin) for tile in _iterate_tiles(x))
        basis = torch.linalg.eigh(second_moment).eigenvectors[:, : d - dimension]
        residuals = torch.cat([vector_norm((tile - origin) @ basis, dim=1) for tile in _iterate_tiles(x)])
        max_logits = torch.cat([self._compute_logits(tile).amax(1) for tile in _iterate_tiles(x)])
        # The paper assumes a positive mean maximum logit; a negative scale would invert the residual's sign.
        return origin, basis * max_logits.mean().abs() / residuals.mean().clamp(min=TINY)

    def _score_tile(self, x: Tensor) -> Tensor:
        origin, scaled_basis = self.state_
        return vector_norm((x - origin) @ scaled_basis, dim=1) + self._compute_energy(x)


class FDBD(HeadScorer):
    """fDBD (Liu and Qin, 2024): the mean distance to the decision boundaries of the predicted class.

    It is divided by the distance to the training mean, and negated.
    """

    def _fit_state(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _compute_mean(x), torch.cdist(self.weight_, self.weight_).clamp(min=TINY)

    def _score_tile(self, x: Tensor) -> Tensor:
        mean, weight_distances = self.state_
        logits = self._compute_logits(x)
        max_logits, predicted = logits.max(1)
        boundary_distances = (max_logits[:, None] - logits) / weight_distances[predicted]
        return (
            -boundary_distances.sum(1) / (logits.shape[1] - 1) / vector_norm(x - mean, dim=1).clamp(min=TINY)
        )


class NNGuide(HeadScorer):
    """Nearest-neighbour guidance (Park et al., 2023): the energy times a similarity to the training set.

    The similarity is the mean of the `k` largest products of a training sample's confidence (its negated
    energy) and its cosine similarity to the query. All training samples are kept.
    """

    def __init__(
        self,
        weight: Any = None,
        bias: Any = None,
        *,
        k: int = 10,
        false_alarm_rate: float | None = 0.05,
        device: str = "auto",
    ) -> None:
        super().__init__(weight, bias, false_alarm_rate=false_alarm_rate, device=device)
        self.k = k

    def _fit_state(self, x: Tensor) -> tuple[Tensor, Tensor]:
        check_neighbour_count(self.k)
        if len(x) < self.k:
            raise UserError(f"The training set has {len(x)} points, too few for k = {self.k}.")
        confidence = -torch.cat([self._compute_energy(tile) for tile in _iterate_tiles(x)])[:, None]
        scale = confidence.abs().max().clamp(min=TINY)
        confidence = (confidence / scale).to(x.dtype)
        # An extra coordinate gives every point norm 1, so the largest inner products are the nearest points.
        bank = normalise_rows(x) * confidence
        return torch.hstack([bank, (1 - bank.square().sum(1, keepdim=True)).relu().sqrt()]), scale

    def _score_tile(self, x: Tensor) -> Tensor:
        bank, scale = self.state_
        queries = F.pad(normalise_rows(x), (0, 1))
        distances, _ = self._search_points(queries.to(bank.dtype), bank, self.k)
        inner_products = (1 + queries.square().sum(1) - distances.square().mean(1)) / 2
        return scale * inner_products * self._compute_energy(x)


def validate_head(weight: Any, bias: Any, feature_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return float64 copies of a linear head's `weight` and `bias`. A missing bias is zero."""
    if weight is None:
        raise UserError(
            "This scorer requires the weight of the classifier's last linear layer; got weight=None."
        )
    weight = np.array(convert_to_array(weight), np.float64)
    if weight.ndim != 2 or weight.shape[1] != feature_count or len(weight) < 2:
        raise UserError(
            f"weight must have shape (2 or more classes, {feature_count} features); got {weight.shape}."
        )
    bias = np.zeros(len(weight)) if bias is None else np.array(convert_to_array(bias), np.float64)
    if bias.shape != weight.shape[:1]:
        raise UserError(f"bias must have shape {weight.shape[:1]}, one value per class; got {bias.shape}.")
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        raise UserError("weight and bias must be finite, but contain NaN or infinity.")
    return weight, bias


def _iterate_tiles(x: Tensor) -> Iterator[Tensor]:
    return (tile.double() for tile in x.split(get_tile_size(x, TILE)))


def _compute_mean(x: Tensor) -> Tensor:
    return torch.stack([tile.sum(0) for tile in _iterate_tiles(x)]).sum(0) / len(x)
