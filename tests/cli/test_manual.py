"""The examples in the manual, read from its pages."""

import math
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import timm
import torch
import yaml
from click.testing import CliRunner
from conftest import save_photographs, save_set, write_notebook
from IPython.display import DisplayHandle
from PIL import Image
from sklearn.datasets import load_wine

import ood.chapters
import ood.experiments
from ood import data, report
from ood.cli import main, runner
from ood.experiments.image_sets import load_image_sets
from ood.experiments.your_model import run_your_model
from ood.models.backbone import Backbone
from ood.models.cifar_resnet import CifarResNet
from ood.models.features import embed
from ood.parameters import convert_parameters
from ood.paths import BOOK


def read_blocks(page):
    """Return the language and the text of each code block of `page`."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (BOOK / page).read_text(), re.MULTILINE | re.DOTALL)


def run_command(line, exit_codes=(0,)):
    result = CliRunner().invoke(main.ood, shlex.split(line, comments=True)[1:], catch_exceptions=False)
    assert result.exit_code in exit_codes, (line, result.output)


def read_parameters(run):
    return yaml.safe_load(Path(run, "parameters.yml").read_text())


def run_page(page, exit_codes=(0,), **namespace):
    """Run the Python and shell blocks of `page` in order, and return the variables."""
    for language, text in read_blocks(page):
        assert language in ("python", "bash", "text")
        if language == "python":
            exec(text, namespace)
        elif language == "bash":
            for line in text.replace("\\\n", " ").splitlines():
                run_command(line, exit_codes)
    return namespace


def list_inline_commands(page):
    return re.findall(r"`(ood \w+ [^`-][^`]* [^`]+)`", (BOOK / page).read_text())


@pytest.fixture
def replace_timm_models(monkeypatch):
    """Every name gives a small model with random weights, so nothing is downloaded."""
    create_model = timm.create_model

    def create_small_model(name, pretrained=False, **options):
        torch.manual_seed(0)
        return create_model("test_vit" if "vit" in name else "test_resnet", **options)

    monkeypatch.setattr(timm, "create_model", create_small_model)


@pytest.fixture
def make_images(rng):
    return lambda count, side=8: rng.integers(0, 256, (count, side, side, 3), np.uint8)


@pytest.fixture(autouse=True)
def stub_book(monkeypatch):
    """`test_site.py` builds the real one."""
    monkeypatch.setattr(main, "build_book", lambda out, profile, runs: out)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_own_scorer_runs_twice_and_its_comparison_compiles(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # workers would take longer to start than the jobs take
    for language, text in read_blocks("runs.md"):
        if name := re.match(r"[#%] (\w+\.\w+)\n", text):
            Path(name[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        elif text.startswith("ood "):
            for line in text.splitlines():
                run_command(line)
        elif text.startswith("pdflatex") and shutil.which("pdflatex"):
            subprocess.run(text, shell=True, check=True, stdin=subprocess.DEVNULL)
            assert "undefined" not in Path("page.log").read_text()

    table = pd.read_csv("runs/comparison/auroc.csv").query("method == 'nearest_mean'")
    assert len(table) == 2 and ((table.low < table.difference) & (table.difference < table.high)).all()
    for name in ("paper-figure", "estimators", "side-studies", "shapes"):
        assert "nearest_mean" in Path(f"runs/many/figures/{name}.svg").read_text()
    assert pd.read_csv("runs/many/results.csv").job.nunique() == 5
    outputs = [
        each
        for cell in nbformat.read("runs/many/simulation.ipynb", 4).cells
        for each in cell.get("outputs", [])
    ]
    text = "\n".join(
        output.get("data", {}).get("text/markdown", output.get("text", "")) for output in outputs
    )
    assert (
        "| uneven |" in text and text.count(">not tested<") == 2 and not re.search(r"\bnan\b|Warning", text)
    )
    links = re.findall(r'href="((?:figures|tables)/[^"]+)"', Path("runs/many/simulation.html").read_text())
    assert sorted(links) == sorted(path.as_posix()[10:] for path in Path("runs/many").glob("[ft]*/*"))


@pytest.fixture
def stub_notebooks(monkeypatch):
    """`ood run` checks its parameters and writes them, but starts no kernel: some examples would take hours."""
    monkeypatch.setattr(runner, "load_or_execute_notebook", lambda *arguments: nbformat.v4.new_notebook())
    monkeypatch.setattr(runner, "render_html", lambda *arguments: "")


@pytest.mark.usefixtures("stub_notebooks")
def test_commands_on_the_first_page_are_accepted():
    Path("changes.yml").write_text("max_epochs: 5")
    for line in (line for _, text in read_blocks("manual.md") for line in text.splitlines()):
        if line.startswith("ood "):
            run_command(line)
    parameters = read_parameters("runs/eight")
    assert (parameters["dataset"], parameters["digits"], parameters["max_epochs"]) == ("mnist", [8], 5)


@pytest.mark.usefixtures("stub_notebooks")
def test_scorer_experiment_and_chapter_of_the_page_on_extending(monkeypatch, export_directory):
    blocks = read_blocks("extending.md")
    scorer, experiment, *modules, imports, parameters, body = (
        text for language, text in blocks if language == "python"
    )
    exec(scorer, namespace := {"__name__": "__main__"})
    assert namespace["auroc"] > 0.9
    exec(experiment, namespace)
    assert namespace["results"].square.tolist() == [1, 4, 9]

    monkeypatch.setattr(ood, "IMPORTED_AT", math.inf)  # these modules are written after Python started
    monkeypatch.setattr(report, "reserve_answer", DisplayHandle)  # outside a kernel, `display` returns none
    Path("neighbours").mkdir()
    names = ["neighbours/__init__.py", "neighbour_count.py", "neighbours/claims.py", "neighbours/figures.py"]
    for name, text in zip(names, ["", *modules], strict=True):
        Path(name).write_text(text)
    for package in (ood.experiments, ood.chapters):
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(Path.cwd())])
    exec(imports + parameters + body, namespace := {})
    assert len(namespace["results"]) == 6 and (export_directory / "figures/auroc-by-k.pdf").exists()
    for profile in yaml.safe_load(dict(blocks)["yaml"])["neighbour_count"].values():
        assert convert_parameters(profile["values"], namespace["__annotations__"]) == profile["values"]

    Path("profiles.yml").write_text(dict(blocks)["yaml"])
    notebook = nbformat.read(write_notebook("neighbour_count.ipynb", parameters, imports, body), 4)
    notebook.metadata["ood"] = {"chapter": "neighbour_count"}
    nbformat.write(notebook, "neighbour_count.ipynb")
    monkeypatch.setattr("ood.runs.notebook.NOTEBOOKS", Path.cwd())
    monkeypatch.setattr(runner, "NOTEBOOKS", Path.cwd())
    monkeypatch.setattr(runner, "get_current_commit", lambda: "0000000")
    for line in dict(blocks)["bash"].splitlines():
        run_command(line)
    assert read_parameters("runs/neighbour_count")["digits"] == list(range(10))


@pytest.mark.usefixtures("replace_timm_models")
def test_library_page_examples_run(rng, make_images):
    X_train, X_known, X_unknown = rng.normal([[[0]], [[0]], [[9]]], size=(3, 200, 4))
    arrays = {"X_train": X_train, "X_known": X_known, "X_unknown": X_unknown, "X_new": X_unknown}
    images = {
        "train_images": make_images(22),
        "held_out_images": make_images(3),
        "new_images": make_images(2),
    }
    variables = run_page("library.md", **arrays, **images)
    assert variables["is_outlier"].all()
    assert variables["scores"].shape == (2,) and np.isfinite(variables["scores"]).all()


@pytest.mark.usefixtures("replace_timm_models")
def test_cache_page_examples_run(make_images):
    network, images = Backbone(timm.create_model("resnet")), make_images(2, 32)
    variables = run_page("cache.md", embed=embed, network=network, images=images)
    np.testing.assert_array_equal(variables["logits"], embed(network, images)[1])


@pytest.mark.usefixtures("stub_notebooks")
def test_datasets_page_examples_run(make_images):
    labels, train_images = np.arange(12) % 2, make_images(12)
    arrays = {"train_images": train_images, "test_images": make_images(12)}
    variables = run_page("datasets.md", **arrays, train_labels=labels, test_labels=labels)
    np.testing.assert_array_equal(data.load("parts", "train").images, train_images)
    assert variables["x"].shape == (128, 1, 36, 36) and variables["y"].shape == (128, 2)
    (command,) = list_inline_commands("datasets.md")
    run_command(command)

    save_photographs("shop/train", ["cups", "plates"], 25)
    save_photographs("shop/val", ["cups", "plates"], 6, seed=1)
    save_photographs("oddities/any", ["depth"], 12, seed=2)
    assert load_image_sets("shop", ["oddities"], 32, n_tune=2).classes == ["cups", "plates"]


@pytest.mark.usefixtures("stub_notebooks", "replace_timm_models")
def test_evaluation_page_examples_run(make_images, capsys):
    save_set("cifar10", ["train"], images=make_images(44), labels=np.arange(44) % 2)
    for name in ("cifar10", "cifar100", "svhn"):
        save_set(name, ["test"], images=make_images(4), labels=np.arange(4) % 2)
    torch.manual_seed(0)
    torch.save({"state_dict": torch.nn.DataParallel(CifarResNet()).state_dict()}, "resnet56.th")
    Path("my_scorers.py").write_text("SCORERS = {'first': lambda features: features[:, 0]}")
    run_page("evaluation.md")
    assert len(re.findall(r"^norm +\d", capsys.readouterr().out, re.MULTILINE)) == 2

    benchmark = run_your_model(**read_parameters("runs/your_model"))
    assert benchmark.result.metrics.query("method == 'first'").unknown.tolist() == ["cifar100", "svhn"]


@pytest.mark.usefixtures("stub_notebooks")
def test_screening_page_examples_run():
    images, labels = data.load("mnist5k", "train")
    zeros, sevens = (images[labels == digit][..., 0] for digit in (0, 7))
    for name, selected in {"normal": zeros[:110], "today": sevens[:18], "good": zeros[110:115]}.items():
        Path("photos", name).mkdir(parents=True)
        for index, image in enumerate(selected):
            Image.fromarray(image).save(f"photos/{name}/{index}.jpg", quality=95)
    wine, classes = load_wine(return_X_y=True, as_frame=True)
    wine[classes == 1].to_csv("normal.csv", index=False)
    wine[classes == 2].to_csv("today.csv", index=False)

    variables = run_page("screening.md", exit_codes=(0, 3))
    assert variables["anomaly_map"].shape == (28, 28) and variables["table"].flagged.mean() > 0.5
    assert pd.read_csv("report/results.csv").flagged.sum() == variables["table"].flagged.sum()

    shutil.rmtree("report")
    commands = list_inline_commands("screening.md")
    assert len(commands) >= 5
    for command in commands:
        command = command.replace("DIR", "photos/good", 1)
        run_command(re.sub(r"DIR|PATH(\.\.\.)?", "photos/today", command), exit_codes=(0, 3))
