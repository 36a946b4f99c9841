"""`ood fit` and `ood screen` on tables of features."""

from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.covariance import LedoitWolf
from sklearn.datasets import load_wine
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from ood.cli.main import ood
from ood.errors import UserError
from ood.screening import Detector, FeatureDetector
from ood.screening.feature_files import read_feature_file

WINE, CULTIVARS = load_wine(return_X_y=True, as_frame=True)
KNOWN = WINE[CULTIVARS < 2][::2]
NEW = WINE.drop(KNOWN.index)


def run_command(*arguments):
    return CliRunner().invoke(ood, arguments, catch_exceptions=False)


def test_score_is_scikit_learns_shrunk_distance_whatever_the_units_and_column_order(rng):
    scaler = StandardScaler().fit(KNOWN)
    expected = np.sqrt(LedoitWolf().fit(scaler.transform(KNOWN)).mahalanobis(scaler.transform(NEW)))
    assert roc_auc_score(CULTIVARS[NEW.index] == 2, expected) > 0.95
    units = 10.0 ** rng.integers(-9, 9, WINE.shape[1])
    plain = FeatureDetector().fit(KNOWN).screen_features(NEW)
    scaled = FeatureDetector().fit((KNOWN + 273) * units).screen_features(((NEW + 273) * units).iloc[:, ::-1])
    np.testing.assert_allclose(plain.score, expected)
    pd.testing.assert_frame_equal(scaled, plain)


@pytest.mark.parametrize("column_count, copy_count", [(5, 1), (120, 1), (60, 3)])
def test_false_alarm_rate_holds_with_few_rows_and_with_copies(rng, column_count, copy_count):
    rates = []
    for _ in range(20):
        known, new = np.split(rng.standard_t(5, (300, column_count)), [99])
        rates.append(
            FeatureDetector(0.1).fit(known.repeat(copy_count, 0)).screen_features(new).flagged.mean()
        )
    assert 0.05 < np.mean(rates) < 0.12


def test_change_in_a_constant_column_is_flagged():
    detector = FeatureDetector().fit(KNOWN.assign(zero=0.0, tenth=0.1))
    assert detector.screen_features(NEW.assign(zero=0.001, tenth=0.1)).flagged.all()
    assert detector.screen_features(KNOWN.assign(zero=0.0, tenth=0.1)).flagged.mean() < 0.1


def test_commands_carry_identifiers_and_read_a_spreadsheets_csv_and_npy():
    expected = FeatureDetector().fit(KNOWN).screen_features(NEW)
    KNOWN.to_csv("known.csv", index_label="sample_id")
    new = NEW.iloc[:, ::-1].assign(sample_id=["=1+1", *(f"{index:04}" for index in NEW.index[1:])])
    new.to_csv("new.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    assert "13 features" in run_command("fit", "known.csv", "--out", "wine.ood").stderr
    result = run_command("screen", "wine.ood", "new.csv", "--decimal-comma")
    actual = pd.read_csv(StringIO(result.stdout), dtype={"sample_id": str})
    assert result.exit_code == 3 and actual.sample_id[:2].tolist() == ["'=1+1", "0003"]
    np.testing.assert_allclose(actual[["score", "p_value"]], expected[["score", "p_value"]])

    for name, table in {"known": KNOWN, "good": NEW[:60], "bad": NEW[-40:]}.items():
        np.save(name, table)
    with pytest.raises(UserError, match="its 13 columns have no names"):
        run_command("screen", "wine.ood", "good.npy")
    with pytest.raises(UserError, match="fitted on features"):
        Detector.load("wine.ood")
    run_command("fit", "known.npy", "--out", "wine.ood")
    result = run_command("screen", "wine.ood", "--good", "good.npy", "--bad", "bad.npy", "--out", "out")
    scores = pd.concat([expected.score[:60], expected.score[-40:]])
    assert f"is {roc_auc_score(np.arange(100) >= 60, scores):.3f}" in result.stderr
    np.testing.assert_allclose(pd.read_csv("out/results.csv").score, sorted(scores, reverse=True))
    result = run_command("screen", "wine.ood", "good.npy", str(Path("good.npy").resolve()))
    assert len(pd.read_csv(StringIO(result.stdout))) == 60
    with pytest.raises(UserError, match="not to images"):
        run_command("fit", "out", "--id", "part", "--out", "images.ood")


@pytest.mark.parametrize("name, first, second", [("id", 7, 3), ("", 0, 1), ("part", "A1", "B"), ("no", 1, 2)])
def test_identifier_column_is_not_a_feature(name, first, second):
    Path("a.csv").write_text(f"{name}, acid ,b\n{first},1.5,2\n\n,,\n{second}, 3e0 ,4\n")
    features, identifiers = read_feature_file(Path("a.csv"))
    assert features.to_dict("list") == {"acid": [1.5, 3], "b": [2, 4]}
    assert identifiers[name].tolist() == [str(first), str(second)]


@pytest.mark.parametrize(
    "content, message",
    [
        (b"a;b\n1,5;2\n", "line 2 has '1,5' in the column 'a'.*--decimal-comma"),
        (b"a,b\n1,2\n3,\n", "line 3 has '' in the column 'b'.*missing value"),
        (b"a,b\n1,about 2\n3,4\n", "line 2 has 'about 2'.*--id 'b'"),
        (b"a,b\n5 kg,1\n", "'5 kg'"),
        (b"a,b\nNA,1\n2,3\n", "missing value"),
        (b"1.5,2\n3,4\n", "Start the file with the column names"),
        (b"Report\na,b\n1,2\n", "Remove any title"),
        (b"id,b\nx,1\nTotal,1\n", "line 3 is a summary"),
        (b"a,a\n1,2\n", "twice"),
        (b"a,b\n", "a line for each row"),
        (b"caf\xe9,b\n1,2\n", "not UTF-8"),
    ],
)
def test_ambiguous_csv_is_refused_with_its_cause(content, message):
    Path("a.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_feature_file(Path("a.csv"))
