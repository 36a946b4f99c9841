"""Short jobs of Part III against their records. Training is too short to amplify rounding errors."""

import inspect

import numpy as np
import pytest
import torch
from conftest import DEVICES

from ood import training
from ood.experiments.capsule_controls import run_capsule_controls
from ood.experiments.few_examples import run_few_examples
from ood.experiments.injection import run_capsule_transfer
from ood.sweep import records

# The experiment, and its loss at the first step, at the last step before the injection and at the last after
# it. The losses are from version 0.1.0, which made the study's records. Other CPUs move them by up to 3e-4.
JOBS = {
    "cnn": (run_capsule_transfer, [2.343699, 2.199610, 2.341236]),
    "memo": (run_capsule_transfer, [1.943169, 2.327522, 2.539229]),
    "capsnet_mismatched": (run_capsule_controls, [1.934196, 1.241312, 1.292020]),
    "residual": (run_few_examples, [7.373491, 6.847978, 8.375306]),
}
METRICS = ["pre_accuracy", "pre_old_recall", "final_accuracy", "final_old_recall"]
TWO_DIGITS = 2.01 / 400  # of the 400 in an evaluation


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    monkeypatch.setattr("ood.device.get_training_dtype", lambda device: torch.float32)


def rerun_recorded_job(name, device="cpu"):
    """Return the recorded row and the new one."""
    experiment = JOBS[name][0]
    notebook, column = (
        ("capsule_transfer", "architecture")
        if experiment is run_capsule_transfer
        else ("capsule_controls", "variant")
    )
    results = records.read_records(notebook, "quick")["results"]
    (row,) = results[results[column] == name].convert_dtypes().to_dict("records")
    job = {key: row[key] for key in inspect.signature(experiment).parameters if key in row}
    return row, experiment(**job, device=device)["results"].iloc[0]


def check_job(name, monkeypatch):
    losses, step_optimisers = [], training.step_optimisers

    def record_step(values, optimisers):
        losses.append(sum(values).item())
        step_optimisers(values, optimisers)

    monkeypatch.setattr(training, "step_optimisers", record_step)
    expected, actual = rerun_recorded_job(name)
    first, *later = JOBS[name][1]
    np.testing.assert_allclose(losses[0], first, rtol=1e-5)
    np.testing.assert_allclose([losses[-4], losses[-1]], later, rtol=1e-3)
    np.testing.assert_allclose(actual[METRICS].tolist(), [expected[key] for key in METRICS], atol=TWO_DIGITS)
    assert actual.parameters == expected["parameters"]


@pytest.mark.parametrize("name", JOBS)
def test_job_reproduces_recorded_result(name, monkeypatch):
    check_job(name, monkeypatch)


@pytest.mark.parametrize(
    "name, target, value",
    [
        ("cnn", "torch.nn.Dropout.forward", lambda self, x: x),
        ("capsnet_mismatched", "ood.experiments.pair_task.with_few", lambda pairs, *arguments: pairs),
        ("memo", "ood.models.pair_networks.RECONSTRUCTION_WEIGHT", 0.0005),
        (
            "capsnet_mismatched",
            "ood.experiments.capsule_controls.NETWORK_OPTIONS",
            {"mismatched": {"iterations": 2}},
        ),
        ("residual", "ood.experiments.few_examples.NEW_CLASS_DISTORTION", 0.03),
    ],
)
def test_changed_method_differs_from_recorded_result(name, target, value, monkeypatch):
    monkeypatch.setattr(target, value)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_job(name, monkeypatch)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_cuda_reproduces_recorded_evaluations(device):
    """CapsNet has no dropout, whose random numbers differ on a GPU."""
    expected, actual = rerun_recorded_job("capsnet_mismatched", device)
    np.testing.assert_allclose(
        actual[METRICS].tolist(), [expected[key] for key in METRICS], atol=3 * TWO_DIGITS
    )
