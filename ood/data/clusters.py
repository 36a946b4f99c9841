"""The simulation of Szyc et al. (2021): two known clusters and an unknown one, in any dimension."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Shape = Literal["spherical", "correlated", "skewed", "uneven"]
UNKNOWN = 2  # the known clusters are 0 and 1


@dataclass(frozen=True)
class Clusters:
    """Means at 0 and -1 in every coordinate; the unknown one lies `radius` beyond 0, on the same line.

    - `spherical`: the paper's. Independent Gaussian coordinates of variance 1.
    - `correlated`: the same total variance, but the i-th principal axis has a variance proportional to 1 / i.
    - `skewed`: independent exponential coordinates, shifted to mean 0 and variance 1.
    - `uneven`: spherical, but cluster 1 is twice as wide as the others.
    """

    dimension: int
    radius: float
    shape: Shape = "spherical"

    def sample(self, cluster: int, n: int, rng: np.random.Generator) -> np.ndarray:
        size = (n, self.dimension)
        noise = rng.exponential(size=size) - 1 if self.shape == "skewed" else rng.normal(size=size)
        return self._get_mean(cluster) + self._rotate_points(noise * self._get_scales(cluster))

    def compute_true_distance(self, X: np.ndarray) -> np.ndarray:
        """Return the Mahalanobis distance to the nearer known cluster, under its true parameters."""
        whitened = (self._rotate_points(X - self._get_mean(c)) / self._get_scales(c) for c in (0, 1))
        return np.min([np.linalg.norm(points, axis=1) for points in whitened], axis=0)

    def _get_mean(self, cluster: int) -> float:
        return [0, -1, self.radius / np.sqrt(self.dimension)][cluster]

    def _get_scales(self, cluster: int) -> np.ndarray | float:
        if self.shape == "correlated":
            variances = 1 / np.arange(1, self.dimension + 1)
            return np.sqrt(variances / variances.mean())
        return 2 if self.shape == "uneven" and cluster == 1 else 1

    def _rotate_points(self, X: np.ndarray) -> np.ndarray:
        """Apply a fixed orthogonal map that is its own inverse: the Hartley transform between random signs."""
        if self.shape != "correlated":
            return X
        signs = np.random.default_rng(0).choice([-1, 1], self.dimension)
        spectrum = np.fft.fft(X * signs, norm="ortho")
        return (spectrum.real - spectrum.imag) * signs
