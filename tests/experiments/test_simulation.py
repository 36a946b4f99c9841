from typing import get_args

import numpy as np
import pytest
from conftest import DEVICES
from numpy.testing import assert_allclose
from scipy.stats import ncx2, norm, skew

from ood.data.clusters import UNKNOWN, Clusters, Shape
from ood.experiments.simulation import run_simulation
from ood.sweep import records


@pytest.mark.parametrize("shape", get_args(Shape))
def test_clusters_have_their_stated_moments(rng, shape):
    clusters = Clusters(6, radius=3, shape=shape)
    first, second, unknown = (clusters.sample(c, 40_000, rng) for c in (0, 1, UNKNOWN))
    assert_allclose([first.mean(0), second.mean(0) + 1], 0, atol=0.05)
    assert np.linalg.norm(unknown.mean(0)) == pytest.approx(3, abs=0.03)
    assert (first.var(0).mean(), second.var(0).mean()) == pytest.approx(
        (1, 4 if shape == "uneven" else 1), rel=0.03
    )
    assert skew(first).mean() == pytest.approx(2 if shape == "skewed" else 0, abs=0.1)
    assert (np.abs(np.corrcoef(first.T) - np.eye(6)).max() > 0.2) == (shape == "correlated")


@pytest.mark.parametrize("shape", get_args(Shape))
def test_estimate_converges_to_true_parameters(shape):
    results = run_simulation(dimension=5, radius=3, n_train=1500, n_test=500, shape=shape, seed=0)["results"]
    auroc = results.set_index("method").auroc
    assert auroc.mahalanobis == pytest.approx(auroc.true, abs=0.02)


def test_simulation_matches_closed_forms():
    d, r = 200, 6
    results = run_simulation(dimension=d, radius=r, n_train=60, n_test=5000, shape="spherical", seed=0)[
        "results"
    ]
    true = results.set_index("method").loc["true"]
    assert true.auroc == pytest.approx(norm.cdf(r**2 / (2 * np.sqrt(d + r**2))), abs=0.01)
    assert true.tnr_at_95_tpr == pytest.approx(ncx2.sf(ncx2.ppf(0.95, d, 0), d, r**2), abs=0.03)


@pytest.mark.parametrize("device", DEVICES)
def test_job_reproduces_recorded_result(device):
    recorded = records.read_records("simulation", "study")["results"]
    expected = recorded.query("dimension == 100 and shape == 'correlated' and seed == 0")
    job = expected[["dimension", "radius", "n_train", "n_test", "shape", "seed"]].to_dict("records")[0]
    assert_allclose(run_simulation(**job, device=device)["results"].auroc, expected.auroc, atol=1e-3)
