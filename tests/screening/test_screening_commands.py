import csv
import re
import sys
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from click.testing import CliRunner
from conftest import ood as run_command
from PIL import Image
from screening_images import load_digits, save_images

from ood.chapters.applications.screening_report import select_sets
from ood.cli.main import ood
from ood.errors import UserError

NAMES = ["=1+1.png", "<img src=x onerror=alert(1)>.png", 'a;=2,"b".png', "$x^2$ [l](u) 猫.png"]
DETECTOR = Path(__file__).with_name("digits-version-1.ood")


def invoke_command(*arguments):
    return CliRunner().invoke(ood, list(map(str, arguments)), catch_exceptions=False)


def read_page(path):
    page = BeautifulSoup(Path(path).read_text(encoding="utf-8"), "html.parser")
    assert not page.select("[onerror], [src^=http], link[href^=http]")
    return page


def add_unreadable_files(directory):
    Path(directory, "raw.orf").write_bytes(bytes(100))
    Image.effect_noise((28, 28), 50).save(path := Path(directory, "cut.png"))
    path.write_bytes(path.read_bytes()[:300])


def test_fit_skips_unreadable_files_and_protects_other_files():
    save_images("known", load_digits(0)[:25])
    Path("known/notes.txt").write_text("not an error")
    assert invoke_command("fit", "known", "--out", "a.ood").exit_code == 0
    add_unreadable_files("known")
    result = invoke_command("fit", "known", "--out", "a.ood")
    assert result.exit_code == 4 and all(text in result.stderr for text in ("cut.png", "raw.orf", "25 known"))
    with pytest.raises(UserError, match="Refusing to overwrite"):
        invoke_command("fit", "known", "--out", "known/notes.txt")


def test_screen_prints_csv_and_sets_the_exit_code():
    save_images("good", load_digits(0)[50:51])
    save_images("bad", load_digits(7)[:4], NAMES)
    assert invoke_command("screen", DETECTOR, "good").exit_code == 0
    assert invoke_command("screen", DETECTOR, "good", "bad").exit_code == 3
    add_unreadable_files("good")
    assert invoke_command("screen", DETECTOR, "good").exit_code == 4
    result = invoke_command("screen", DETECTOR, "good", "bad", "good/000.png")
    table = pd.read_csv(StringIO(result.stdout))
    assert (
        result.exit_code == 7
        and "left out: 2" in result.stderr
        and table.flagged.tolist() == [False] + [True] * 4
    )
    assert [Path(file).name for file in table.file] == ["000.png", *sorted(NAMES)]
    assert not [cell for row in csv.reader(StringIO(result.stdout)) for cell in row[:1] if cell[0] in "=+-@"]


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse the name")
def test_file_name_that_is_not_utf_8_is_escaped():
    save_images("new", load_digits(1)[:1], ["caf\udce9.png"])
    assert r"caf\udce9.png" in invoke_command("screen", DETECTOR, "new").stdout
    invoke_command("screen", DETECTOR, "new", "--out", "report")
    assert r"caf\udce9.png" in read_page("report/report.html").text


def test_every_page_of_a_file_gets_a_row():
    first, *others = map(Image.fromarray, [*load_digits(0)[50:69], load_digits(1)[0]])
    first.save("stack.tif", save_all=True, append_images=others)
    table = pd.read_csv(StringIO(invoke_command("screen", DETECTOR, "stack.tif").stdout))
    assert len(table) == 20 and table.file[table.score.idxmax()].endswith("stack.tif#page=20")


def test_report_shows_every_flagged_image_and_lists_skipped_files(monkeypatch):
    monkeypatch.setattr("ood.screening.html_report.PAGE_SIZE", 10)
    save_images("new/good", load_digits(0)[50:60])
    save_images("new/bad", load_digits(1)[:20])
    save_images("new/bad", load_digits(7)[:4], NAMES)
    add_unreadable_files("new")
    result = invoke_command(
        "screen", DETECTOR, "new", "--good", "new/good", "--bad", "new/bad", "--out", "report"
    )
    table, page = pd.read_csv("report/results.csv"), read_page("report/report.html")
    assert result.exit_code == 7 and len(table) == 34 and table.flagged.sum() >= 24
    assert page.h1.text == f"{table.flagged.sum()} of 34 new images are flagged."
    assert all(file in page.text for file in [*table.file[table.flagged], "raw.orf", "cut.png", "AUROC"])
    linked = [image["src"] for image in page.select("img[src^=images]")]
    assert len(linked) == 3 * (table.flagged.sum() - 10) and all(
        Path("report", name).is_file() for name in linked
    )
    assert len(page.select("#known ~ div figure")) >= 4


