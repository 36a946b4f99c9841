"""Compare an image's features with those of the known images, and combine the four distances."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ood.scorers import Mahalanobis
from ood.scorers.search import NeighbourIndex
from ood.screening.features import Features

COMPONENTS = ("patch", "image", "detail", "colour")
NEIGHBOUR_COUNTS = {"patch": 10, "image": 5, "detail": 10, "colour": 5}
TOP_PATCH_COUNT = 3
# In the order of COMPONENTS. Raw pixels vary with the lighting, so they count only far outside the known range.
WEIGHTS = (1.0, 1.0, 0.5, 0.25)
# Between identical renderings the spread of a distance is 0, and rounding error would count as an anomaly.
MIN_SPREADS = (1e-3, 1e-3, 1 / 255, 0.01)


class Distances(NamedTuple):
    maps: dict[str, np.ndarray]  # H x W for each set of features
    nearest: int  # the row of the `image` bank that is nearest


class BankScorer:
    """Measures the mean distance to the nearest rows of `banks`, a matrix of known vectors for each component.

    With `has_network`, the `image` component is a Mahalanobis distance instead.
    """

    def __init__(self, banks: dict[str, Tensor], has_network: bool, device: torch.device) -> None:
        self.device = device
        self.indices = {name: NeighbourIndex(bank.to(device).float()) for name, bank in banks.items()}
        self.gaussian = None
        if has_network:
            gaussian = Mahalanobis(shrink=True, false_alarm_rate=None, device=str(device))
            self.gaussian = gaussian.fit(banks["image"].float())

    def compute_distances(self, batch: Sequence[Features]) -> list[Distances]:
        maps = {}
        for name, index in self.indices.items():
            grids = [features[name] for features in batch]
            queries = torch.cat([grid.flatten(0, 1) for grid in grids]).to(self.device).float()
            distances, rows = index.search(queries, min(NEIGHBOUR_COUNTS[name], len(index.points)))
            if name in ("patch", "image"):  # between unit vectors, this is the cosine distance
                distances = distances.square() / 2
            values = distances.mean(1).numpy(force=True)
            if name == "image":
                nearest = rows[:, 0].tolist()
                values = self.gaussian.outlier_score(queries) if self.gaussian else values
            parts = np.split(values, np.cumsum([grid[..., 0].numel() for grid in grids])[:-1])
            maps[name] = [part.reshape(grid.shape[:2]) for part, grid in zip(parts, grids, strict=True)]
        return [Distances({name: maps[name][i] for name in maps}, row) for i, row in enumerate(nearest)]


def pool_distances(distances: Distances) -> np.ndarray:
    """Return the mean of the largest values of each component's map."""
    return np.array([np.sort(distances.maps[name], None)[-TOP_PATCH_COUNT:].mean() for name in COMPONENTS])


class Normalisation(NamedTuple):
    """An affine map for each component, which puts their distances on one scale."""

    centres: np.ndarray
    scales: np.ndarray

    def compute_components(self, distances: Distances) -> np.ndarray:
        """Return the score of each component. The image's score is the largest of them."""
        return (pool_distances(distances) - self.centres) * self.scales

    def compute_map(self, distances: Distances) -> np.ndarray:
        """Return the larger of each patch's two local scores."""
        parameters = zip(COMPONENTS, self.centres, self.scales, strict=True)
        maps = {name: (distances.maps[name] - centre) * scale for name, centre, scale in parameters}
        return np.maximum(maps["patch"], maps["detail"]).astype(np.float32)


def compute_offsets(similarity: float | None) -> np.ndarray:
    """Return what to subtract from each component, so that the most informative one sets the threshold.

    `similarity` is the mean cosine between the known images' embeddings. Near 1 they are uniform parts, and
    `patch` leads; near 0 they are varied, and `image` does. It is None for gradient histograms.
    """
    return np.array([2, 0, 2, 1] if similarity is None else [1 - similarity, similarity, 1, 1])


def fit_normalisation(held_out: np.ndarray, weights: np.ndarray, offsets: np.ndarray) -> Normalisation:
    """Scale each column of pooled `held_out` distances by its spread, from the median to the 90th percentile."""
    medians, upper = np.quantile(held_out, [0.5, 0.9], axis=0, weights=weights, method="inverted_cdf")
    scales = np.array(WEIGHTS) / np.maximum(upper - medians, MIN_SPREADS)
    return Normalisation(medians + offsets / scales, scales)
