import os
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from ood.settings import Settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)

OOD = str(Path(sys.executable).with_name("ood"))
Y = np.arange(100) % 2
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture(autouse=True, scope="session")
def configure_kernel_warnings(tmp_path_factory):
    """Make a deprecated call from a notebook or from `ood` an error in kernels too, as it is in the tests."""
    ipython_directory = tmp_path_factory.mktemp("ipython")
    (ipython_directory / "profile_default/startup").mkdir(parents=True)
    (ipython_directory / "profile_default/startup/warnings_as_errors.py").write_text(
        "".join(
            f"__import__('warnings').filterwarnings('error', category={category}, module=r'(ood|__main__)\\b')\n"
            for category in ("DeprecationWarning", "PendingDeprecationWarning", "FutureWarning")
        )
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("IPYTHONDIR", str(ipython_directory))
        yield


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    """No test sees the user's data or cache, or writes into the checkout."""
    monkeypatch.setenv("OOD_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("OOD_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def export_directory(tmp_path):
    """Sweeps, tables and figures are exported to this directory, as they are under `ood run`."""
    (tmp_path / "exports").mkdir()
    with Settings(jobs=1, export_directory=str(tmp_path / "exports")).activate():
        yield tmp_path / "exports"


def ood(*arguments, **options):
    return subprocess.run([OOD, *map(str, arguments)], capture_output=True, text=True, **options)


def write_notebook(name, parameters, *cells):
    cells = [nbformat.v4.new_code_cell(source) for source in (parameters, *cells)]
    cells[0].metadata["tags"] = ["parameters"]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), name)
    return name


def save_set(name, splits=("train", "test"), **arrays):
    directory = Path(os.environ["OOD_DATA"])
    directory.mkdir(exist_ok=True)
    for split in splits:
        np.savez(directory / f"{name}-{split}.npz", **arrays)
    return directory


def save_photographs(directory, classes, count, seed=0):
    rng = np.random.default_rng(seed)
    for name in classes:
        Path(directory, name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            Image.fromarray(rng.integers(0, 256, (6, 9, 3), np.uint8)).save(
                Path(directory, name, f"{index}.JPEG")
            )


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def points(rng):
    """100 correlated training points, whose classes are `Y`, and 30 new ones."""
    return np.split(rng.normal(size=(130, 4)) @ rng.normal(size=(4, 4)), [100])


def pytest_collection_modifyitems(items):
    """Start the longest test first, so that the other worker runs the rest meanwhile."""
    items.sort(key=lambda item: item.path.name != "test_site.py")
