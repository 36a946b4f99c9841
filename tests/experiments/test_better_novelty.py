import numpy as np
import pandas as pd
import pytest
import timm
import torch
from conftest import DEVICES, save_set
from sklearn.covariance import EmpiricalCovariance, LedoitWolf
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import normalize
from torch.distributions import Bernoulli, Normal, kl_divergence
from torch.testing import assert_close

from ood import data
from ood.errors import UserError
from ood.experiments.better_novelty import run_better_novelty
from ood.experiments.descriptions import fit_autoencoder
from ood.models.autoencoder import as_input
from ood.models.backbone import pretrained
from ood.models.features import embed
from ood.models.gradients import gradient_histograms, straighten
from ood.models.wide_autoencoder import VariationalAutoencoder, WideAutoencoder
from ood.sweep import records

ONE = {"dataset": "mnist5k", "digit": 8, "n_known": 1, "seed": 0}


@pytest.mark.parametrize("turns, direction", [(0, 0), (-1, 3), (2, 6), (1, 9)])
def test_edge_is_binned_by_gradient_direction(turns, direction):
    edge = (torch.arange(28) >= 14).float().expand(1, 1, 28, 28).rot90(turns, (2, 3))
    assert gradient_histograms(edge).view(12, -1)[direction].norm() == pytest.approx(1, abs=1e-4)


def test_deskewing_inverts_translation_and_shear():
    y, x = torch.meshgrid(torch.arange(28.0) - 13.5, torch.arange(28.0) - 13.5, indexing="ij")
    upright, leaning = (
        torch.exp(-(y**2) / 30 - (x - shear * y - shift) ** 2 / 8) for shear, shift in ((0, 0), (0.5, 2))
    )
    first, second = straighten(torch.stack([upright, leaning])[:, None])
    assert (first - second).abs().max() < 0.06 < 0.5 < (upright - leaning).abs().max()


def test_blank_image_and_single_pixel_have_finite_features():
    images = torch.zeros(2, 3, 12, 20)
    images[1, :, 4, 7] = 1
    assert gradient_histograms(straighten(images)).isfinite().all()


def test_elbo_matches_torch_distributions():
    model, x = VariationalAutoencoder(3, (1, 8, 8)).eval(), torch.rand(4, 1, 8, 8).round()
    mean, std = model.encoder(x), (model.log_variance(model.encoder[:-1](x)) / 2).exp()
    likelihood = Bernoulli(logits=model.decoder(mean)).log_prob(x).sum((1, 2, 3))
    assert_close(
        64 * model.negative_elbo(x), kl_divergence(Normal(mean, std), Normal(0, 1)).sum(1) - likelihood
    )


def test_pixel_neighbours_with_two_known_classes_match_scikit_learn():
    actual = run_better_novelty(**ONE | {"digit": 9, "n_known": 2}, model="pixels")["results"].set_index(
        "score"
    )
    train, test = data.load("mnist5k", "train").hold_out(1 / 6, 0)[0], data.load("mnist5k", "test")
    search = NearestNeighbors(n_neighbors=1, metric="cosine")
    search.fit(as_input(train.images[np.isin(train.labels, [9, 0])]).flatten(1))
    scores = search.kneighbors(as_input(test.images).flatten(1))[0]
    assert actual.auroc["knn"] == pytest.approx(
        roc_auc_score(~np.isin(test.labels, [9, 0]), scores), abs=1e-4
    )


def test_mirror_averaged_pretrained_features_match_scikit_learn():
    torch.manual_seed(0)
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), "weights", safe_serialization=True)
    job = ONE | {"model": "local-dir:weights", "size": 32, "n_fit": 100, "mirror_average": True}
    actual = run_better_novelty(**job)["results"].set_index("score").auroc
    train, test = data.load("mnist5k", "train").hold_out(1 / 6, 0)[0], data.load("mnist5k", "test")
    network = pretrained("local-dir:weights", 32, "cpu")
    fitted, scored = (
        normalize(embed(network, images, True)[0] + embed(network, images[:, :, ::-1].copy(), True)[0])
        for images in (train.images[train.labels == 8][:100], test.images)
    )
    expected = roc_auc_score(test.labels != 8, LedoitWolf().fit(fitted).mahalanobis(scored))
    assert actual.mahalanobis_shrunk == pytest.approx(expected, abs=1e-3)


