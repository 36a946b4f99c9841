"""`profile` and `output_directory`, in an IPython shell that runs a chapter's first cells as JupyterLab does."""

import re
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import yaml
from click.testing import CliRunner
from IPython.core.interactiveshell import InteractiveShell
from papermill.cli import papermill

from ood.errors import UserError
from ood.paths import BOOK, NOTEBOOKS
from ood.runs import interactive
from ood.settings import Settings

CELLS = nbformat.read(NOTEBOOKS / "simulation.ipynb", 4).cells
IMPORTS, PARAMETERS, START = (cell.source for cell in CELLS[1:4])


@pytest.fixture
def run_cells(monkeypatch):
    shell = InteractiveShell(user_module=type(interactive)("cells"))
    monkeypatch.setattr(interactive, "get_ipython", lambda: shell)

    def run_in_shell(*sources, cell_id=None):
        for source in sources:
            shell.run_cell(source, store_history=True, cell_id=cell_id).raise_error()
        return shell.user_ns

    run_in_shell(IMPORTS)
    yield run_in_shell
    interactive._resources.close()


def test_profile_sets_only_the_parameters_that_are_neither_injected_nor_edited(run_cells):
    injected = '# Parameters\nprofile = "study"\nn_train = 200\nseeds = "3-4"'  # 200 is the default
    values = run_cells(PARAMETERS.replace("= 6.0", "= 7.0"), injected, START)
    assert [values[name] for name in ("focus", "n_train", "seeds", "radius")] == [1000, 200, [3, 4], 7]
    assert Settings.current().profile == ""

    assert run_cells(PARAMETERS + '\nprofile = "study"', START)["n_train"] == 1000
    assert Settings.current().profile == "study"
    with pytest.raises(UserError, match="Did you mean 'study'"):
        run_cells(PARAMETERS, 'profile = "stduy"', START)


def test_papermill_command_of_the_manual_sets_the_profile_and_the_output_directory(run_cells):
    (line,) = re.findall(r"^papermill (.*)", (BOOK / "runs.md").read_text(), re.MULTILINE)
    shutil.copytree(NOTEBOOKS, "notebooks")
    assert CliRunner().invoke(papermill, f"{line} --prepare-only").exit_code == 0
    values = run_cells(
        *(cell.source for cell in nbformat.read("study.ipynb", 4).cells[2:5]), CELLS[-1].source
    )
    assert (values["n_train"], values["seeds"]) == (1000, [0])
    assert yaml.safe_load(Path("runs/one-seed/parameters.yml").read_text())["n_train"] == 1000


def test_last_cell_writes_the_run_and_a_repeated_cell_replaces_its_own_output(run_cells):
    run_cells(PARAMETERS, 'output_directory = "out"\nradius = 2', START)
    for x in (1, 2):
        cell = (
            f"report.table(sweep(lambda x: {{'results': {{'y': [x]}}}}, grid(x={x}))['results'], name='mine')"
        )
        run_cells(cell, cell_id="same")
    assert not Path("out").exists()
    run_cells(CELLS[-1].source)
    assert pd.read_csv("out/results.csv").y.tolist() == [2]
    assert sorted(path.name for path in Path("out/tables").iterdir()) == ["mine.csv", "mine.tex"]
    assert yaml.safe_load(Path("out/parameters.yml").read_text())["radius"] == 2

    Path("out/results.csv").write_text("edited")
    with pytest.raises(UserError, match="was changed after it was written"):
        run_cells(START)
