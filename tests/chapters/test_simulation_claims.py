import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestCentroid

from ood.chapters.lof.claims import simulation as claims
from ood.data.clusters import Clusters
from ood.report import judge_claims
from ood.scorers import LOF, Mahalanobis
from ood.sweep import records

MAIN = {"radius": 8, "n_train": 1000}


@pytest.mark.parametrize(
    "mahalanobis, evm, evm_log, dimension, expected",
    [
        (0.5, 0.5, 0.5, 1000, "holds"),
        ([0.5, 0.5, 0.9], 0.5, 0.8, 1000, "holds in part"),
        (0.8, 0.8, 0.8, 1000, "does not hold"),
        (0.5, 0.5, 0.5, 100, "not tested"),
    ],
)
def test_rules_reach_every_outcome(mahalanobis, evm, evm_log, dimension, expected):
    aurocs = {"lof": [0.6, 0.85, 0.95], "mahalanobis": 0.5, "mahalanobis_pseudo": mahalanobis}
    aurocs |= {"mahalanobis_shrunk": 0.9, "mahalanobis_tied": 0.7, "evm": evm, "evm_log": evm_log}
    rows = pd.DataFrame({"radius": [4, 8, 12]} | aurocs).melt("radius", var_name="method", value_name="auroc")
    rows = rows.assign(shape="spherical", dimension=dimension, n_train=1000, seed=0, hardware="CPU")
    verdicts = judge_claims(claims.CLAIMS, claims.Study(rows, MAIN, dimension))
    assert [verdict.outcome for verdict in verdicts] == [expected] * 2


def test_answer_names_the_largest_loss_of_shrinkage_only_if_there_is_one():
    results = records.read_records("simulation", "study")["results"]
    assert "On uneven clusters it falls to chance" in claims.summarise_chapter(
        claims.Study(results, MAIN, 1000)
    )
    answer = claims.summarise_chapter(claims.Study(results.assign(auroc=0.9), MAIN, 1000))
    assert "trails" not in answer and "LOF wins" not in answer


@pytest.mark.parametrize(
    "shape, radius, expected_sign", [("uneven", 8, 0), ("skewed", 8, -1), ("skewed", -8, 1)]
)
def test_lead_of_shrunk_mahalanobis_over_lof_given_the_nearer_mean(shape, radius, expected_sign):
    """The chapter's answer states these results of its live check."""
    clusters, rng = Clusters(400, radius, shape), np.random.default_rng(0)
    X, y = np.vstack([clusters.sample(label, 1000, rng) for label in (0, 1)]), np.repeat([0, 1], 1000)
    test = np.vstack([clusters.sample(label, count, rng) for label, count in enumerate([250, 250, 500])])
    classes = NearestCentroid().fit(X, y).predict(test)
    shrunk, lof = (
        roc_auc_score(np.arange(1000) >= 500, scorer.fit(X, y).outlier_score(test, classes))
        for scorer in (Mahalanobis(per_class=True, shrink=True), LOF(per_class=True))
    )
    assert lof > 0.7 and np.sign(shrunk - lof) * (abs(shrunk - lof) > claims.TIE) == expected_sign
