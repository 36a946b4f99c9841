"""What a notebook exports: tables, scores, figures, parameters and citations."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pybtex.database
import pytest

from ood import plots, report
from ood.cli.parameter_files import read_parameter_file
from ood.runs.files import format_citations, format_parameters
from ood.runs.notebook import list_chapters, open_notebook
from ood.settings import Settings
from ood.sweep import export_results, grid, records, sweep
from ood.sweep.export import collect_exports
from ood.table_formats import escape_formulas, format_latex

SPECIAL_TEXT = ["[1] a_b & 5%", r"\input{x} $ # ^ ~", "* <a|b> ± × ≥ ε −1", "Vítor ą 漢 \x00", "=1+1"]


def return_three_tables(x):
    return {
        "results": pd.DataFrame({"code": ["007"], f"only_{x}": ["NA"]}),
        "loss/curves": pd.DataFrame({"loss": [x, x / 3]}),
        "image_scores": pd.DataFrame({"index": [0, 1], "knn": [x / 3, 0.1]}),
    }


def show_line():
    figure, (ax,) = plots.create_panels()
    ax.plot([0, 1], [0, 1])
    plots.show(figure, "**With 200 points.** A line.", "A line.")


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*.*"))


def test_every_table_of_every_sweep_is_written_at_full_precision(export_directory):
    first, second = (sweep(return_three_tables, grid(x=x))["results"].job[0] for x in (1, 2))
    collect_exports(export_directory, Path("out"))
    scores = sorted(f"scores/{job}.csv" for job in (first, second))
    assert list_files(Path("out")) == ["jobs.csv", "results-loss-curves.csv", "results.csv", *scores]
    results = pd.read_csv("out/results.csv", dtype=str, na_filter=False)
    assert results[["code", "only_1", "only_2"]].to_numpy().tolist() == [["007", "NA", ""], ["007", "", "NA"]]
    assert pd.read_csv("out/results-loss-curves.csv").loss.tolist() == [1, 1 / 3, 2, 2 / 3]
    assert pd.read_csv(f"out/scores/{second}.csv").knn.tolist() == [2 / 3, 0.1]

    export_results("own\n")
    collect_exports(export_directory, Path("out"))
    assert Path("out/results.csv").read_text() == "own\n"


def test_job_of_overlapping_sweeps_is_written_once_but_another_experiments_is_kept(export_directory):
    for x in ([1, 2], [2, 3]):
        sweep(return_three_tables, grid(x=x))
    sweep(lambda x: {"results": pd.DataFrame({"code": ["other"]})}, grid(x=1))
    collect_exports(export_directory, Path("out"))
    assert pd.read_csv("out/results.csv").x.tolist() == [1, 2, 3, 1]
    assert (
        len(pd.read_csv("out/results-loss-curves.csv")) == 6 and len(list(Path("out/scores").iterdir())) == 3
    )


def test_scores_reach_the_run_but_not_the_records(export_directory, monkeypatch, tmp_path):
    monkeypatch.setattr(records, "RESULTS", tmp_path / "records")
    settings = replace(Settings.current(), notebook="toy", profile="study", mode="record", commit="0")
    sweep(
        lambda x: {name: return_three_tables(x)[name] for name in ("results", "image_scores")},
        grid(x=1),
        settings=settings,
    )
    assert [path.name for path in records.RESULTS.rglob("*.csv")] == ["study.csv"]
    assert len(list(export_directory.glob("scores/*.csv"))) == 1


def test_figures_are_vector_files_with_truetype_fonts_and_stable_names(export_directory):
    show_line()
    show_line()
    plots.show(plots.create_panels()[0], "**Empty axes,** with more words.", "Nothing.")
    figures = export_directory / "figures"
    stems = ["empty-axes", "line-2", "line"]
    assert list_files(figures) == [f"{stem}.{suffix}" for stem in stems for suffix in ("pdf", "svg")]
    content = (figures / "line.pdf").read_bytes()
    assert b"/FontFile2" in content and b"/Type3" not in content and b"/Subtype /Image" not in content
    assert content == (figures / "line-2.pdf").read_bytes()
    assert ElementTree.parse(figures / "line.svg").getroot().tag.endswith("svg")


def test_tables_keep_their_values_in_csv_and_are_rounded_in_latex(export_directory):
    frame = pd.DataFrame({"auroc": [1 / 3, np.nan], "lead": [-1e-5, 2], "n": [1, 2]}, ["k_nn", "=A1"])
    report.table(frame.rename_axis("method"), "Every method, folded")
    report.say(report.format_markdown_table(["Shape", "Best"], [["**round**", "[`lof`](a.html)"]]))
    tables = export_directory / "tables"
    actual = pd.read_csv(tables / "every-method-folded.csv", index_col=0)
    pd.testing.assert_frame_equal(actual, frame.set_axis(["k_nn", "'=A1"]).rename_axis("method"))
    assert r"k\_nn & 0.333 & {$-$}0.000 & 1 \\" in (tables / "every-method-folded.tex").read_text()
    assert (tables / "shape-best.csv").read_text() == "Shape,Best\nround,lof\n"


def test_formulas_are_escaped_in_cells_and_labels_but_signed_numbers_are_not():
    cells = ["=1+1", " @a", "-1+2", "+a", "-1\n=2", "-0.5", "+1e-3", "a=b"]
    table = pd.DataFrame({"=c": cells, "n": -1}, pd.Index(cells, name="@i"))
    expected = [f"'{cell}" for cell in cells[:5]] + cells[5:]
    expected_table = pd.DataFrame({"'=c": expected, "n": -1}, pd.Index(expected, name="'@i"))
    assert escape_formulas(table).to_csv() == expected_table.to_csv()
    assert table["=c"].tolist() == cells


def test_nothing_is_written_outside_a_run():
    show_line()
    report.table(pd.DataFrame({"a": [1]}))
    assert not list(Path().iterdir())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_tables_compile_with_no_package():
    flat = pd.DataFrame(dict.fromkeys(SPECIAL_TEXT[:2], SPECIAL_TEXT), SPECIAL_TEXT)
    nested = pd.concat({"a_1": pd.concat({"b": flat}, axis=1)}, names=["50%", None])
    body = "\n\n".join(
        [format_latex(flat), format_latex(flat, False), format_latex(nested), format_latex(flat[:0])]
    )
    Path("page.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}")
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "page.tex"], capture_output=True)
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize("name", list_chapters())
def test_parameter_file_of_each_chapter_reads_back_as_the_same_values(name):
    notebook = open_notebook(name)
    for profile in notebook.profiles:
        Path("parameters.yml").write_text(format_parameters(notebook.values(profile)))
        assert notebook.values("quick", read_parameter_file(Path("parameters.yml"))) == notebook.values(
            profile
        )


def test_citations_are_the_book_and_the_works_that_the_text_names():
    text = format_citations("[The paper](https://arxiv.org/abs/2110.07043), with DeLong et al. (1988).")
    assert set(pybtex.database.parse_string(text, "bibtex").entries) == {"oodbook", "szyc2021", "delong1988"}
    assert re.search(r"howpublished = \{arXiv:2110.07043\}", text)
