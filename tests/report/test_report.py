import pandas as pd
import pytest
from bs4 import BeautifulSoup

from ood import report
from ood.report.tables import format_html_table
from ood.settings import Settings
from ood.sweep import records


@pytest.fixture
def outputs(monkeypatch):
    """The (Markdown, metadata) of each call of `display`."""
    calls = []
    for module in (report.claims, report.comparison):
        monkeypatch.setattr(
            module, "display", lambda shown, metadata: calls.append((shown.data, metadata["ood"]))
        )
    return calls


def use_settings(monkeypatch, **values):
    monkeypatch.setattr(Settings, "current", lambda: Settings(**values))


@pytest.mark.parametrize(
    "conditions, at_paper_scale, expected",
    [
        ((True, True), False, "holds"),
        ((True, False), False, "holds in part"),
        ((False, False), True, "does not hold"),
        ((False, False), False, "not seen at this scale"),
    ],
)
def test_judge_conditions(conditions, at_paper_scale, expected):
    assert report.judge_conditions(*conditions, at_paper_scale=at_paper_scale) == expected


def test_verdict_has_the_same_anchor_on_the_page_and_in_the_metadata(outputs):
    claim = report.Claim("L3 on photographs", "It is positive.", "x > 0.", lambda x: ("holds", f"x is {x}."))
    report.verdicts(report.judge_claims([claim], 2))
    ((text, metadata),) = outputs
    assert 'id="claim-l3-on-photographs"' in text and "x is 2." in text
    assert metadata["verdicts"][0]["anchor"] == "claim-l3-on-photographs"


def test_untestable_claim_does_not_run_its_test():
    (verdict,) = report.judge_claims([report.Claim("X", "", "", pytest.fail)], None, False, "two seeds")
    assert (verdict.outcome, verdict.evidence) == ("not tested", "A test needs two seeds.")


def test_targets_link_the_best_published_result(outputs):
    best = report.Published("0.99", "Doe 2020", "https://example.org")
    report.targets(
        [report.Target("task", "0.9", best, "0.95", "kNN"), report.Target("other", "", None, "", "")]
    )
    first, second = outputs[0][1]["targets"]
    assert first == ["task", "0.95", "0.9", "0.99 ([Doe 2020](https://example.org))", "kNN"]
    assert second[3] == "none confirmed"


def test_format_mean_over_seeds():
    rows = pd.DataFrame({"seed": [0, 0, 1], "auroc": [0.5, 0.7, 0.8]})
    assert report.format_mean_over_seeds(rows, spec=".2f") == "0.70 (2 seeds, 0.60 to 0.80)"
    assert report.format_mean_over_seeds(rows[:1], spec=".0%") == "50% (one seed)"


def test_selection_uses_mean_validation_metric_and_breaks_ties_by_order():
    rows = pd.DataFrame(
        {"method": [*"aabbcc"], "validation_auroc": [1, 0, 0.6, 0.6, 0.6, 0.6], "auroc": [1, 1, 0, 0, 0, 0]}
    )
    assert report.select_on_validation(rows).method.tolist() == ["b", "b"]


def test_provenance_names_the_hardware_of_each_profile(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "RESULTS", tmp_path / "records")
    on_gpu = pd.DataFrame({"job": ["a"], "hardware": "GPU"})
    records.append_records("chapter", "paper", {"results": on_gpu, "curves": on_gpu[["job"]]})
    use_settings(monkeypatch, notebook="chapter", profile="study", mode="read")
    tables = report.read_recorded_tables("paper")
    assert set(tables) == {"results", "curves"} and report.read_recorded_tables("quick") == {}
    both = pd.concat([pd.DataFrame({"hardware": ["CPU"]}), tables["results"]])
    assert report.format_provenance(both) == "*Profile `study`; CPU. Profile `paper`; GPU.*"

    use_settings(monkeypatch, notebook="chapter")
    assert report.read_recorded_tables("paper") == {}
    assert report.format_provenance(on_gpu) == "*Your own parameters; GPU.*"


def read_table_cells(frame, missing="–"):
    rows = BeautifulSoup(format_html_table(frame, missing), "html.parser").select("tr")
    return [[cell.text + ">" * (int(cell.get("colspan", 1)) - 1) for cell in row] for row in rows]


def test_outer_index_levels_head_groups_of_rows():
    index = pd.MultiIndex.from_tuples([(8, "<b>"), (8, "kNN"), (16, "kNN")], names=["width", "method"])
    columns = pd.MultiIndex.from_tuples([("AUROC", "ours"), ("AUROC", "paper")])
    frame = pd.DataFrame([[0.12345, None], [1.0, "0.9 (<i>)"], [0.5, 7]], index, columns)
    assert read_table_cells(frame, "not run") == [
        ["", "AUROC>"],
        ["method", "ours", "paper"],
        ["width 8>>"],
        ["<b>", "0.123", "not run"],
        ["kNN", "1.000", "0.9 (<i>)"],
        ["width 16>>"],
        ["kNN", "0.500", "7"],
    ]


def test_table_keeps_each_column_type_and_omits_a_default_index():
    frame = pd.DataFrame({"seeds": [3], "auroc": [0.5]})
    assert read_table_cells(frame) == [["seeds", "auroc"], ["3", "0.500"]]
    assert read_table_cells(frame[:0]) == [["seeds", "auroc"]]


def test_split_sentences_keeps_decimals_and_citations_whole():
    paragraph = "Lee et al. Table 1 has 0.905.\nOurs has 0.844? `lof` leads."
    assert report.split_sentences(paragraph) == [
        "Lee et al. Table 1 has 0.905.",
        "Ours has 0.844?",
        "`lof` leads.",
    ]
