from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

from ood.experiments import injection
from ood.experiments.capsule_controls import run_capsule_controls
from ood.experiments.injection import (
    Learner,
    get_evaluation_steps,
    learn,
    run_capsule_transfer,
    summarise_curve,
)
from ood.experiments.pair_task import Exam, load_task
from ood.experiments.variants import VARIANTS, get_injections
from ood.paths import get_cache_directory

STEPS = ["pre_steps", "post_steps", "warmup", "batch_size", "rate", "n_test"]
TINY = {"dataset": "mnist5k", "held_out": 6, "width": 8, "seed": 0}
TINY |= dict(zip(STEPS, [4, 2, 2, 4, 0.001, 10], strict=True))
MEMO = Learner("memo", 8, 0.001, 4, seed=0, warmup=2)


@pytest.fixture(scope="module")
def task():
    return load_task("mnist5k", [6], n_test=10)


@pytest.mark.parametrize(
    "accuracy, recall, expected_recover, expected_learn",
    [
        ([0.8, 0.81, 0.7, 0.9, 0.85], [0, 0.1, 0.8, 0.7, 0.9], 5, 2),
        ([0.8, 0.8, 0.82, 0.9, 0.85], [0, 0, 0, 0, 0.79], 0, np.nan),
        ([0.8, 0.9, 0.9, 0.9, 0.79], [0, 0, 0, 0, 1], np.nan, 10),
    ],
)
def test_curve_summary_matches_hand_worked_values(accuracy, recall, expected_recover, expected_learn):
    curve = pd.DataFrame({"accuracy": [0.99, *accuracy], "new_recall": [0.9, *recall]}, [-9, 0, 1, 2, 5, 10])
    found = summarise_curve(curve.assign(old_recall=0.5, both_digits=0.4))
    assert (found["pre_accuracy"], found["peak_accuracy"], found["final_accuracy"]) == (
        0.8,
        0.9,
        accuracy[-1],
    )
    np.testing.assert_equal(
        [found["steps_to_recover"], found["steps_to_learn"]], [expected_recover, expected_learn]
    )


def test_evaluation_steps_are_dense_at_first_and_include_the_last():
    assert get_evaluation_steps(25) == [0, 1, 2, 3, 5, 7, 10, 15, 20, 25]
    assert get_evaluation_steps(1) == [0, 1]


def test_injections_and_controls_share_one_cached_pre_training():
    few, full = (run_capsule_transfer(**TINY, architecture="capsnet", injection=each) for each in (5, "full"))
    again = run_capsule_controls(**TINY, variant="capsnet", injection=5, other_digit=3)
    assert len(list(get_cache_directory().glob("steps/*/result"))) == 3
    assert_frame_equal(few["curves"].query("step <= 0"), full["curves"].query("step <= 0"))
    assert_frame_equal(few["curves"], again["curves"])


def test_batches_are_independent_of_architecture(task, monkeypatch):
    seen, render = [], injection.render
    monkeypatch.setattr(
        injection, "render", lambda digits, pairs: seen.append(pairs) or render(digits, pairs)
    )
    for architecture in ("cnn", "capsnet", "memo"):
        learn(task, replace(MEMO, architecture=architecture), "none", [0, 5], "cpu")
    first, *others = torch.stack(seen).chunk(3)
    assert len(first) == 5 and all(first.equal(other) for other in others)


def test_resumed_training_matches_uninterrupted_training(task):
    learn(task, MEMO, "none", [0, 3], "cpu", checkpoint=Path("saved"))
    resumed = learn(task, MEMO, "none", [0, 3, 6], "cpu", checkpoint=Path("saved"))
    uninterrupted = learn(task, MEMO, "none", [0, 3, 6], "cpu")
    torch.testing.assert_close(resumed["model"], uninterrupted["model"], rtol=0, atol=0)
    assert resumed["curve"] == uninterrupted["curve"]
    assert [moments["state"][0]["step"] for moments in resumed["optimisers"]] == [6, 4]  # after the warm-up


def test_capsule_without_spare_is_frozen_until_injection(task):
    learner = replace(MEMO, architecture="capsnet", has_spare_capsule=False)
    before = learn(task, learner, "none", [0, 12], "cpu")
    moved = (before["model"]["routing.weight"] != learner.build("cpu")[0].routing.weight).flatten(1).any(1)
    assert moved.tolist() == [digit != 6 for digit in range(10)]
    assert Exam(task, task.test, "cpu").evaluate_model(learner.build("cpu", before)[0])[0]["new_recall"] == 0
    after = learn(task, learner, 5, [0, 3], "cpu", before)
    assert not after["model"]["routing.weight"][6].equal(before["model"]["routing.weight"][6])


@pytest.mark.parametrize("architecture", ["cnn", "capsnet", "memo"])
def test_every_control_changes_the_training(task, monkeypatch, architecture):
    states = []
    monkeypatch.setattr("ood.data.load", lambda name, split: getattr(task, split))
    monkeypatch.setattr(injection, "remember", lambda function, *args: function(*args))
    monkeypatch.setattr(injection, "learn", lambda *args, **_: states.append(learn(*args)) or states[-1])
    outcomes = {}
    for name in (name for name in VARIANTS if name.startswith(architecture)):
        run_capsule_controls(**TINY, variant=name, injection=get_injections(name, 5)[-1], other_digit=3)
        outcomes[name] = next(iter(states[-1]["model"].values())).sum().item()
    assert len(set(outcomes.values())) == len(outcomes) > 3
