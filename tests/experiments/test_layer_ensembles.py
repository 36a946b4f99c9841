"""The experiment of the `layer_ensembles` chapter."""

import pytest
import torch
from conftest import DEVICES
from pandas.testing import assert_frame_equal
from safetensors.torch import save_file

from ood.errors import UserError
from ood.experiments import layer_ensembles
from ood.experiments.image_sets import load_image_sets
from ood.experiments.networks import load_outside_backbone
from ood.models.cifar_resnet import CifarResNet
from ood.paths import data_folder
from ood.sweep import records
from ood.sweep.jobs import index_jobs

# Training amplifies rounding differences between processors, so the recorded job keeps its initial weights.
RECORDED_JOB = {"known": "mnist5k:0-1", "unknown": ("mnist5k:4", "mnist5k:7"), "n_tune": 20}
RECORDED_JOB |= {"backbone": "resnet10", "width": 4, "epochs": 0, "seed": 0}


def test_fitted_values_are_independent_of_unknown_test_images(monkeypatch, rng):
    sets = load_image_sets("mnist5k:0-2", ["mnist5k:4", "mnist5k:7"], 32, n_tune=40)
    sets = sets._replace(train=sets.train[::10], labels=sets.labels[::10])
    monkeypatch.setattr(layer_ensembles, "load_image_sets", lambda *arguments: sets)
    monkeypatch.setattr(layer_ensembles, "SPLIT_COUNT", 1)
    job = {"known": "", "unknown": [], "backbone": "resnet10", "width": 4, "epochs": 3, "mirror": False}
    before = layer_ensembles.run_layer_ensembles(**job, n_tune=40, seed=0)
    scored = sets.split(40, 0)[1][1:]
    sets.test[scored] = rng.integers(0, 256, sets.test[scored].shape)
    after = layer_ensembles.run_layer_ensembles(**job, n_tune=40, seed=0)

    fitted = ["method", "tuned_on", "weights", "epsilon", "temperature", "accuracy"]
    assert_frame_equal(before["results"][fitted], after["results"][fitted], check_exact=True)
    assert_frame_equal(before["epsilons"], after["epsilons"], check_exact=True)
    assert (before["results"].auroc != after["results"].auroc).mean() > 0.9


@pytest.mark.parametrize("device", DEVICES)
def test_fixed_weights_reproduce_recorded_ensembles(device):
    expected = records.read_records("layer_ensembles", "quick", index_jobs([RECORDED_JOB]))
    actual = layer_ensembles.run_layer_ensembles(**RECORDED_JOB, device=device)
    for name in ("results", "layers", "epsilons", "neighbours", "splits"):
        columns = ["method", "unknown", "auroc"]
        # Rounding can swap the ranks of a few pairs of images: `epsilons` has 10 x 10, the others 80 x 80.
        tolerance = 0.021 if name == "epsilons" else 0.002
        assert_frame_equal(
            actual[name][columns], expected[name][columns].reset_index(drop=True), atol=tolerance
        )


@pytest.mark.parametrize("suffix", ["th", "safetensors"])
def test_outside_backbone_loads_weights_from_data_directory(suffix):
    with pytest.raises(UserError, match=r"cifar10-resnet56.th is missing.*Idelbayev"):
        load_outside_backbone("cifar10", "cpu")
    model = CifarResNet()
    data_folder().mkdir(parents=True, exist_ok=True)
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    if suffix == "th":  # laid out as the original is
        path = data_folder() / "cifar10-resnet56.th"
        torch.save({"state_dict": state, "best_prec1": 93.4}, path, _use_new_zipfile_serialization=False)
    else:
        save_file(model.state_dict(), data_folder() / "cifar10-resnet56.safetensors")
    assert load_outside_backbone("cifar10", "cpu").model.linear.weight.equal(model.linear.weight)


def test_outside_backbone_rejects_other_known_set():
    with pytest.raises(UserError, match="requires known='cifar10'"):
        layer_ensembles.load_job_inputs(RECORDED_JOB | {"backbone": "cifar10-resnet56"})
