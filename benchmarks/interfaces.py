"""`evaluate_model` and the detector through the function, the notebook and the command, at two sizes.

Usage: python benchmarks/interfaces.py [--record]

Each time is that of a new process with an empty cache, so it includes the imports. The three must give the same
scores. The last row is `ood screen` on one image, beside importing PyTorch and timm. It needs `imagenette`, `dtd`,
`cifar10`, `cifar100` and `cifar10-resnet56.th` in the data directory.
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from commands import time_process
from timing import OOD, ResultTable

from ood import data
from ood.data.selection import select_images
from ood.models.cifar_resnet import MEAN, STD
from ood.paths import NOTEBOOKS, data_folder

TRAINING_COUNT, KNOWN_COUNT = 400, 20  # at the small size; each test set is a quarter of that
DETECTOR_SIZE, REPEAT_COUNT = 140, 3
EVALUATION_SCRIPT = """
from ood.evaluation import evaluate_model
from ood.experiments.your_model import load_model

network, _ = load_model(model, checkpoint, None)
result = evaluate_model(network, known, known, {unknown: unknown}, mean=mean, std=std)
result.metrics.to_csv("function/results.csv")
"""
DETECTOR_SCRIPT = """
from ood.screening import Detector

Detector(size=size, independent=True).fit(known).screen_images(new).to_csv("function/results.csv")
"""


def time_interfaces(
    chapter: str, script: str, values: dict, column: str, directory: Path
) -> dict[str, float]:
    """Return the seconds of each interface, after checking that they agree on the values of `column`."""
    options = [word for pair in values.items() for word in ("-p", *pair)]
    papermill = [sys.executable, "-m", "papermill", NOTEBOOKS / f"{chapter}.ipynb", "executed.ipynb"]
    commands = {
        "function": [sys.executable, "-c", f"globals().update({values!r})\n{script}"],
        "notebook": [*papermill, *options, "-p", "output_directory", "notebook"],
        "command": [OOD, "run", chapter, *options, "--out", "command"],
    }
    (directory / "function").mkdir()
    variables = {"OOD_DATA": str(directory / "data")}
    seconds = {}
    for name, command in commands.items():
        seconds[f"{name}_seconds"] = time_process(command, directory, **variables)
        shutil.rmtree(directory / "cache", ignore_errors=True)
        actual, expected = (
            pd.read_csv(directory / each / "results.csv")[column] for each in (name, "function")
        )
        np.testing.assert_allclose(np.sort(actual), np.sort(expected), rtol=1e-3, atol=1e-3, err_msg=name)
    return seconds


def time_evaluation(count: int, directory: Path) -> dict:
    (directory / "data").mkdir()
    sources = {"known-train": "cifar10", "known-test": "cifar10", "unknown-test": "cifar100"}
    for name, source in sources.items():
        split = name.partition("-")[2]
        subset = data.load(source, split).take(slice(count if split == "train" else count // 4))
        np.savez(directory / "data" / f"{name}.npz", **subset._asdict())
    values = {
        "model": "ood.models.cifar_resnet:CifarResNet",
        "checkpoint": str(data_folder() / "cifar10-resnet56.th"),
        "known": "known",
        "unknown": "unknown",
        "mean": list(MEAN),
        "std": list(STD),
    }
    row = {
        "work": "`evaluate_model`",
        "case": f"ResNet-56, {count:,} training and {count // 2:,} test images",
    }
    return row | time_interfaces("your_model", EVALUATION_SCRIPT, values, "auroc", directory)


def copy_photographs(count: int, directory: Path) -> None:
    """Copy `count` photographs to `directory/known`, and a quarter as many textures to `directory/new`."""
    for name, selection in {"known": ("imagenette", "train"), "new": ("dtd", "test")}.items():
        (directory / name).mkdir()
        paths = np.random.default_rng(0).permutation(select_images(*selection).images.paths)
        for path in paths[: count if name == "known" else count // 4]:
            shutil.copy(path, directory / name)


def time_detector(count: int, directory: Path) -> dict:
    copy_photographs(count, directory)
    values = {"known": "known", "new": "new", "size": DETECTOR_SIZE, "independent": True}
    row = {"work": "Detector", "case": f"size {DETECTOR_SIZE}, {count:,} known and {count // 4:,} new images"}
    return row | time_interfaces("your_images", DETECTOR_SCRIPT, values, "score", directory)


def time_one_image(directory: Path) -> dict[str, float]:
    """Return the least seconds of `ood screen` with the default detector, and of the imports alone."""
    copy_photographs(2 * KNOWN_COUNT, directory)
    time_process([OOD, "fit", "known", "--out", "detector.ood"], directory)
    screen = [OOD, "screen", "detector.ood", min((directory / "new").iterdir())]
    commands = screen, [sys.executable, "-c", "import torch, timm"]
    times = [[time_process(each, directory, (0, 3)) for each in commands] for _ in range(REPEAT_COUNT)]
    return dict(zip(("seconds", "baseline_seconds"), np.min(times, axis=0), strict=True))


if __name__ == "__main__":
    table = ResultTable("interfaces")
    for measure, count in ((time_evaluation, TRAINING_COUNT), (time_detector, KNOWN_COUNT)):
        for factor in (1, 10):
            with TemporaryDirectory() as temporary:
                table.add_row(**measure(factor * count, Path(temporary)))
    with TemporaryDirectory() as temporary:
        row = time_one_image(Path(temporary))
    table.add_row(command="screen", case="one image, saved detector", baseline="import torch, timm", **row)
    table.save_records()
