"""The assignments' solutions, checks, hints and variants, executed in this process."""

import re
import shutil
from functools import cache
from pathlib import Path
from random import Random

import nbformat
import pytest
from wrong_solutions import WRONG_SOLUTIONS

from ood.cli import course_variants
from ood.cli.course import ASSIGNMENTS
from ood.cli.course_variants import (
    HIDDEN_TESTS,
    add_reference_answers,
    create_variant,
    get_grade_id,
    render_assignment,
)
from ood.errors import UserError

SOLUTION = re.compile(r"### BEGIN SOLUTION\n(.*?)### END SOLUTION", re.DOTALL)
LIBRARY_CALLS = {
    "auroc": "from ood.metrics import evaluate as e; return e(known + 0.5, unknown + 0.5)['auroc']",
    "hybrid": "from ood.scorers import scaled_sum; return scaled_sum(scores.T, held_out.T)",
    "lof": "from ood.scorers import LOF; return LOF(k).fit(points).outlier_score(new)",
    "fit_weights": "from ood.scorers import Combiner; return Combiner().fit(known, unknown).weights_",
    "squash": "from ood.models import capsules; return capsules.squash(s)",
    "compute_anomaly_maps": "from sklearn import metrics as m; m.pairwise_distances(bank); return patches[..., 0]",
}
NAMES = sorted(path.stem for path in ASSIGNMENTS.glob("*.ipynb"))


@cache
def render_variant(name, seed=None):
    return render_assignment(ASSIGNMENTS / f"{name}.ipynb", None if seed is None else Random(seed))


def run_checks(notebook, answers={}, only=None, with_hidden_tests=True):  # noqa: B006
    """Return the message of each failed test by its function's name. `answers` replace the reference's cells."""
    namespace, failures = {"__name__": "__main__"}, {}
    for cell in notebook.cells:
        grade_id = get_grade_id(cell)
        is_skipped = only and grade_id.startswith("test_") and grade_id != f"test_{only}"
        if cell.cell_type == "code" and grade_id and not is_skipped:
            source = answers.get(grade_id, cell.source)
            try:
                exec(source if with_hidden_tests else source.partition(HIDDEN_TESTS)[0], namespace)
            except AssertionError as error:
                failures[grade_id.removeprefix("test_")] = str(error)
    return failures


def get_sources(notebook):
    return {get_grade_id(cell): cell.source for cell in notebook.cells if get_grade_id(cell)}


@pytest.mark.parametrize("name", NAMES)
def test_default_experiments_show_their_effects(name):
    notebook = render_assignment(ASSIGNMENTS / f"{name}.ipynb")
    add_reference_answers(notebook)  # executes each cell, and the assertions of each marking guide
    questions = [cell.source for cell in notebook.cells if cell.metadata.get("nbgrader", {}).get("task")]
    assert all(re.search(r"```text\n[^`]*\d[^`]*```\n\n=== END MARK SCHEME", each) for each in questions)
    assert sum(cell.metadata.get("nbgrader", {}).get("points", 0) for cell in notebook.cells) == 20


@pytest.mark.parametrize("name", NAMES)
def test_reference_solution_passes_all_tests_for_each_seed(name):
    assert [run_checks(render_variant(name, seed)) for seed in range(6)] == [{}] * 6


@pytest.mark.parametrize("name", NAMES)
def test_seed_changes_parameters_and_hidden_tests_but_no_visible_check(name):
    default, first, second = (get_sources(render_variant(name, seed)) for seed in (None, 0, 1))
    for grade_id in ["parameters", *(f"test_{function}" for function in WRONG_SOLUTIONS[name])]:
        assert len({default[grade_id], first[grade_id], second[grade_id]}) == 3
        if grade_id != "parameters":
            assert first[grade_id].partition(HIDDEN_TESTS)[0] == default[grade_id].partition(HIDDEN_TESTS)[0]
    assert "{{" not in str([cell.source for cell in render_variant(name, 0).cells])


def test_parameters_with_a_weak_effect_are_redrawn(monkeypatch):
    drawn = []

    def accept_second_draw(notebook):
        drawn.append(get_sources(notebook)["parameters"])
        assert len(drawn) == 2

    monkeypatch.setattr(course_variants, "add_reference_answers", accept_second_draw)
    path = ASSIGNMENTS / f"{NAMES[0]}.ipynb"
    assert get_sources(create_variant(path, 7))["parameters"] == drawn[1] != drawn[0]
    with pytest.raises(UserError, match="in 5 draws for seed=7"):
        create_variant(path, 7)
    assert drawn[2:4] == drawn[:2]  # a seed determines its draws


@pytest.mark.parametrize("name", NAMES[:4])
def test_assignment_handed_out_from_version_0_1_0_still_passes_its_hidden_tests(name):
    shutil.unpack_archive(Path(__file__).with_name("course-0.1.0.tar.xz"), filter="data")
    assert run_checks(nbformat.read(f"course/source/{name}/{name}.ipynb", 4)) == {}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "function"), [(name, each) for name in NAMES for each in WRONG_SOLUTIONS[name]]
)
def test_visible_checks_catch_wrong_solutions_and_name_only_their_cause(name, function):
    notebook = render_variant(name)
    sources, wrong_solutions = get_sources(notebook), WRONG_SOLUTIONS[name][function]
    diagnoses = []
    for correct, wrong, _ in wrong_solutions:
        answers = {function: sources[function].replace(correct, wrong)}
        message = run_checks(notebook, answers, only=function, with_hidden_tests=False)[function]
        diagnoses.append(message.partition("You would get this result if ")[2].removesuffix("."))
    assert len(diagnoses) >= 2 and diagnoses == [cause for _, _, cause in wrong_solutions]
    assert set(re.findall(r'"([^"\n]+)":', sources[f"test_{function}"])) <= set(diagnoses)  # no untested hint


@pytest.mark.parametrize("name", NAMES)
def test_each_task_has_wrong_solutions(name):
    cells = [cell for cell in render_variant(name).cells if "BEGIN SOLUTION" in cell.source]
    assert list(map(get_grade_id, cells)) == list(WRONG_SOLUTIONS[name])


@pytest.mark.parametrize("name", NAMES)
def test_calling_the_library_fails(name):
    sources = get_sources(render_variant(name))
    answers = {
        each: SOLUTION.sub(LIBRARY_CALLS[each], sources[each]) for each in sources.keys() & LIBRARY_CALLS
    }
    failures = run_checks(render_variant(name), answers)
    assert answers and all("Write your own" in failures[function] for function in answers)
