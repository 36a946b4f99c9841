import pandas as pd
import pytest

from ood.chapters.lof.claims import last_layer as claims
from ood.sweep import records

RESULTS = records.read_records("last_layer", "study")["results"]


@pytest.mark.parametrize(
    "lead, step, known, expected",
    [
        (0.1, 0.05, "imagenette", "holds"),
        (-0.1, 0, "imagenette", "not seen at this scale"),
        (-0.1, 0, "imagenet:0-49", "does not hold"),
    ],
)
def test_verdicts_follow_the_results(lead, step, known, expected):
    auroc = 0.5 + step * pd.factorize(RESULTS.pooling)[0]
    results = RESULTS.assign(lead=lead, lead_low=lead, auroc=auroc, known=known)
    assert [verdict.outcome for verdict in claims.judge_results(results)] == [expected] * 4


def test_incomplete_study_is_not_tested():
    assert {verdict.outcome for verdict in claims.judge_results(RESULTS.query("pooling != 'gem'"))} == {
        "not tested"
    }


def test_answer_follows_the_results():
    assert "One layer is enough" in claims.summarise_chapter(RESULTS)
    results = RESULTS.assign(auroc=RESULTS.auroc.mask(RESULTS.method == "mahalanobis", 1))
    assert "does not match" in claims.summarise_chapter(results)
