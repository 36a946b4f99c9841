from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from conftest import DEVICES, save_set
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

from ood.errors import UserError
from ood.experiments.untuned import run_untuned, run_withheld_classes
from ood.models.backbone import Backbone
from ood.models.features import embed
from ood.models.fine_tuning import fine_tune
from ood.sweep import records
from ood.sweep.jobs import index_jobs

JOB = {"known": "mnist5k:0-3", "unknown": ["mnist5k:4-6"], "validation": ["mnist5k:9"], "mirror": False}
JOB |= {"n_tune": 100, "seed": 0}


def test_embed_matches_timm(rng):
    model, images = (
        timm.create_model("test_vit", img_size=32).eval(),
        rng.integers(0, 256, (3, 32, 32, 3), np.uint8),
    )
    features, logits = embed(Backbone(model), images)
    x = torch.tensor(images).permute(0, 3, 1, 2) / 255
    assert_close(torch.tensor(logits), model(x))
    model.reset_classifier(0)
    assert_close(torch.tensor(features), model(x))


@pytest.mark.parametrize("device", DEVICES)
def test_fine_tune_learns_int32_labels_without_modifying_backbone(rng, device):
    torch.manual_seed(0)
    network = Backbone(timm.create_model("test_vit", img_size=32).to(device), (0.5,), (0.25,), 32)
    labels = np.arange(320, dtype=np.int32) % 2
    images = (rng.integers(0, 99, (320, 8, 8, 3)) + 150 * labels[:, None, None, None]).astype(np.uint8)
    before, tuned = embed(network, images), fine_tune(network, images, labels)
    features, logits = embed(tuned, images)
    assert (logits.argmax(1) == labels).all() and not np.allclose(features, before[0])
    np.testing.assert_array_equal(embed(network, images)[1], before[1])


@pytest.mark.parametrize("training, method_count", [("frozen", 8), ("fine-tuned", 20)])
def test_validation_auroc_is_independent_of_unknown_set(training, method_count):
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), "weights", safe_serialization=True)
    job = JOB | {"backbone": "local-dir:weights", "training": training, "size": 32, "n_fit": 200}
    first, second = (
        run_untuned(**job | {"unknown": [name]})["results"] for name in ("mnist5k:4-6", "mnist5k:6-8")
    )
    assert len(first) == method_count and not first.auroc.equals(second.auroc)
    np.testing.assert_allclose(first.validation_auroc, second.validation_auroc, atol=1e-3)


def test_rotation_ensemble_is_scored_without_head_methods():
    job = JOB | {"known": "mnist5k:0-1", "backbone": "resnet10", "width": 2, "epochs": 1, "rotations": True}
    tables = run_untuned(**job, training="scratch", optimiser="sgd")
    assert "max_logit" in set(tables["results"].method) and "react" not in set(tables["results"].method)
    assert tables["length_statistics"].set.tolist() == ["mnist5k:0-1", "mnist5k:4-6"]
    assert tables["length_statistics"].shorter_auroc[0] == pytest.approx(0.5)


def test_withheld_class_validation_needs_no_test_split(rng):
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), "weights", safe_serialization=True)
    labels = np.arange(150) % 3
    images = rng.integers(0, 20, (150, 8, 8, 3)) + 230 * np.eye(3, dtype=int)[labels][:, None, None]
    save_set("colours", ["train"], images=images, labels=labels)
    job = {"backbone": "local-dir:weights", "training": "fine-tuned", "size": 32, "mirror": True, "seed": 0}
    Path("mine.py").write_text("from ood.scorers import ReAct\nSCORERS = {'mine': ReAct()}")
    tables = run_withheld_classes(
        known="colours", withheld=[1], mirror_average=True, scorers="mine.py", **job
    )
    aurocs = tables["results"].set_index("method").validation_auroc
    assert aurocs["knn"] == 1 and aurocs["mine"] == aurocs["react"]


def test_validation_set_overlapping_unknown_set_is_rejected():
    with pytest.raises(UserError, match=r"validation=.* must not overlap"):
        run_untuned(**JOB | {"validation": JOB["unknown"]}, backbone="resnet10", training="scratch")


@pytest.mark.parametrize("withheld", [[], [4], [0, 1, 2]])
def test_invalid_withheld_classes_raise_user_error(withheld):
    job = {
        "backbone": "",
        "training": "frozen",
        "size": 32,
        "mirror": False,
        "mirror_average": False,
        "seed": 0,
    }
    with pytest.raises(UserError, match=r"withheld must list class indices in \[0, 3\]"):
        run_withheld_classes(known="mnist5k:0-3", withheld=withheld, **job)


def test_fixed_weights_reproduce_recorded_last_layer_scores():
    """Training amplifies rounding differences between processors, so this job keeps its initial weights."""
    job = {"known": "mnist5k:0-1", "unknown": ("mnist5k:4", "mnist5k:7"), "validation": ("mnist5k:9",)}
    job |= {"backbone": "resnet10", "training": "scratch", "width": 4, "epochs": 0}
    job |= {"mirror": False, "n_tune": 20, "seed": 0}
    expected, actual = records.read_records("layer_ensembles", "quick", index_jobs([job])), run_untuned(**job)
    for name, columns in {
        "results": ["method", "unknown", "auroc", "validation_auroc"],
        "length_statistics": ["set", "mean_length", "shorter_auroc", "rank_correlation"],
    }.items():
        assert_frame_equal(
            actual[name][columns],
            expected[name][columns].reset_index(drop=True),
            atol=0.002,
            check_dtype=False,
        )
