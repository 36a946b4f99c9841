"""A cached page is reused only while every input is unchanged."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

import nbformat
import numpy as np
import pytest
from conftest import save_photographs, save_set, write_notebook
from safetensors.numpy import save_file

from ood.cli import execution, page_cache
from ood.cli.tracing import UNTRACEABLE, find_changed_path, observe_path
from ood.paths import PACKAGE, get_cache_directory
from ood.runs.notebook import open_notebook
from ood.runs.outputs import OutputDirectory
from ood.settings import Settings

TRACED_PREAMBLE = """
import sys
from ood.cli.tracing import InputTracer
sys.path[0:1] = [__import__("os").getcwd(), sys.argv[1]]
InputTracer("log", [sys.argv[2]]).install_hooks()
"""
READER = """
import importlib.metadata, pathlib, sys, tempfile, installed
sys.path.append(""), list(importlib.metadata.distributions())
from safetensors.numpy import load_file
from ood import data
from ood.data.selection import select_all_images
data.load("own", "train"), load_file("weights.safetensors")
select_all_images("photographs", "test").images[:].__array__()
pathlib.Path("record.csv").read_text(), pathlib.Path("absent.csv").exists()
pathlib.Path("ignored/figure.svg").write_text("exported")
with tempfile.TemporaryDirectory() as directory:
    pathlib.Path(directory, "scratch").write_text("x")
    [path.read_text() for path in pathlib.Path(directory).iterdir()]
"""


def trace_script(script):
    """Return the observations of a process that runs `script`."""
    for name in ("site-packages", "ignored"):
        Path(name).mkdir(exist_ok=True)
    arguments = [Path(name).absolute() for name in ("site-packages", "ignored")]
    Path("log").unlink(missing_ok=True)
    subprocess.run([sys.executable, "-c", TRACED_PREAMBLE + script, *arguments], check=True)
    return [tuple(json.loads(line)) for line in Path("log").read_text().splitlines()]


def overwrite_file(name):
    """Change one byte, and restore the size and the modification time."""
    status, content = Path(name).stat(), Path(name).read_bytes()
    Path(name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))


def retarget_link():
    Path("photographs").unlink()
    Path("photographs").symlink_to("second")


def test_tracer_detects_an_edit_of_each_kind_of_input():
    save_set("own", images=np.zeros((2, 3, 3)), labels=[0, 1])
    for name in ("first", "second"):
        save_photographs(name, ["cups"], 2)
    Path("photographs").symlink_to("first")
    save_file({"weight": np.ones(3)}, "weights.safetensors")
    Path("record.csv").write_text("0.9")
    Path("site-packages/installed-1.0.dist-info").mkdir(parents=True)
    Path("site-packages/installed.py").write_text("VERSION = 1")
    observations = trace_script(READER)
    assert observe_path("file", PACKAGE / "data/datasets.py") in observations
    assert observe_path("file", PACKAGE / "paths.py") in observations  # imported before tracing began

    Path("notes.txt").touch()
    overwrite_file("second/cups/0.JPEG")
    assert find_changed_path(observations) is None

    edits = {
        "data/own-train.npz": overwrite_file,
        "first/cups/0.JPEG": overwrite_file,
        "first/cups/1.JPEG": os.remove,
        "first/mugs": os.mkdir,
        "weights.safetensors": overwrite_file,
        "record.csv": overwrite_file,
        "absent.csv": lambda name: Path(name).touch(),
        "site-packages/installed.py": overwrite_file,
        "site-packages/installed-2.0.dist-info": os.mkdir,
        "numpy.py": lambda name: Path(name).touch(),  # which would shadow the library
        "photographs": lambda name: retarget_link(),
    }
    for name, edit in edits.items():
        edit(name)
        assert find_changed_path(observations) is not None, name
        observations = [observe_path(probe, path) for probe, path, _ in observations]


def test_side_effects_user_code_and_network_access_are_never_reused():
    assert find_changed_path(trace_script("open('output', 'w').close()")) == str(Path("output").absolute())
    Path("mine.py").touch()
    assert UNTRACEABLE in trace_script("import mine")
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = f"import socket; socket.create_connection({server.getsockname()}).close()"
        assert UNTRACEABLE in trace_script(script)
    assert find_changed_path([UNTRACEABLE]) is not None


@pytest.fixture
def run_page(monkeypatch, tmp_path):
    """Return a function that runs the chapter `own.ipynb`, and returns its page and its exported files."""
    monkeypatch.setattr(execution, "NOTEBOOKS", tmp_path)
    write_notebook("own.ipynb", "k = 1")
    edit_notebook(lambda cells: cells.append(nbformat.v4.new_markdown_cell("Prose")))

    def run_notebook(k=1, **settings):
        exports = Path(mkdtemp(dir=tmp_path))
        page = execution.load_or_execute_notebook(
            open_notebook("own.ipynb"),
            {"k": k},
            replace(Settings(**settings), export_directory=str(exports)),
            OutputDirectory(tmp_path / "out", "test"),
        )
        return page, {path.name: path.read_text() for path in exports.glob("[!.]*")}

    return run_notebook


@pytest.fixture
def get_execution_number(run_page, monkeypatch):
    """Stub the kernel, and return a function that tells which execution a run's page comes from."""
    numbers = count(1)

    def execute_notebook(notebook, values, settings, outputs, environment, input_log=""):
        if input_log:
            Path(input_log).touch()
        return nbformat.from_dict(nbformat.read(notebook.path, 4) | {"metadata": {"number": next(numbers)}})

    monkeypatch.setattr(execution, "execute_notebook", execute_notebook)
    return lambda **options: run_page(**options)[0].metadata.number


