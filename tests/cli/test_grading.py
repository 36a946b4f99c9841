"""Grading of damaged submissions, through nbgrader's own converters on a two-question assignment."""

import json
import logging
import os
import random
import sysconfig
from copy import deepcopy
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from nbgrader.api import Gradebook
from nbgrader.converters import Autograde, GenerateAssignment
from nbgrader.coursedir import CourseDirectory
from nbgrader.utils import compute_checksum
from traitlets.config import Application

from ood.cli.course import ASSIGNMENTS
from ood.cli.grading.restoration import read_template_cells, restore_notebook
from ood.cli.grading.submission import read_submission, read_submitted_cells

DOUBLE, QUADRUPLE = "def double(x):\n    return 2 * x", "def quadruple(x):\n    return double(double(x))"
WRONG_DOUBLE = "def double(x):\n    return 0"
GRADE_IDS = ["imports", "double", "test_double", "quadruple", "test_quadruple", "question"]


def make_cell(grade_id, source, new_cell=new_code_cell, **flags):
    grading = {"schema_version": 3, "grade_id": grade_id, "grade": False, "solution": False, "locked": False}
    return new_cell(source, metadata={"nbgrader": grading | flags})


def make_question(name, factor, points):
    answer = f"def {name}(x):\n    ### BEGIN SOLUTION\n    ...\n    ### END SOLUTION"
    test = f"assert {name}(0) == 0\n### BEGIN HIDDEN TESTS\nassert isclose({name}(1), {factor})\n### END HIDDEN TESTS"
    return [
        make_cell(name, answer, solution=True),
        make_cell(f"test_{name}", test, grade=True, locked=True, points=points),
    ]


class Course:
    def __init__(self, root):
        self.root = root
        self.db_url = f"sqlite:///{root}/gradebook.db"
        scheme = "Why?\n\n=== BEGIN MARK SCHEME ===\nBecause.\n=== END MARK SCHEME ==="
        cells = [
            make_cell("imports", "from math import isclose", locked=True),
            *make_question("double", 2, points=1),
            *make_question("quadruple", 4, points=2),
            make_cell("question", scheme, new_markdown_cell, task=True, locked=True, points=4),
        ]
        kernelspec = {"name": "python3", "display_name": "Python 3"}
        (root / "source/a").mkdir(parents=True)
        nbformat.write(
            new_notebook(cells=cells, metadata={"kernelspec": kernelspec}), root / "source/a/a.ipynb"
        )
        self.run_converter(GenerateAssignment, "*")

    def run_converter(self, converter, student, timeout=60):
        application = Application()
        application.load_config_file("nbgrader_config.json", path=str(ASSIGNMENTS))
        application.config.Execute.update(timeout=timeout, iopub_timeout=timeout)
        directory = CourseDirectory(root=str(self.root), assignment_id="a", student_id=student)
        converter(coursedir=directory, config=application.config, log=logging.getLogger("grading")).start()

    def make_submission(self, damage):
        """Return the correct notebook as JSON, after `damage(cells)` has modified it."""
        notebook = json.loads((self.root / "release/a/a.ipynb").read_bytes())
        notebook["metadata"]["kernelspec"]["name"] = "students-own-kernel"
        notebook["cells"][1]["source"], notebook["cells"][3]["source"] = DOUBLE, QUADRUPLE
        damage(notebook["cells"])
        return json.dumps(notebook).encode()

    def grade_submission(self, student, content, file_name="a.ipynb", **options):
        """Return the score, whether the submission is flagged, and the autograder's notes."""
        (self.root / "submitted" / student / "a").mkdir(parents=True)
        (self.root / "submitted" / student / "a" / file_name).write_bytes(content)
        self.run_converter(Autograde, student, **options)
        last_cell = nbformat.read(self.root / "autograded" / student / "a/a.ipynb", 4).cells[-1]
        with Gradebook(self.db_url) as gradebook:
            submission = gradebook.find_submission_notebook("a", "a", student)
            return submission.score, submission.flagged, last_cell.source


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:  # nbgrader looks `alembic` up on PATH
        patch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
        return Course(tmp_path_factory.mktemp("course"))


