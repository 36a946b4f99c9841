"""Caching, resumption, failures and records of a sweep."""

import importlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import save_set
from pandas.testing import assert_frame_equal

from ood.errors import UserError
from ood.experiments.autoencoder import run_autoencoder
from ood.paths import get_cache_directory
from ood.settings import Settings
from ood.sweep import grid, records, sweep

config = None  # a test replaces this by a module


def compute_square(x, **_):
    """Logs each call. A file named `fail-3` or `stop-3` makes job 3 fail, or interrupts the sweep there."""
    with Path("calls").open("a") as log:
        log.write(f"{x} ")
    if Path(f"fail-{x}").exists():
        raise ArithmeticError("injected failure")
    if Path(f"stop-{x}").exists():
        raise KeyboardInterrupt
    return {"results": pd.DataFrame({"y": [x * x]}), "curves": pd.DataFrame({"step": [1, 2], "value": x / 3})}


def pop_calls():
    """Return the jobs that were computed since the last call."""
    calls = sorted(map(int, Path("calls").read_text().split())) if Path("calls").exists() else []
    Path("calls").unlink(missing_ok=True)
    return calls


def sweep_squares(*values, **options):
    return sweep(compute_square, grid(x=list(values)), **options)["results"].y.tolist()


@pytest.fixture(autouse=True)
def use_settings(monkeypatch, tmp_path):
    def activate_settings(**changes):
        defaults = {"notebook": "toy", "profile": "study", "jobs": 1, "commit": "0123456789"}
        stack.enter_context(Settings(**defaults | changes).activate())

    monkeypatch.setattr(records, "RESULTS", tmp_path / "records")
    with ExitStack() as stack:
        activate_settings()
        yield activate_settings


def test_wider_grid_runs_only_new_jobs_and_keeps_its_order():
    assert (sweep_squares(2, 1), pop_calls()) == ([4, 1], [1, 2])
    assert (sweep_squares(3, 1, 2, 3), pop_calls()) == ([9, 1, 4], [3])


def test_interrupted_sweep_keeps_finished_jobs():
    Path("stop-2").touch()
    with pytest.raises(KeyboardInterrupt):
        sweep_squares(1, 2, 3)
    Path("stop-2").unlink()
    pop_calls()
    assert (sweep_squares(1, 2, 3), pop_calls()) == ([1, 4, 9], [2, 3])


def test_interrupted_job_resumes_from_its_checkpoint():
    def count_steps(total, checkpoint):
        first_step = int(checkpoint.read_text()) if checkpoint.exists() else 0
        for step in range(first_step, total):
            checkpoint.write_text(str(step))
            if step == 3 and Path("stop").exists():
                raise KeyboardInterrupt
        return {"results": pd.DataFrame({"first_step": [first_step]})}

    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        sweep(count_steps, grid(total=5))
    Path("stop").unlink()
    assert sweep(count_steps, grid(total=[5, 6]))["results"].first_step.tolist() == [3, 0]
    assert not list(get_cache_directory().rglob("checkpoint.pt"))


def test_failed_job_is_reported_with_its_traceback_after_the_others_finish():
    Path("fail-1").touch()
    with pytest.raises(UserError, match=r"1 of 3 jobs failed.*'x': 1.*ArithmeticError: injected") as caught:
        sweep_squares(1, 2, 3)
    assert "\n" not in str(caught.value)
    assert 'in compute_square\n    raise ArithmeticError("injected failure")' in caught.value.__notes__[0]
    Path("fail-1").unlink()
    pop_calls()
    assert (sweep_squares(1, 2, 3), pop_calls()) == ([1, 4, 9], [1])


