"""`ood compare`, on runs of a small experiment."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ood.cli.comparison import compare_runs, read_run
from ood.experiments.image_scores import describe_images, tabulate_scores
from ood.metrics import compare, evaluate
from ood.runs.comparison import Run, compare_metric
from ood.runs.files import format_parameters, write_run_files
from ood.settings import Settings
from ood.sweep import grid, records, sweep

IS_UNKNOWN = np.arange(200) >= 120


def run_noisy_scorers(noise, seed=0, data_seed=0, repeat=0, methods=("knn", "lof")):
    points = np.random.default_rng([data_seed, seed]).normal(size=200) + 1.5 * IS_UNKNOWN
    rng = np.random.default_rng(7)
    scores = {method: points + noise * rng.normal(size=200) for method in methods}
    rows = [{"method": method} | evaluate(*np.split(each, [120])) for method, each in scores.items()]
    images = describe_images(points, np.arange(200), 0, IS_UNKNOWN)
    return {"results": pd.DataFrame(rows), "image_scores": tabulate_scores(images, scores)}


def write_run(name, **parameters):
    for directory in (name, f"{name}-exports"):
        Path(directory).mkdir()
    with Settings(jobs=1, export_directory=f"{name}-exports").activate():
        sweep(run_noisy_scorers, grid(**parameters))
    write_run_files(Path(f"{name}-exports"), parameters, "", Path(name))
    return read_run(name)


def compute_delong_interval(seed=0):
    scores = [run_noisy_scorers(noise, seed)["image_scores"].knn.to_numpy() for noise in (1, 0.5)]
    return list(compare(*(np.split(each, [120]) for each in scores)).values())


def test_interval_of_one_job_is_delongs_and_repeats_on_the_same_images_do_not_narrow_it():
    runs = [write_run(name, noise=noise, repeat=[0, 1, 2]) for name, noise in (("a", 0.5), ("b", 1))]
    for table in (compare_metric(runs, "auroc"), compare_metric(runs, "auroc", ["repeat"])):
        assert table.loc[0, ["difference", "low", "high"]].tolist() == pytest.approx(
            compute_delong_interval()
        )


def test_only_shared_jobs_are_averaged_and_independent_images_narrow_the_interval():
    runs = [write_run("a", noise=0.5, seed=[0, 1, 2]), write_run("b", noise=1, seed=[1, 2, 3])]
    row = compare_metric(runs, "auroc").iloc[0]
    leads, lows, _ = np.transpose([compute_delong_interval(seed) for seed in (1, 2)])
    assert (row["count"], row.difference) == (2, pytest.approx(leads.mean()))
    assert row.high - row.difference == pytest.approx(np.hypot(*(leads - lows)) / 2)


def test_other_images_give_no_interval_and_a_new_method_has_no_difference():
    runs = [
        write_run("a", noise=1, data_seed=0),
        write_run("b", noise=1, data_seed=1, methods=("knn", "mine")),
    ]
    table = compare_metric(runs, "auroc").set_index("method")
    assert table.low.isna().all() and table.difference.notna().to_dict() == {
        "knn": True,
        "lof": False,
        "mine": False,
    }
    assert table.auroc["mine"] == run_noisy_scorers(1, data_seed=1)["results"].auroc[1]


def test_parameter_that_follows_a_matched_one_does_not_split_a_run():
    rows = {"job": ["1", "2"], "architecture": ["cnn", "capsnet"], "peak_accuracy": ["0.5", "0.75"]}
    runs = [
        Run(name, {}, pd.DataFrame(rows | {"width": widths}), ["architecture", "width"])
        for name, widths in (("narrow", ["32", "16"]), ("wide", ["256", "256"]))
    ]
    table = compare_metric(runs, "peak_accuracy")
    assert table[["run", "difference"]].to_numpy().tolist() == [["wide", 0], ["wide", 0]]


def test_command_prints_the_differing_parameters_and_writes_tables_and_figures():
    write_run("a", noise=0.5, seed=0)
    write_run("b", noise=1, seed=0)
    text = compare_runs(["a", "b"], ["auroc"], [], Path("out"))
    assert "noise  0.5  1" in text and "seed" not in text and "paired 95% interval" in text
    names = {"parameters.csv", "parameters.tex", "auroc.csv", "auroc.tex", "auroc.pdf", "auroc.svg"}
    assert {path.name for path in Path("out").glob("[!.]*")} == names


def test_recorded_study_is_matched_on_parameters_that_the_runs_share_in_one_job():
    study = records.read_records("simulation", "study")["results"]
    own = study.query("shape == 'spherical' and dimension in [50, 200]").assign(
        radius=6
    )  # recorded at d = 1000
    Path("own").mkdir()
    own.to_csv("own/results.csv", index=False)
    Path("own/parameters.yml").write_text("radius: 6")
    table = compare_metric([read_run("simulation:study"), read_run("own")], "auroc")
    assert set(table.run) == {"own"} and (table["count"] == 10).all() and (table.difference == 0).all()


def test_recorded_study_is_split_by_the_parameters_that_the_run_does_not_share():
    study = records.read_records("simulation", "study")["results"].query(
        "shape == 'spherical' and radius == 8"
    )
    own = study.query("dimension == 1000 and n_train == 1000 and seed < 2").assign(n_train=300, auroc=0.5)
    Path("own").mkdir()
    own.to_csv("own/results.csv", index=False)
    Path("own/parameters.yml").write_text("n_train: 300")
    table = compare_metric([read_run("own"), read_run("simulation:study")], "auroc").set_index(
        ["run", "method"]
    )
    expected = study.query(
        "dimension == 1000 and n_train == 250 and seed < 2 and method == 'lof'"
    ).auroc.mean()
    assert table.difference["simulation:study, n_train=250", "lof"] == pytest.approx(expected - 0.5)


def test_edited_python_file_is_a_difference_and_latex_has_display_names():
    for name in "ab":
        write_run(name, noise=1)
        Path("own.py").write_text(f"VERSION = {name!r}")
        Path(name, "parameters.yml").write_text(format_parameters({"noise": 1, "scorers": "own.py"}))
    summary = compare_runs(["a", "b"], [], [], Path("comparison"))
    assert hashlib.sha256(b"VERSION = 'b'").hexdigest()[:12] in summary
    assert "kNN" in Path("comparison/auroc.tex").read_text()
    assert "knn" in Path("comparison/auroc.csv").read_text()
