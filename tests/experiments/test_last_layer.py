import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from conftest import DEVICES, save_photographs
from sklearn.covariance import LedoitWolf
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import normalize

from ood.errors import UserError
from ood.experiments import last_layer
from ood.experiments.image_sets import load_image_sets
from ood.experiments.own_scorers import fit_own_ensembles
from ood.models.backbone import Backbone
from ood.models.classifier import train_classifier
from ood.models.features import extract
from ood.runs.notebook import open_notebook
from ood.scorers import ReAct, energy
from ood.sweep import records, sweep


def test_paper_profile_runs_on_its_directory_layout(monkeypatch):
    """Tiny images and an untrained network stand in for the downloads."""
    values = open_notebook("last_layer").values("paper")
    directory, classes = Path(os.environ["OOD_DATA"]), timm.data.ImageNetInfo().label_names()[:51]
    save_photographs(directory / "imagenet/train", classes, 25)
    save_photographs(directory / "imagenet/val", classes, 1)
    for name, subdirectories in zip(values["unknown"], (["n1", "n2"], ["n3"], ["val_256"]), strict=True):
        save_photographs(directory / name, subdirectories, 40, seed=1)
    torch.manual_seed(0)
    model = timm.create_model("test_resnet")
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: model)

    job = {name: values[name] for name in ("known", "unknown", "shrink")}
    job |= {"backbone": values["backbones"][0], "poolings": ["crow"], "size": 32, "n_tune": 20, "splits": 2}
    results = sweep(last_layer.run_last_layer, [job], reads=last_layer.load_job_inputs)["results"]
    assert set(results.unknown) == set(values["unknown"]) and results.auroc.between(0, 1).all()
    assert set(results.n_train) == {50 * 25} and set(results.n_test) == {20}
    assert {"mahalanobis", "lof_d", "slof", "max_softmax"} <= set(results.method)


def test_predictions_come_from_the_outputs_of_the_known_classes():
    sets = load_image_sets("mnist5k:0-1", ["mnist5k:2"], 32, 20)._replace(classes=["n01440764", "n02102040"])
    assert last_layer._find_known_outputs("resnet50", sets, 1000) == [0, 217]  # tench, springer
    assert last_layer._find_known_outputs("resnet50", sets._replace(classes=["cups", "mugs"]), 1000) is None


def test_own_head_scorer_gets_the_known_rows_of_a_head_on_average_pooled_features(rng):
    images, labels = rng.integers(0, 256, (6, 32, 32, 3), np.uint8), np.arange(6) % 2

    def score_with_react(model):
        features = extract(network := Backbone(model), images, ["gap", "gmp"])
        scorers = {"react": ReAct(percentile=100)}  # which clips nothing, so it is the energy
        fitted = fit_own_ensembles(
            scorers, network, labels, images, (features, features), [0, 217], "cpu", "gmp"
        )
        return fitted["react"].scores[:, -1], energy(features.logits[:, [0, 217]])

    torch.manual_seed(0)
    np.testing.assert_allclose(*score_with_react(timm.create_model("test_resnet")), atol=1e-5)
    with pytest.raises(UserError, match="requires the weight"):  # its head reads the class token
        score_with_react(timm.create_model("test_vit", img_size=32))


def test_scores_from_fixed_weights_match_scikit_learn(monkeypatch):
    sets = load_image_sets("mnist5k:0-1", ["mnist5k:6"], 32, n_tune=20)
    sets = sets._replace(train=sets.train[::8], labels=sets.labels[::8])
    model, _ = train_classifier(sets.train, sets.labels, name="resnet10", width=2, epochs=1, mirror=False)
    monkeypatch.setattr(last_layer, "load_image_sets", lambda *arguments: sets)
    monkeypatch.setattr(last_layer, "_load_backbone", lambda *arguments: Backbone(model))
    job = {"known": "", "unknown": [], "backbone": "small_cnn", "size": 32, "n_tune": 20, "splits": 1}
    results = last_layer.run_last_layer(**job, poolings=["gmp"], shrink=True)["results"]

    train, test = (extract(Backbone(model), images, ["gmp"]) for images in (sets.train, sets.test))
    X, new = (features.pooled["gmp"][-1].astype(float) for features in (train, test))

    def score_lof(X, metric):
        return -LocalOutlierFactor(metric=metric, novelty=True).fit(X).score_samples(new)

    def score_mahalanobis(X, new):
        means = np.stack([X[sets.labels == label].mean(0) for label in (0, 1)])
        gaussian = LedoitWolf(assume_centered=True).fit(X - means[sets.labels])
        return np.min([gaussian.mahalanobis(new - mean) for mean in means], axis=0)

    expected = {
        "slof": score_lof(X, "euclidean"),
        "slof_d": np.choose(
            test.logits.argmax(1), [score_lof(X[sets.labels == c], "cosine") for c in (0, 1)]
        ),
        "smahalanobis": score_mahalanobis(X, new),
        "smahalanobis_normalised": score_mahalanobis(normalize(X), normalize(new)),
    }
    rows = sets.split(20, 0)[1]
    actual = results.query("pooling == 'gmp'").set_index("method").auroc
    for method, scores in expected.items():
        auroc = roc_auc_score(np.repeat([0, 1], rows.shape[1]), scores[rows.ravel()])
        assert actual[method] == pytest.approx(auroc, abs=5e-4), method


@pytest.mark.parametrize("device", DEVICES)
def test_trained_network_gives_the_recorded_result(device):
    """Training amplifies rounding, so this catches only a large change. The test above is the exact one."""
    values = open_notebook("last_layer").values("quick") | {"poolings": ["crow"]}
    actual = last_layer.run_last_layer(backbone=values.pop("backbones")[0], **values, device=device)[
        "results"
    ]
    recorded = records.read_records("last_layer", "quick")["results"]
    both = actual.merge(recorded, "left", ["method", "pooling", "unknown", "tuned_on"], validate="1:1")
    assert (
        np.median(np.abs(both.auroc_x - both.auroc_y)) < 0.03
    )  # other processors and libraries round differently