@pytest.fixture(scope="module")
def templates(course):
    with Gradebook(course.db_url) as gradebook:
        return read_template_cells(gradebook.find_notebook("a", "a"))


def copy_cell(cell, **changes):
    return deepcopy(cell) | changes


def strip_metadata(cells):
    for cell in cells:
        cell["metadata"] = {}


def restore_content(content, templates):
    Path("submission.ipynb").write_bytes(content)
    notebook = restore_notebook(read_submitted_cells(Path("submission.ipynb")), templates)
    nbformat.validate(notebook)
    nbformat.writes(notebook).encode()
    return notebook


def get_grade_ids(notebook):
    return [cell.metadata.nbgrader.grade_id for cell in notebook.cells if "nbgrader" in cell.metadata]


STUB = "def double(x):\n    # YOUR CODE HERE\n    raise NotImplementedError()"
HARMLESS_DAMAGE = {
    "copied_answer": lambda cells: cells.insert(2, copy_cell(cells[1])),
    "copied_stub": lambda cells: cells.insert(2, copy_cell(cells[1], source=STUB)),
    "copied_test": lambda cells: cells.insert(0, copy_cell(cells[2])),
    "copied_notebook": lambda cells: cells.extend(deepcopy(cells)),
    "deleted_imports": lambda cells: cells.pop(0),
    "deleted_test": lambda cells: cells.pop(2),
    "deleted_question": lambda cells: cells.pop(),
    "retyped_answer": lambda cells: cells[1].update(metadata={}),
    "answer_above_stub": lambda cells: (cells[1].update(source=STUB), cells.insert(1, new_code_cell(DOUBLE))),
    "answer_as_markdown": lambda cells: cells[1].update(cell_type="markdown"),
    "test_as_raw": lambda cells: cells[2].update(cell_type="raw"),
    "edited_test": lambda cells: cells[2].update(source="pass"),
    "no_metadata": strip_metadata,
    "invalid_metadata": lambda cells: cells[2].update(metadata={"nbgrader": 7, "tags": "x"}, id=None),
    "invalid_cells": lambda cells: cells.extend([None, {}, {"source": "\ud800", "attachments": 1}, cells[0]]),
}


@pytest.mark.parametrize("name", HARMLESS_DAMAGE)
def test_damaged_notebook_is_restored_and_passes_its_tests(course, templates, name):
    notebook = restore_content(course.make_submission(HARMLESS_DAMAGE[name]), templates)
    assert get_grade_ids(notebook) == GRADE_IDS and notebook.metadata.review_notes
    namespace = {}
    for cell in notebook.cells:
        if "nbgrader" in cell.metadata and cell.cell_type == "code":
            assert "NotImplementedError" not in cell.source
            exec(cell.source, namespace)
    assert str(notebook.cells).count("BEGIN HIDDEN TESTS") == 2 and namespace["quadruple"](1) == 4


def test_random_damage_always_leaves_each_cell_once(course, templates):
    rng = random.Random(0)

    def damage_cells(cells):
        for _ in range(rng.randrange(1, 6)):
            cell, index = rng.choice(cells), rng.randrange(len(cells))
            changes = rng.choice(
                [{}, {"metadata": {}}, {"cell_type": "raw"}, {"source": STUB}, {"source": QUADRUPLE}]
            )
            cells.insert(index, copy_cell(cell, **changes))
            if rng.random() < 0.6:
                cells.remove(rng.choice([cell, *cells]))

    for _ in range(150):
        notebook = restore_content(course.make_submission(damage_cells), templates)
        assert sorted(get_grade_ids(notebook)) == sorted(GRADE_IDS)
        retried = {
            each for cell in notebook.cells for each in cell.metadata.get("ood", {}).get("retry_with", [])
        }
        assert retried <= {cell.id for cell in notebook.cells}


@pytest.mark.parametrize("content", [b"", b"%PDF\xff", b"[]", b'{"cells": 3}', b"[" * 200_000])
def test_file_that_is_not_a_notebook_becomes_a_blank_submission(templates, content):
    notebook = restore_content(content, templates)
    assert get_grade_ids(notebook) == GRADE_IDS and "not a notebook" in notebook.metadata.review_notes[0]


