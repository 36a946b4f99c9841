"""The real chapters, from end to end."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import timm
from conftest import ood, save_photographs, save_set, write_notebook

from ood.paths import BOOK, NOTEBOOKS, PACKAGE, get_cache_directory


def read_prose(notebook):
    outputs = [output for cell in nbformat.read(notebook, 4).cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
    return "\n".join(output.get("data", {}).get("text/markdown", "") for output in outputs)


def run_chapter(name, changes, *options):
    """Run a chapter, without workers, which would each import PyTorch. Its page must then be in the cache."""
    pairs = [word for pair in changes.items() for word in ("-p", *pair)]
    process = ood("run", name, "--jobs", 1, *pairs, *options)
    assert process.returncode == 0, process.stderr
    assert any(get_cache_directory().glob("pages/*"))


def read_files(directory):
    paths = filter(Path.is_file, Path(directory).rglob("[!.]*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_autoencoder_chapter_reports_its_results_and_is_reused():
    changes = {"digits": "[3]", "bottlenecks": "[8,32]"}
    run_chapter("autoencoder", changes)
    first = pd.read_csv("runs/autoencoder/results.csv").set_index(["digit", "bottleneck", "method"])
    assert first.index.is_unique and set(first.index.droplevel("method")) == {(3, 8), (3, 32)}
    assert first.auroc[3, 32, "hybrid"] > 0.8
    text = read_prose("runs/autoencoder/autoencoder.ipynb")
    hybrid = first.xs("hybrid", level="method")
    assert (
        f"**{hybrid.auroc[hybrid.validation_auroc.idxmax()]:.3f}**" in text
        and text.count(">not tested<") == 4
    )
    assert "Your own parameters" in text and not re.search(r"\bnan\b", text)
    assert not re.search(
        r'(src|href)="http[^"]*\.(js|css)', Path("runs/autoencoder/autoencoder.html").read_text()
    )

    run_chapter("autoencoder", changes, "--out", "again")
    assert read_files("again") == read_files("runs/autoencoder")  # down to the time when each cell ran


def test_edit_of_the_package_invalidates_the_page_and_the_jobs():
    shutil.copytree(PACKAGE, "copy/ood")
    shutil.copytree(BOOK, "copy/book", ignore=shutil.ignore_patterns("results", "published"))
    Path("copy/notebooks").mkdir()
    shutil.copy(NOTEBOOKS / "profiles.yml", "copy/notebooks")
    cell = (
        "from ood.sweep import sweep\n"
        "def read_factor():\n"
        "    from ood.models.toy import FACTOR\n"
        "    return {'results': {'factor': [FACTOR]}}\n"
        "sweep(read_factor, [{}])"
    )
    write_notebook("copy/notebooks/toy.ipynb", "a = 1", cell)
    for factor in (2, 30):
        Path("copy/ood/models/toy.py").write_text(f"FACTOR = {factor}")
        process = ood("run", "toy", env=os.environ | {"PYTHONPATH": str(Path("copy").resolve())})
        assert process.returncode == 0, process.stderr
        assert pd.read_csv("runs/toy/results.csv").factor.tolist() == [factor]
        assert len(list(get_cache_directory().glob("pages/*"))) == 1


def test_plain_papermill_runs_every_side_study_on_a_users_own_images():
    labels = np.arange(240) % 3 * 10
    save_set(
        "own",
        images=np.random.default_rng(0).integers(0, 200, (240, 9, 9)) + labels[:, None, None],
        labels=labels,
    )
    typed = {"dataset": "own", "digits": "20,10", "bottlenecks": "4", "focus": "4", "seeds": "[0,1]"}
    typed |= {
        "max_epochs": "2",
        "with_dense": "true",
        "long_digits": "10",
        "long_epochs": "3",
        "extra_seeds": "2",
        "profile": "quick",
        "output_directory": "run",
    }
    options = [word for name, value in typed.items() for word in ("-p", name, value)]
    subprocess.run(
        [sys.executable, "-m", "papermill", NOTEBOOKS / "autoencoder.ipynb", "out.ipynb", *options],
        check=True,
    )
    jobs = pd.read_csv("run/results.csv", dtype=str).job
    assert {path.stem for path in Path("run/scores").iterdir()} == set(jobs) and any(
        Path("run/figures").iterdir()
    )
    text = read_prose("out.ipynb")
    assert "of 2 settings" in text and "One dot for each seed" in text and "trained for 3 epochs" in text
    assert "in the paper's tables" not in text and not re.search(r"\bnan\b", text)


def save_image_sets(known, unknown):
    for seed, directory in enumerate([f"{known}/train", f"{known}/val", unknown]):
        save_photographs(directory, ["cups", "mugs"], 25, seed)


def test_layer_ensembles_runs_on_image_directories_with_one_unknown_set():
    save_image_sets("my shop", "odd (2)")
    changes = {"known": "./my shop", "unknown": "odd (2)", "n_tune": 20, "epochs": 1, "narrow_seeds": "1,2"}
    run_chapter("layer_ensembles", changes)
    results = pd.read_csv("runs/layer_ensembles/results.csv")
    assert set(results.tuned_on) == {"target", "none"} and set(results.width) == {8, 2}
    assert not results.duplicated(["seed", "unknown", "method", "tuned_on"]).any()
    text = read_prose("runs/layer_ensembles/layer_ensembles.ipynb")
    assert "50 images of `./my shop`" in text and text.count(">not tested<") == 7
    assert not re.search(r"\bnan\b", text)


def test_last_layer_runs_a_timm_model_from_a_directory():
    save_image_sets("shop", "odd")
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), "weights", safe_serialization=True)
    changes = {"known": "shop", "unknown": "odd", "backbones": "local-dir:weights", "size": 32}
    changes |= {"poolings": "gem", "n_tune": 20, "splits": 1}
    run_chapter("last_layer", changes)
    results = pd.read_csv("runs/last_layer/results.csv")
    assert set(results.query("method == 'slof_d'").pooling) == {"gem"}
    text = read_prose("runs/last_layer/last_layer.ipynb")
    assert text.count(">not tested<") == 4 and not re.search(r"\bnan\b", text)


def test_capsule_chapters_run_on_one_network_and_one_injection():
    small = {"pre_steps": 4, "post_steps": 2, "warmup": 2, "n_test": 20, "memo_width": 8, "held_out": 0}
    runs = {
        "capsule_transfer": {"architectures": "memo", "injections": 1, "memo_rate": 0.0002},
        "capsule_controls": {"variants": "memo_dense", "one_seed": "cnn_mismatched"},
    }
    for name, changes in runs.items():
        run_chapter(name, small | changes)
        results = pd.read_csv(f"runs/{name}/results.csv")
        assert {"pre_accuracy", "peak_accuracy", "steps_to_recover", "steps_to_learn"} <= set(results)
        assert set(results.rate) == {changes.get("memo_rate", 0.001)}
        text = read_prose(f"runs/{name}/{name}.ipynb")
        assert text.count(">not tested<") == 4 and not re.search(r"\bnan\b", text)


@pytest.mark.parametrize(
    "path", [*NOTEBOOKS.rglob("*.ipynb"), *BOOK.glob("*.ipynb")], ids=lambda path: path.name
)
def test_notebooks_are_stored_without_outputs(path):
    assert not any(cell.get("outputs") for cell in json.loads(path.read_bytes())["cells"])


def test_records_are_under_10_megabytes():
    assert sum(path.stat().st_size for path in (BOOK / "results").rglob("*.csv")) < 10e6