def test_exit_in_a_job_is_a_failure():
    with pytest.raises(UserError, match=r"2 of 2 jobs failed.*SystemExit"):
        sweep(lambda k: sys.exit(), grid(k=[1, 2]))


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-20], lambda b: b[:300] + b"?" * 4 + b[304:]])
def test_damaged_cache_entry_is_recomputed(damage):
    sweep_squares(5)
    (entry,) = get_cache_directory().glob("jobs/*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert (sweep_squares(5), pop_calls()) == ([25], [5, 5])


def test_changed_dataset_or_precision_is_recomputed(monkeypatch):
    for value in (1, 1, 2):
        save_set("mine", images=np.full((1, 4, 4), value, np.uint8), labels=[0])
        sweep_squares(0, datasets=["mine"])
    assert len(pop_calls()) == 2
    monkeypatch.setattr("ood.device.get_training_dtype", lambda device: "float16")
    sweep_squares(0, datasets=["mine"])
    assert len(pop_calls()) == 1


def test_thread_count_is_part_of_the_key(monkeypatch):
    for count in "112":
        monkeypatch.setenv("OMP_NUM_THREADS", count)
        sweep_squares(0, serial=True)
    assert len(pop_calls()) == 2


@pytest.mark.parametrize("source", ["local-dir:w", Path("w"), Path("w/model.bin"), "w", "w/model.bin"])
def test_changed_file_named_by_a_parameter_is_recomputed(source):
    Path("w").mkdir()
    for weights in "112":
        Path("w/model.bin").write_text(weights)
        sweep(compute_square, grid(x=1, source=source))
    assert len(pop_calls()) == 2


def test_changed_file_named_by_the_code_or_a_nested_parameter_is_recomputed():
    def read_files(options):
        text = Path("literal.txt").read_text() + Path(options["file"]).read_text()
        return {"results": pd.DataFrame({"text": [text]})}

    Path("nested.txt").write_text("a")
    for name, text, expected in [("literal", "a", "aa"), ("literal", "b", "ba"), ("nested", "b", "bb")]:
        Path(f"{name}.txt").write_text(text)
        assert sweep(read_files, grid(options={"file": "nested.txt"}))["results"].text[0] == expected


def test_file_that_the_job_writes_does_not_invalidate_its_result():
    for _ in range(2):
        sweep(compute_square, grid(x=[1, 2], log="calls"))
    assert pop_calls() == [1, 2]


def test_job_without_a_fingerprint_runs_uncached():
    for _ in range(2):
        with pytest.warns(UserWarning, match="not cached"):
            assert sweep_squares(2, reads=lambda job: threading.Lock()) == [4]
    assert pop_calls() == [2, 2]


def test_unwritable_cache_fails_before_any_work():
    get_cache_directory().write_text("a file")
    with pytest.raises(UserError, match="cache"):
        sweep_squares(1)
    assert pop_calls() == []


def test_worker_count_changes_no_result_and_workers_get_the_settings(use_settings, monkeypatch):
    def run_with_settings(**job):
        tables = run_autoencoder(**job)
        tables["process"] = pd.DataFrame({"id": [os.getpid()], "device": Settings.current().device})
        return tables

    jobs = grid(dataset="mnist5k", digit=1, bottleneck=8, seed=[0, 1], max_epochs=2)
    expected = sweep(run_autoencoder, jobs)
    use_settings(jobs=2, device="cpu")
    actual = sweep(run_with_settings, jobs)
    process = actual.pop("process")
    assert os.getpid() not in set(process.id) and set(process.device) == {"cpu"}
    for name, table in actual.items():
        columns = table.columns.drop("seconds", errors="ignore")
        assert_frame_equal(table[columns], expected[name][columns], check_exact=True)
    assert expected["results"].groupby("seed").validation_loss.first().is_unique


def test_reassigned_module_variable_reaches_parallel_jobs(use_settings, monkeypatch):
    def read_variable(seed):
        return {"results": pd.DataFrame({"value": [config.options["rate"]]})}

    Path("sweep_config.py").write_text("options = dict(rate=1)")
    os.utime("sweep_config.py", (0, 0))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(globals(), "config", importlib.import_module("sweep_config"))
    use_settings(jobs=2)
    config.options["rate"] = 2
    with pytest.warns(UserWarning, match="sweep_config.* differs"):
        assert sweep(read_variable, grid(seed=[0, 1]))["results"].value.tolist() == [2, 2]


def test_records_have_provenance_and_resume_with_an_empty_cache(monkeypatch):
    settings = Settings(notebook="script", profile="paper", mode="record", jobs=1, commit="0000000001")
    sweep_squares(1, 2, settings=settings)
    monkeypatch.setenv("OOD_CACHE", "another")
    assert (sweep_squares(1, 2, 3, settings=settings), pop_calls()) == ([1, 4, 9], [1, 2, 3])
    recorded = pd.read_csv("records/script/paper.csv", dtype=str)
    assert recorded.commit.tolist() == ["0000000001"] * 3
    assert recorded[["x", "hardware", "precision", "versions", "seconds"]].notna().all(axis=None)
    assert len(pd.read_csv("records/script/paper-curves.csv")) == 6


def test_records_round_results_but_not_parameters(use_settings):
    def divide(rate, schedule):
        return {"results": pd.DataFrame({"third": pd.array([1 / 3, None], dtype="Float64")})}

    use_settings(mode="record")
    results = sweep(divide, grid(rate=0.123456789, schedule=["None", "NA"]))["results"]
    assert results.rate.tolist() == [0.123456789] * 4 and set(results.schedule) == {"None", "NA"}
    np.testing.assert_array_equal(results.third, [0.33333, np.nan] * 2)


def test_read_mode_never_computes(use_settings):
    use_settings(mode="record")
    sweep_squares(1, 2)
    pop_calls()
    use_settings(mode="read")
    assert sweep_squares(2, 1) == [4, 1]
    with pytest.raises(UserError, match=r"1 of the 2 jobs have no record.*--record"):
        sweep_squares(2, 3)
    assert pop_calls() == []


def test_two_experiments_share_a_record_and_keep_their_integer_columns(use_settings):
    def compute_cube(z):
        return {"results": pd.DataFrame({"volume": [z**3]})}

    use_settings(mode="record")
    sweep_squares(2)
    assert repr(sweep(compute_cube, grid(z=3))["results"].volume.tolist()) == "[27]"
    use_settings(mode="read")
    assert repr(sweep_squares(2)) == "[4]"


def test_two_experiments_with_identical_parameters_cannot_share_a_record(use_settings):
    def compute_cube(x):
        return {"results": pd.DataFrame({"y": [x**3]})}

    assert sweep_squares(2) == [4] and sweep(compute_cube, grid(x=2))["results"].y.tolist() == [8]
    use_settings(mode="record")
    sweep_squares(2)
    with pytest.raises(UserError, match=r"compute_square and compute_cube both have the job \{'x': 2\}"):
        sweep(compute_cube, grid(x=2))


def test_concurrent_runs_record_each_job_once(use_settings):
    use_settings(mode="record")
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda values: sweep_squares(*values), [range(6), range(3, 9)])
    assert first + second[3:] == [x * x for x in range(9)]
    recorded = records.read_records("toy", "study")
    assert sorted(recorded["results"].x) == list(range(9)) and len(recorded["curves"]) == 18
