"""The generated sections of the book, from small hand-made notebooks and records."""

import re
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from ood.cli import generated_pages
from ood.cli.generated_pages.assets import add_table_downloads, extract_images
from ood.cli.generated_pages.front_page import read_papers, render_front_page
from ood.cli.generated_pages.parameters import render_parameters
from ood.cli.generated_pages.speed import render_speed
from ood.cli.generated_pages.status import render_status
from ood.paths import BOOK
from ood.runs.notebook import list_chapters, open_notebook
from ood.sweep import records

PROVENANCE = {
    "hardware": "NVIDIA H200",
    "precision": "bfloat16",
    "versions": "torch=2.11",
    "commit": "0123456789",
}


def write_executed_chapter(name, answer, outcomes=()):
    verdicts = [
        {"id": f"X{index}", "anchor": f"claim-x{index}", "claim": "It works.", "outcome": outcome}
        for index, outcome in enumerate(outcomes)
    ]
    figure_metadata = {
        "ood": {"headline_figure": {"caption": f"Caption of {name}.", "files": ["figures/a.pdf"]}}
    }
    outputs = [
        new_output("display_data", {"text/markdown": answer}, metadata={"ood": {"answer": True}}),
        new_output("display_data", {"text/html": f"<picture>{name}</picture>"}, metadata=figure_metadata),
        new_output("display_data", {"text/markdown": ""}, metadata={"ood": {"verdicts": verdicts}}),
    ]
    nbformat.write(new_notebook(cells=[new_code_cell(outputs=outputs)]), f"{name}.ipynb")


def test_front_page_follows_the_chapters_answers_and_verdicts():
    answer = "**Our answer.** No. Lee et al. Mahalanobis leads by 0.5 points on every set. Details follow."
    write_executed_chapter("background", "")
    write_executed_chapter("simulation", "First answer. *Profile `study`; a CPU.*", ["holds"])
    write_executed_chapter("layer_ensembles", answer, ["not seen at this scale", "holds"])
    chapters = [open_notebook("simulation"), open_notebook("layer_ensembles")]
    sections = render_front_page({"Part": chapters, "Reference": []}, Path())
    (row,) = sections["papers"].splitlines()[2:]
    assert "Szyc" in row and "No. Lee et al. Mahalanobis leads by 0.5 points on every set. [Chapter" in row
    assert "<picture>background" in sections["problem"]
    assert 'href="downloads/simulation/figures/a.pdf"' in sections["answers"]
    assert re.findall(r"(\d) × <[^>]*>([^<]*)", sections["scoreboard"]) == [
        ("2", "holds"),
        ("1", "not seen at this scale"),
    ]
    assert '<a href="layer_ensembles.html#claim-x1">X1</a>' in sections["scoreboard"]
    order = ["First answer.\n", "Caption of simulation", "Details follow", "Caption of layer_ensembles"]
    assert (
        re.search(".*".join(order), sections["answers"], re.DOTALL) and "Reference" not in sections["answers"]
    )


def test_generated_tables_are_followed_by_links_to_their_text():
    markdown = "| A | B |\n| --- | --- |\n| [x](x.md) | <b>1</b><br>2 |\n\nText.\n\n| C |\n| --- |\n| 3 |"
    before, after = add_table_downloads(markdown, "status", Path()).split("Text.")
    (first,), (second,) = (re.findall(r'href="([^"]*csv)"', text) for text in (before, after))
    assert Path(first).read_text().splitlines() == ["A,B", "x,1 2"]
    assert Path(second).read_text().splitlines() == ["C", "3"]


def test_only_images_of_pictures_move_to_files():
    image = '<img src="data:image/svg+xml;base64,PHN2Zy8+">'
    text = extract_images(f"<picture>{image}</picture>{image}", Path())
    assert text.endswith(f"</picture>{image}") and Path(text.split('"')[1]).read_text() == "<svg/>"


def test_each_paper_names_a_chapter_and_the_generator_names_none():
    assert len(read_papers()) >= 3 and read_papers().keys() <= list_chapters().keys()
    code = "".join(path.read_text() for path in Path(generated_pages.__file__).parent.glob("*.py"))
    assert not [name for name in list_chapters() if name in code]


def test_parameters_page_lists_allowed_values():
    page = render_parameters([open_notebook("capsule_transfer")])
    assert "Allowed: `cnn`, `capsnet`, `memo`" in page and "(capsule_transfer.ipynb)" in page


@pytest.mark.parametrize("profile", ["quick", "study", "paper"])
def test_status_page_lists_gpu_and_cpu_records_of_any_profile(profile, monkeypatch):
    monkeypatch.setattr(records, "RESULTS", Path("results"))
    jobs = pd.DataFrame({"job": ["a", "a", "b", "c"], "seconds": [60, 60, 120, 5]} | PROVENANCE)
    jobs.loc[3, ["hardware", "precision"]] = "A CPU", None
    Path("results/autoencoder").mkdir(parents=True)
    jobs.to_csv(f"results/autoencoder/{profile}.csv", index=False)
    page = render_status([open_notebook("autoencoder")])
    assert f"| {profile} | 2 | NVIDIA H200, bfloat16 | 3 | `0123456` |" in page
    assert f"| {profile} | 1 | A CPU | &lt;&nbsp;1 |" in page and "not&nbsp;run" in page


def test_speed_page_shows_a_new_table_under_its_own_hardware(monkeypatch):
    shutil.copytree(BOOK / "results/speed", "results/speed")
    monkeypatch.setattr(records, "RESULTS", Path("results"))
    row = {"work": "Sorting", "case": "large", "ours": 0.25, "plain": 1234.0} | PROVENANCE
    pd.DataFrame([row]).to_csv("results/speed/added.csv", index=False)
    sections = render_speed()
    assert (
        "| Sorting | large | 1,230&nbsp;s | 0.25&nbsp;s |"
        in sections["ratios"].partition("**NVIDIA H200**")[2]
    )
    assert not re.search(r"\bnan\b", "".join(sections.values()))