def test_validation_metrics_are_independent_of_test_set(rng):
    digits = data.load("mnist5k", "test").take(slice(0, 300))
    actual = []
    for images in (digits.images, rng.permutation(digits.images)):
        save_set("own", ["train"], **digits._asdict())
        save_set("own", ["test"], images=images, labels=digits.labels)
        actual.append(
            run_better_novelty(**ONE | {"dataset": "own", "digit": 1}, model="vae", bottleneck=4, epochs=2)
        )
    real, shuffled = (each["results"] for each in actual)
    np.testing.assert_allclose(real.validation_auroc, shuffled.validation_auroc, atol=1e-3)
    assert (real.auroc != shuffled.auroc).all()


def test_n_known_of_all_classes_raises_user_error():
    with pytest.raises(UserError, match="leaves no unknown class"):
        run_better_novelty(**ONE | {"n_known": 10}, model="pixels")


def test_bottleneck_of_one_omits_the_cosine_scores():
    scores = set(run_better_novelty(**ONE, model="wide", bottleneck=1, epochs=1)["results"].score)
    assert {"hybrid", "knn_euclidean"} <= scores and not {"knn", "lof", "fisher_lof"} & scores


@pytest.mark.parametrize("device", DEVICES)
def test_fixed_features_give_the_recorded_result(device):
    expected = records.read_records("better_novelty", "quick")["results"].query("model == 'gradients'")
    actual = run_better_novelty(**ONE, model="gradients", device=device)["results"]
    assert actual.method.tolist() == expected.method.tolist()
    np.testing.assert_allclose(actual.auroc, expected.auroc, atol=2e-4)


@pytest.mark.parametrize(
    "model, expected_loss", [("wide", 0.31593), ("denoising", 0.33612), ("vae", 0.35857)]
)
def test_loss_after_two_epochs_is_unchanged(monkeypatch, model, expected_loss):
    """The records hold no losses, and their AUROCs depend on rounding. These float32 losses are of release 0.1.0."""
    monkeypatch.setattr("ood.device.get_training_dtype", lambda device: torch.float32)
    digits = data.load("mnist5k", "train")
    images = as_input(digits.images[digits.labels == 8])
    outputs = fit_autoencoder(model, images, bottleneck=32, epochs=2, seed=0).examine(images)
    assert outputs.cross_entropy.mean() == pytest.approx(expected_loss, rel=1e-4)


def test_scores_from_fixed_weights_match_scikit_learn(monkeypatch):
    torch.manual_seed(0)
    model = WideAutoencoder(8)
    monkeypatch.setattr("ood.experiments.better_novelty.fit_autoencoder", lambda *arguments: model)
    actual = run_better_novelty(**ONE, model="wide")["results"].set_index("score").auroc
    recorded = records.read_records("better_novelty", "quick")["results"].query("model == 'wide'")
    assert actual.index.tolist() == recorded.score.tolist()

    train, validation = data.load("mnist5k", "train").hold_out(1 / 6, 0)
    test = data.load("mnist5k", "test")
    latent = model.examine(as_input(train.images[train.labels == 8])).latent.astype(float)

    def compute_scores(images):
        vectors, cross_entropy, squared_error = model.examine(as_input(images))
        lof = LocalOutlierFactor(20, metric="cosine", novelty=True).fit(latent)
        scores = {
            "reconstruction": cross_entropy,
            "squared_error": squared_error,
            "relative_error": squared_error / ((images / 255) ** 2).mean((1, 2, 3)),
            "knn": NearestNeighbors(metric="cosine").fit(latent).kneighbors(vectors, 1)[0][:, 0],
            "knn_euclidean": NearestNeighbors().fit(latent).kneighbors(vectors, 5)[0][:, -1],
            "lof": -lof.score_samples(vectors.astype(float)),
            "mahalanobis": EmpiricalCovariance().fit(latent).mahalanobis(vectors) ** 0.5,
        }
        return pd.DataFrame(scores)

    reference, scores = compute_scores(validation.images[validation.labels == 8]), compute_scores(test.images)
    scaled = scores / reference.std()
    rank = pd.DataFrame(
        1 + (reference.to_numpy()[:, None] >= scores.to_numpy()).sum(0), columns=scores.columns
    )
    expected = scores.assign(
        hybrid=scaled.reconstruction + scaled.mahalanobis,
        fisher=-rank.reconstruction * rank.mahalanobis,
        fisher_relative=-rank.relative_error * rank.mahalanobis,
        fisher_knn=-rank.relative_error * rank.knn,
        fisher_lof=-rank.relative_error * rank.lof,
    )
    for score, auroc in actual.items():
        column = expected[score.removesuffix("_plain")]
        assert auroc == pytest.approx(roc_auc_score(test.labels != 8, column), abs=5e-4), score
