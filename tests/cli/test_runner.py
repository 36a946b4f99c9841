"""`ood run` and `ood list`, on small notebooks of the tests' own."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import psutil
import pytest
from conftest import OOD, ood, write_notebook

from ood.cli import main
from ood.cli.added_runs import read_added_runs


def read_outputs(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*") if path.is_file()}


@pytest.fixture
def run_command(monkeypatch):
    """Run the command in this process, and return its error message, or None if it succeeds."""

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["ood", *map(str, arguments)])
        try:
            main.main()
        except SystemExit as error:
            assert "\n" not in error.code
            return error.code
        return None

    # Only `main` gets the stand-in: a test needs the real `signal.signal` to reset SIGINT in a subprocess.
    monkeypatch.setattr(main, "signal", Mock())
    return run_main


def test_help_and_list_import_no_heavy_library():
    code = (
        "import sys; from ood.cli.main import main\n"
        "def print_loaded(*names): print('loaded', sorted({'torch', 'timm', *names} & set(sys.modules)))\n"
        "sys.argv[1:] = ['--help']; main(); print_loaded('numpy', 'pydantic')\n"
        "sys.argv[1:] = ['list']; main(); print_loaded('pandas', 'papermill')\n"
        "from ood.sweep import grid, records, sweep; records.read_records('simulation', 'study'); print_loaded()"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert [line for line in output.splitlines() if line.startswith("loaded")] == ["loaded []"] * 3
    assert all(text in output for text in ["Usage: ood", "autoencoder", "bottlenecks", "study", "2 cores"])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("run autoencoder -p digit 3", "Did you mean 'digits'?"),
        ("run autoencoder -p digits 10", "has no class 10"),
        ("run autoencoder -p digits 1 -p digits 2", "given twice"),
        ("run autoencoder --profile stduy", "Did you mean 'study'?"),
        ("run autoencoder --jobs 0", "--jobs"),
        ("run autoencoder -f absent.yml", "absent.yml"),
        ("run autoencoder --record -p digits 3", "only a part of the profile"),
        ("run autoencoder --record -p max_epochs 1", "only a part of the profile"),
        ("run layer_ensembles --record -p unknown mnist5k:4-6", "only a part of the profile"),
        ("run last_layer -p unknown =SUM(A1)", "start a path with"),
        ("run last_layer -p poolings gap,gep", "'gep'"),
        ("run autoencodr", "Did you mean 'autoencoder'?"),
        ("run absent.ipynb", "absent.ipynb"),
        ("compare simulation:study", "two runs or more"),
        ("compare simulation:study absent", "absent has no results.csv"),
        ("compare simulation:study simulation:quick", "no records under the profile quick"),
        ("compare simulation:study simulation:study --metric auc", "Did you mean 'auroc'?"),
        ("book --profile fast", "Unknown profile"),
        ("book --with .", "one `ood run`"),
    ],
)
def test_invalid_request_is_one_line_and_writes_nothing(run_command, arguments, message):
    assert message in run_command(*arguments.split())
    assert not list(Path().iterdir())


def test_typed_values_reach_the_kernel_and_text_stays_text():
    parameters = "sizes = [1]\nflag = True\nrate = 0.5\nnote = ''"
    notebook = write_notebook(
        "own.ipynb", parameters, "open('seen', 'w').write(repr([sizes, flag, rate, note]))"
    )
    Path("p.yml").write_text("rate: 1e-3\nflag: true")
    note = "\"<img src=x>'\n`id`"
    process = ood(
        "run", notebook, "-f", "p.yml", "-p", "sizes", "[8,", "32]", "-p", "flag", "false", "-p", "note", note
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert Path("seen").read_text() == repr([[8, 32], False, 0.001, note])
    assert "<img src=x>" not in Path("runs/own/own.html").read_text()


def test_unusual_paths_sibling_imports_and_settings_work(run_command, monkeypatch, tmp_path):
    temporary_directory = tmp_path / ("t" * 98)
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    monkeypatch.setattr(tempfile, "tempdir", None)
    Path("sub {y}").mkdir()
    Path("sub {y}/helper.py").write_text("VALUE = 42")
    Path("random.py").write_text("raise ImportError('This must not shadow the standard library.')")
    body = (
        "import os, helper\nfrom ood.settings import Settings\n"
        "print(helper.VALUE, Settings.current().device, 'OOD_RUN' in os.environ, file=open('seen', 'w'), flush=True)"
    )
    notebook = write_notebook("sub {y}/my.ipynb", "a = 1", body)
    assert run_command("run", notebook, "--out", "[x]/out{x}", "--device", "cpu") is None
    assert Path("seen").read_text() == "42 cpu False\n"
    assert sorted(read_outputs("[x]/out{x}")) == ["citations.bib", "my.html", "my.ipynb", "parameters.yml"]

    Path("other").mkdir()
    message = run_command("run", write_notebook("other/my.ipynb", "a = 1"), "--out", "[x]/out{x}")
    assert "is the output of `ood run ../../sub {y}/my.ipynb`" in message


def test_notebook_is_never_its_own_output(run_command):
    before = Path(write_notebook("own.ipynb", "a = 1")).read_bytes()
    assert "would overwrite" in run_command("run", "own.ipynb", "--out", ".")
    assert Path("own.ipynb").read_bytes() == before


@pytest.mark.parametrize(
    "name", ["results.csv", "simulation.ipynb", "simulation.html", "simulation.failed.ipynb"]
)
def test_own_file_in_the_output_directory_is_refused_before_any_work(run_command, name):
    Path(name).write_text("mine")
    assert f"Refusing to overwrite {name}" in run_command("run", "simulation", "--out", ".")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "mine")]


def test_legacy_run_is_backed_up(run_command):
    Path("runs/own").mkdir(parents=True)
    metadata = {"papermill": {"output_path": "/home/runs/own/.running-k3x/own.ipynb"}}
    Path("runs/own/own.ipynb").write_text(json.dumps({"cells": [], "metadata": metadata}))
    Path("runs/own/own.html").write_text("page")
    Path("runs/own/results.csv").write_text("perhaps edited")
    before = read_outputs("runs/own")
    assert run_command("run", write_notebook("own.ipynb", "a = 1")) is None
    assert read_outputs("runs/own/backup-1") == before
    assert sorted(read_outputs("runs/own")) == ["citations.bib", "own.html", "own.ipynb", "parameters.yml"]


@pytest.mark.parametrize("source", ["import sys; sys.exit()", "exit(0)"])
def test_exit_in_a_cell_is_a_failure(run_command, source):
    message = run_command("run", write_notebook("own.ipynb", "", source, "print('not reached')"))
    assert "Cell 1 failed" in message and "SystemExit" in message
    assert list(read_outputs("runs/own")) == ["own.failed.ipynb"]


def test_failure_and_interrupt_leave_the_earlier_output_unchanged(run_command):
    body = (
        "import os, pathlib, time\n"
        "if mode == 'fail': 1 / 0\n"
        "if mode == 'die': os._exit(1)\n"
        "if mode == 'hang': pathlib.Path('started').touch(); time.sleep(120)"
    )
    command = ["run", write_notebook("own.ipynb", "mode = 'pass'", body), "--out", "out", "-p", "mode"]
    assert run_command(*command, "pass") is None
    before = read_outputs("out")

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        with subprocess.Popen(
            [OOD, *command, "hang"],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(
                signal.SIGINT, signal.SIG_DFL
            ),  # a background job ignores SIGINT
        ) as process:
            while not Path("started").exists() and process.poll() is None:
                time.sleep(0.05)
            kernel = psutil.Process(process.pid).children()
            process.send_signal(signal_number)
            message = process.communicate(timeout=60)[1].strip()
        assert process.returncode == 130 and message.startswith("Interrupted") and "\n" not in message
        assert kernel and not psutil.wait_procs(kernel, timeout=10)[1]
        assert read_outputs("out") == before
        Path("started").unlink()

    assert "kernel died" in run_command(*command, "die") and read_outputs("out") == before

    assert "ZeroDivisionError" in run_command(*command, "fail")
    after = read_outputs("out")
    assert b"ZeroDivisionError" in after.pop("own.failed.ipynb") and after == before

    assert run_command(*command, "pass") is None and read_outputs("out").keys() == before.keys()


def test_sweeps_of_a_notebook_use_workers_and_share_one_results_file():
    definition = (
        "import os, pandas as pd\n"
        "from ood.sweep import grid, sweep\n"
        "def scale(x): return {'results': pd.DataFrame({'y': [factor * x], 'is_kernel': os.getpid() == kernel})}\n"
        "kernel = os.getpid()\n"
        "tables = sweep(scale, grid(x=[1, 2]))"
    )
    notebook = write_notebook("own.ipynb", "factor = 1", definition, "%%capture\nsweep(scale, grid(x=3))")
    process = ood("run", notebook, "-p", "factor", 3, "--jobs", 2)
    results = pd.read_csv("runs/own/results.csv")
    assert results.y.tolist() == [3, 6, 9] and not results.is_kernel[:2].any()
    assert "2/2" in process.stderr and "Warning" not in process.stderr
    assert "2/2" not in Path("runs/own/own.ipynb").read_text()
    assert pd.read_csv("runs/own/jobs.csv").x.tolist() == [1, 2, 3]


def test_runs_with_other_parameters_are_kept_and_the_parameter_file_repeats_a_run(run_command):
    parameters = "rate = 0.5\nnote = 'a'\nlimit = None\nsizes = [1]"
    body = "open('seen', 'w').write(repr([rate, note, limit, sizes]))"
    notebook = write_notebook("own.ipynb", parameters, body)
    assert (
        run_command("run", notebook, "-p", "rate", "1e-5", "-p", "note", "no: #1", "-p", "sizes", "2-3")
        is None
    )
    (first,) = Path("runs").glob("own-rate-1e-05-note-no-1-sizes-2-3-*")
    first_outputs = read_outputs(first)
    assert first_outputs == read_outputs("runs/own")

    assert run_command("run", notebook) is None
    (second,) = Path("runs").glob("own-defaults-*")
    assert read_outputs(first) == first_outputs != read_outputs(second) == read_outputs("runs/own")
    titles = [page.cells[0].source.replace("\\", "") for page in read_added_runs([first, second])]
    assert titles[0] == "# Your run of own: rate = 1e-05; note = no: #1; sizes = 2,3"
    assert titles[1] == "# Your run of own: rate = 0.5; note = a; sizes = 1"
    assert read_added_runs([second])[0].cells[0].source.endswith("the defaults")

    assert run_command("run", notebook, "-f", first / "parameters.yml") is None
    assert Path("seen").read_text() == repr([1e-5, "no: #1", None, [2, 3]])
    assert len(list(Path("runs").iterdir())) == 3