def test_byte_order_mark_is_not_damage(course, templates):
    notebook = restore_content(b"\xef\xbb\xbf" + course.make_submission(len), templates)
    assert "review_notes" not in notebook.metadata and notebook.cells[1].source == DOUBLE


def test_parameters_of_another_course_are_replaced_and_flagged():
    own, other = (make_cell("parameters", f"SEED = {seed}", locked=True) for seed in (1, 2))
    for cell in own, other:
        cell.metadata.nbgrader.checksum = compute_checksum(cell)
    honest, copied = (
        restore_content(nbformat.writes(new_notebook(cells=[cell])).encode(), [own]) for cell in (own, other)
    )
    assert "review_notes" not in honest.metadata and "another course" in copied.metadata.review_notes[0]
    assert [cell.source for cell in copied.cells] == ["SEED = 1"]


def test_submission_is_found_by_name_and_then_by_its_cells(course):
    def read_notes():
        cells, notes = read_submission(Path("ada/a.ipynb"), set(GRADE_IDS), ["a", "b"])
        assert cells[1].source == DOUBLE
        return notes

    content = course.make_submission(len)
    for name in ("nested/a.ipynb.txt", "b.ipynb", ".ipynb_checkpoints/a-checkpoint.ipynb"):
        Path("ada", name).parent.mkdir(parents=True, exist_ok=True)
        Path("ada", name).write_bytes(content)
    nbformat.write(new_notebook(cells=[new_code_cell()]), "ada/Untitled.ipynb")
    assert read_notes() == ["The file `nested/a.ipynb.txt` was graded as `a.ipynb`."]
    Path("ada/a.ipynb").write_bytes(content)
    assert read_notes() == ["The file `nested/a.ipynb.txt` is another version, and was not graded."]


def test_honest_submission_raises_no_warning(course, caplog):
    assert course.grade_submission("honest", course.make_submission(len))[:2] == (3, False)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_any_correct_version_of_an_answer_earns_the_points(course, caplog):
    def damage_cells(cells):
        cells.append(copy_cell(cells[1], source=QUADRUPLE))  # below its test, and with the wrong id
        del cells[3]
        cells[1:2] = [copy_cell(cells[1], source=WRONG_DOUBLE), cells[1]]
        cells.insert(4, copy_cell(cells[1]))  # a stale copy, between the two tests

    score, is_flagged, notes = course.grade_submission(
        "copier", course.make_submission(damage_cells), "a (1).ipynb"
    )
    assert "`a (1).ipynb` was graded as `a.ipynb`" in notes
    assert (score, is_flagged) == (3, True) and "`double` has 4 versions" in notes
    assert "Review a of copier" in caplog.text and "checksum" not in caplog.text


def test_exit_crash_and_huge_output_cost_no_points(course):
    def damage_cells(cells):
        cells[3:3] = map(new_code_cell, ["exit()", "import os; os._exit(1)", "print('x' * 10**7)"])

    score, is_flagged, notes = course.grade_submission("crasher", course.make_submission(damage_cells))
    assert (score, is_flagged) == (3, True)
    assert (
        "Cell 4 called exit()" in notes and "Cell 5 killed" in notes and "Cell 6 had its output cut" in notes
    )
    assert (course.root / "autograded/crasher/a/a.ipynb").stat().st_size < 100_000


def test_test_that_ignores_interrupts_fails_alone_even_if_tagged_to_be_skipped(course):
    def damage_cells(cells):
        hang = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(10**4)"
        cells[1]["source"] = f"def double(x):\n    {hang}"
        cells[2]["metadata"]["tags"] = ["skip-execution"]
        cells[3]["source"] = "def quadruple(x):\n    return 4 * x"

    score, is_flagged, notes = course.grade_submission(
        "looper", course.make_submission(damage_cells), timeout=3
    )
    assert (score, is_flagged) == (2, True) and "`test_double` exceeded its timeout" in notes