def edit_notebook(edit):
    notebook = nbformat.read("own.ipynb", 4)
    edit(notebook.cells)
    nbformat.write(notebook, "own.ipynb")


def test_page_and_exports_are_reused_with_new_prose_until_a_file_changes(run_page):
    source = (
        "import os, pathlib\nfrom ood.settings import Settings\n"
        "text = pathlib.Path('record.csv').read_text()\n"
        "pathlib.Path(Settings.current().export_directory, 'table.csv').write_text(text)\nprint(os.getpid())"
    )
    edit_notebook(lambda cells: cells.append(nbformat.v4.new_code_cell(source)))
    Path("record.csv").write_text("0.9")
    first, files = run_page()
    assert files == {"table.csv": "0.9"}

    edit_notebook(lambda cells: cells[1].update(source="New\nprose"))
    first.cells[2].source = "New\nprose"  # after the injected parameters
    assert run_page() == (first, files)

    overwrite_file("record.csv")
    assert run_page()[1] == {"table.csv": "0.8"}


def test_key_covers_code_parameters_settings_environment_and_machine(get_execution_number, monkeypatch):
    assert [get_execution_number(k=k) for k in (1, 1.0, 1, 1.0)] == [1, 2, 1, 2]
    assert [get_execution_number(device="cpu"), get_execution_number(mode="read")] == [3, 4]
    monkeypatch.setenv("TERM_SESSION_ID", "another terminal")
    assert get_execution_number() == 1
    edits = [
        lambda: edit_notebook(lambda cells: cells[0].update(source="k = 2")),
        lambda: edit_notebook(lambda cells: cells[1].metadata.update(tags=["remove-cell"])),
        lambda: edit_notebook(lambda cells: cells.reverse()),
        lambda: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7"),
        lambda: monkeypatch.setenv("OOD_DATA", "elsewhere"),
        lambda: monkeypatch.setattr(page_cache.platform, "node", lambda: "another host"),
        lambda: monkeypatch.setattr(page_cache.psutil, "boot_time", lambda: 0),
        lambda: monkeypatch.setattr(sys, "version", "4.0"),
    ]
    for expected, edit in enumerate(edits, 5):
        edit()
        assert [get_execution_number(), get_execution_number()] == [expected, expected]


def test_recordings_cluster_runs_and_users_notebooks_always_execute(get_execution_number, monkeypatch):
    runs = [{"mode": "record"}, {"scheduler": "address"}] * 2
    assert [get_execution_number(**settings) for settings in runs] == [1, 2, 3, 4]
    monkeypatch.setattr(execution, "NOTEBOOKS", Path("elsewhere"))
    assert [get_execution_number(), get_execution_number()] == [5, 6]


def test_damaged_entry_is_executed_again(get_execution_number):
    get_execution_number()
    (path,) = get_cache_directory().glob("pages/*")
    for expected, damage in enumerate([lambda x: x[:-30], lambda x: x.replace(b"k = 1", b"k = 7")], 2):
        path.write_bytes(damage(path.read_bytes()))
        assert [get_execution_number(), get_execution_number()] == [expected, expected]


def test_unusable_cache_does_not_stop_a_run(get_execution_number):
    get_cache_directory().write_text("a file")
    assert [get_execution_number(), get_execution_number()] == [1, 2]
