"""`ood course`, followed by `ood grade` or nbgrader's own commands."""

import os
import re
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from click.testing import CliRunner
from nbgrader.api import Gradebook

from ood.cli import course_variants
from ood.cli.course import create_course, run_nbgrader
from ood.cli.course_variants import add_reference_answers
from ood.cli.grading import grades
from ood.cli.grading.grades import open_course
from ood.cli.main import ood
from ood.errors import UserError

HIDDEN_REGION = re.compile(r"BEGIN (?:SOLUTION|HIDDEN TESTS|MARK SCHEME)[ =]*\n(.*?)\n[ #=]*END ", re.DOTALL)
RELEASED_COURSE = Path(__file__).with_name("course-0.1.0.tar.xz")  # the output of its `ood course course`
NAME = "ood2_dimensions"


def read_nbgrader_log(course, *arguments):
    process = run_nbgrader(course, *arguments, capture_output=True)
    assert process.returncode == 0, process.stderr
    return process.stderr


def write_submission(course, student, content):
    path = course / "submitted" / student / NAME / f"{NAME}.ipynb"
    path.parent.mkdir(parents=True)
    path.write_text(content, encoding="utf-8")


def read_files(course):
    return {path: path.read_bytes() for path in course.rglob("*") if path.is_file() and path.suffix != ".db"}


def solve_assignment(course):
    """Return the students' copy with the reference's answers, and without the slow experiments."""
    notebook, source = (
        nbformat.read(course / step / NAME / f"{NAME}.ipynb", 4) for step in ("release", "source")
    )
    for cell, source_cell in zip(notebook.cells, source.cells, strict=True):
        if "BEGIN SOLUTION" in source_cell.source:
            cell.source = source_cell.source
    notebook.cells = [cell for cell in notebook.cells if "tags" not in cell.metadata]
    return notebook


def test_seeded_course_in_a_directory_with_metacharacters_is_released_and_graded(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)  # the environment is not activated
    monkeypatch.setattr(  # the other assignments' experiments are slow
        course_variants,
        "add_reference_answers",
        lambda notebook: NAME in notebook.cells[0].source and add_reference_answers(notebook),
    )
    course, seed = Path("[2027] 100%25 course?"), 918273645
    checkpoint = course / "source" / NAME / ".ipynb_checkpoints/solutions.txt"
    checkpoint.parent.mkdir(parents=True)
    checkpoint.touch()
    student_copies = create_course(course, seed, "https://example.edu/ood/")
    assert len(student_copies) == 5 and [path.name for path in Path().iterdir()] == [course.name]
    assert sorted(path for path in course.glob("release/**/*") if path.is_file()) == student_copies
    for path in student_copies:
        source = nbformat.read(course / "source" / path.stem / path.name, 4)
        hidden = [text.strip() for cell in source.cells for text in HIDDEN_REGION.findall(cell.source)]
        hidden += [str(seed), "For this course", *re.findall(r"(?:rng|seed)\((\d{7,})\)", str(hidden))]
        released = "\n".join(cell.source for cell in nbformat.read(path, 4).cells) + path.read_text("utf-8")
        assert len(hidden) >= 15 and not [text for text in hidden if text in released]
        assert "](https://example.edu/ood/manual.html#install)" in released and "SEED = 0" not in released
    assert "For this course" in (course / "source" / NAME / f"{NAME}.ipynb").read_text("utf-8")
    with pytest.raises(UserError, match=f"created with --seed {seed}"):
        create_course(course, 1)

    Path("download").mkdir()
    nbformat.write(solve_assignment(course), f"download/ada_{NAME} (1).ipynb")
    Path("download/Untitled.ipynb").write_text("{}")
    write_submission(course, "=bob [late]", "not JSON")
    arguments = ["grade", str(course), NAME]
    output = CliRunner().invoke(ood, [*arguments, "download"], catch_exceptions=False).output
    assert "Review =bob [late]: The file is not a notebook" in output and "Review ada" not in output
    with Gradebook(open_course(course, NAME).db_url, "ood") as gradebook:
        gradebook.find_grade("bias", NAME, NAME, "ada").manual_score = 3
        gradebook.db.commit()
    monkeypatch.delattr(grades, "run_nbgrader")  # nothing is left to autograde
    CliRunner().invoke(ood, arguments, catch_exceptions=False)
    table = pd.read_csv(course / "grades" / f"{NAME}.csv", keep_default_na=False)
    assert table.iloc[:, :5].values.tolist() == [
        ["'=bob [late]", "0.0", "20.0", "0.0", "2"],
        ["ada", "15.0", "20.0", "12.0", "1"],
        [""] * 5,
    ]
    assert "Untitled.ipynb` names no student" in table.review[2]
    with pytest.raises(UserError, match=f"Did you mean '{NAME}'"):
        open_course(course, "ood2_dimension")


def test_released_course_keeps_its_files_and_grades_and_gains_safe_grading():
    course = Path("course")
    shutil.unpack_archive(RELEASED_COURSE, filter="data")
    with Gradebook("sqlite:///course/gradebook.db", "ood") as gradebook:
        gradebook.add_student("earlier")
        gradebook.add_submission(NAME, "earlier")
        gradebook.find_grade("bias", NAME, NAME, "earlier").manual_score = 3
        gradebook.db.commit()

    notebook = solve_assignment(course)
    notebook.cells.insert(4, nbformat.from_dict(notebook.cells[3] | {"id": "copy"}))
    write_submission(course, "ada", nbformat.writes(notebook))
    (course / "source/exam").mkdir()
    (course / "source/exam/exam.ipynb").write_text("a draft")
    (course / "release/ood1_metrics/ood1_metrics.ipynb").unlink()
    before = read_files(course)

    with pytest.raises(UserError, match="created without a seed"):
        create_course(course, seed=1)
    assert len(create_course(course)) == 5
    assert before.items() <= read_files(course).items() and not (course / "release/exam").exists()
    assert "checksum" not in read_nbgrader_log(course, "autograde", NAME)
    write_submission(course, "late", "not graded yet")
    (course / "submitted/ada" / NAME / f"{NAME}.ipynb").touch()
    log = read_nbgrader_log(course, "export")
    assert f"Flagged for review: {NAME} of ada" in log and f"not graded: {NAME} of late" in log
    assert f"(use autograde --force): {NAME} of ada" in log
    table = pd.read_csv(course / "grades.csv")
    assert (table.max_score == 20).all()
    assert dict(table.query("assignment == @NAME")[["student_id", "score"]].values) == {
        "ada": 12,
        "earlier": 3,
    }