def test_summary_names_differences_in_format_and_size():
    save_images("known", load_digits(0)[:25])
    invoke_command("fit", "known", "--out", "a.ood")
    save_images("new", load_digits(0)[50:52], ["a.jpg", "b.jpg"], quality=75)
    save_images("new", load_digits(0)[52:55, ::2, ::2])
    summary = invoke_command("screen", "a.ood", "new").stderr
    assert re.search("2 new images differ in format.*JPEG quality 75, against PNG", summary)
    assert "3 new images differ in size: smaller" in summary
    assert "differ" not in invoke_command("screen", "a.ood", "known").stderr


def test_unsorted_directory_is_ranked_against_itself():
    save_images("all", load_digits(0)[:40])
    save_images("all", load_digits(1)[[0, 0]], ["odd.png", "odd copy.png"])
    table = pd.read_csv(StringIO(invoke_command("screen", "all").stdout))
    assert len(table) == 42 and all("odd" in file for file in table.file[:2]) and table.flagged[:2].all()


@pytest.mark.parametrize("known, new, missing", [("photos", None, "new"), (None, "photos", "known")])
def test_chapter_refuses_one_directory_without_the_other(known, new, missing):
    with pytest.raises(UserError, match=f"-p {missing} DIRECTORY"):
        select_sets(known, new)


def test_chapter_shows_only_the_users_images():
    save_images("2024, [normal]", load_digits(0)[:30])
    save_images("=new/<b>odd", load_digits(7)[:4], NAMES)
    save_images("=new/fine", load_digits(0)[40:43])
    add_unreadable_files("=new")
    process = run_command("run", "your_images", "-p", "known", "2024, [normal]", "-p", "new", "=new")
    assert process.returncode == 4 and "left out: 2" in process.stderr, process.stderr
    table, page = pd.read_csv("runs/your_images/results.csv"), read_page("runs/your_images/your_images.html")
    assert {Path(file).name for file in table.file[:4]} == {*NAMES} and table.flagged[:4].all()
    assert all(Path(file).is_file() for file in [*table.file, *table.nearest])
    assert all(name in page.text for name in [*NAMES, "raw.orf"]) and len(page.select("figure .views")) == 7
    assert not page.select("b") and "0 to 3 are known" not in page.text


def test_outputs_inside_an_image_directory_are_not_inputs(monkeypatch):
    monkeypatch.setattr("ood.screening.html_report.PAGE_SIZE", 1)
    save_images("known", load_digits(0)[:25])
    save_images("new", load_digits(7)[:3])
    for _ in range(2):
        assert invoke_command("fit", "known", "--out", "known/parts.ood").exit_code == 0
        assert invoke_command("screen", "known/parts.ood", "new", "--out", "new/report").exit_code == 3
        assert len(pd.read_csv("new/report/results.csv")) == 3
        assert Path("new/report/images/2-map.jpg").exists()


def test_images_with_a_side_of_one_pixel_are_fitted_and_reported():
    lines = [np.full(shape, 200, np.uint8) for shape in [(1, 3000), (3000, 1)]]
    save_images("known", [*load_digits(0)[:25], lines[0]])
    save_images("new", lines)
    assert invoke_command("fit", "known", "--backbone", "gradients", "--out", "a.ood").exit_code == 0
    invoke_command("screen", "a.ood", "new", "--out", "report")
    assert "001.png" in read_page("report/report.html").text


def test_summary_notes_when_one_known_image_sets_the_threshold():
    save_images("new", load_digits(7)[:1])
    assert (
        "With so few scenes" in invoke_command("screen", DETECTOR, "new", "--false-alarm-rate", 0.05).stderr
    )
    assert (
        "With so few scenes"
        not in invoke_command("screen", DETECTOR, "new", "--false-alarm-rate", 0.2).stderr
    )
