"""Taps, poolings and input perturbation."""

import math

import numpy as np
import pytest
import timm
import torch
from conftest import DEVICES
from numpy.testing import assert_allclose
from torch import nn
from torch.testing import assert_close

from ood import data
from ood import device as hardware
from ood.errors import UserError
from ood.metrics import evaluate
from ood.models import pooling
from ood.models.backbone import Backbone, pretrained
from ood.models.classifier import train_classifier
from ood.models.delf import train_attention
from ood.models.features import extract
from ood.models.perturbation import odin, perturbed_features
from ood.scorers import LOF, Mahalanobis, PerLayer, max_softmax

ALL_POOLINGS = [*pooling.POOLINGS, "delf"]


@pytest.fixture(scope="module")
def digits():
    return data.load("mnist5k", "train").take(slice(0, 1600, 4))


@pytest.fixture(scope="module")
def model(digits):
    return train_classifier(*digits, name="resnet10", width=4, epochs=3, mirror=False)[0]


@pytest.fixture(scope="module")
def images():
    return data.load("mnist5k", "test").images[::20]


def convert_to_pixels(images):
    return torch.tensor(images).permute(0, 3, 1, 2) / 255


def test_poolings_match_hand_computed_values():
    maps = torch.tensor([[[[3.0, 0], [0, 1]], [[1, 0], [-5, 0]], [[0, 0], [0, 0]]]])
    assert pooling.gap_and_gmp(maps).tolist() == [[1, -1, 0, 3, 1, 0]]
    assert_allclose(pooling.gem(maps), [[7 ** (1 / 3), 0.25 ** (1 / 3), 0]], rtol=1e-6)
    first, last = (math.sqrt(activity / math.sqrt(17)) for activity in (4, 1))
    assert_allclose(
        pooling.crow(maps), [[math.log(1.5) * (3 * first + last), math.log(3) * first, 0]], rtol=1e-6
    )
    assert maps.min() == -5  # nothing was changed in place


def test_scda_keeps_the_largest_region_and_all_of_a_constant_map():
    row = torch.tensor([9.0, 0, 5, 7, 0, 0, 0]).view(1, 1, 1, 7)
    assert_allclose(pooling.scda(torch.cat([row, torch.full_like(row, -2)])), [[6, 7], [-2, -2]], rtol=1e-6)


def test_gem_interpolates_between_average_and_maximum():
    maps = 1000 * torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    assert_close(pooling.gem(maps, 1), pooling.gap(maps))
    assert_close(pooling.gem(maps, 1e4), pooling.gmp(maps), rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", pooling.POOLINGS)
def test_zero_maps_pool_to_zero(name):
    assert not pooling.POOLINGS[name](torch.zeros(2, 3, 4, 4)).any()


@pytest.mark.parametrize("device", DEVICES)
def test_features_are_batch_invariant(model, digits, images, device):
    network = Backbone(model).to(device)
    attention = train_attention(network, *digits.take(slice(None, None, 8)))
    together, alone = (extract(network, each, ALL_POOLINGS, attention) for each in (images, images[7:8]))
    for name in ALL_POOLINGS:
        for many, one in zip(together.pooled[name], alone.pooled[name], strict=True):
            assert_allclose(many[7:8], one, rtol=1e-3, atol=1e-4)


def test_delf_attends_to_the_discriminative_position(rng):
    class Pixels(nn.Linear):
        def forward_features(self, x):
            return x

        forward_head = forward_features

    labels, images = np.arange(640) % 2, rng.integers(0, 256, (640, 4, 4, 3), np.uint8)
    images[..., 0] = 0
    images[:, 1, 2] = np.c_[
        np.full(640, 255), 255 * labels, 255 * labels
    ]  # the only red pixel encodes the class
    (delf,) = train_attention(Backbone(Pixels(1, 1)), images, labels)
    weights = delf.attention(convert_to_pixels(images)).mean((0, 1))
    assert weights[1, 2] > 3 * weights.median()


def test_later_in_place_relu_cannot_change_a_tap(images):
    class InPlaceModel(nn.Sequential):
        feature_info = ({"module": "0"}, {"module": "1"})
        forward_features, forward_head = nn.Sequential.forward, staticmethod(pooling.gap)

    model = InPlaceModel(nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True))
    nn.init.constant_(model[0].weight, -1), nn.init.zeros_(model[0].bias)
    first, last = extract(Backbone(model), images).pooled["gap"]
    assert (first < 0).all() and not last.any()


@pytest.mark.parametrize(
    "name, options",
    [
        ("test_resnet", {}),
        ("test_efficientnet", {}),
        ("test_convnext", {}),
        ("test_vit", {"img_size": 64}),
        ("swin_tiny_patch4_window7_224", {"img_size": 64, "depths": (1, 1, 1, 1)}),
    ],
)
def test_taps_match_timm_intermediates(rng, name, options):
    torch.manual_seed(0)
    model, images = timm.create_model(name, **options).eval(), rng.integers(0, 256, (3, 64, 64, 3), np.uint8)
    actual = extract(Backbone(model, [0.5], [0.25]), images, ["gmp"])
    x = (convert_to_pixels(images) - 0.5) / 0.25
    with torch.no_grad():
        assert_allclose(actual.logits, model(x), atol=1e-4)
        expected = model.forward_intermediates(x, intermediates_only=True)
    assert len(actual.pooled["gmp"]) == len(expected) > 2
    for actual_values, reference in zip(actual.pooled["gmp"][:-1], expected, strict=False):
        assert_allclose(actual_values, reference.amax((2, 3)), atol=1e-4, rtol=1e-3)


def test_invalid_arguments_raise_user_error(model, images):
    network = Backbone(model)
    for arguments, cause in [
        ((images, ["GeM"]), "Did you mean 'gem'"),
        ((images, ["delf"]), "needs an attention"),
        ((images / 255,), "must be uint8"),
        ((images.transpose(0, 3, 1, 2),), "N x H x W x C"),
    ]:
        with pytest.raises(UserError, match=cause):
            extract(network, *arguments)
    with pytest.raises(UserError, match=r"Did you mean 'resnet50\.a1_in1k'"):
        pretrained("resnet-50.a1_in1k")


def test_mixed_precision_is_opt_in_and_changes_auroc_little(model, digits, monkeypatch):
    monkeypatch.setattr(hardware, "get_training_dtype", lambda device: torch.bfloat16)
    test, aurocs = data.load("mnist5k", "test").take(slice(None, None, 2)), []
    for mixed in (False, True):
        known, new = (
            extract(Backbone(model), x.images, mixed=mixed).pooled["gap"][-1] for x in (digits, test)
        )
        scores = Mahalanobis().fit(known, digits.labels).outlier_score(new)
        aurocs.append(evaluate(scores[test.labels < 4], scores[test.labels >= 4])["auroc"])
    assert 0 < abs(aurocs[0] - aurocs[1]) < 0.015


@pytest.mark.parametrize("device", DEVICES)
def test_odin_and_max_softmax_ranks_match_pytorch_ood(model, images, device):
    from pytorch_ood.detector import ODIN, MaxSoftmax
    from scipy.stats import spearmanr

    network = Backbone(model).to(device)
    plain = max_softmax(extract(network, images).logits)
    assert np.array_equal(
        plain.argsort(), MaxSoftmax(model).predict(convert_to_pixels(images)).detach().argsort()
    )
    assert_allclose(odin(network, images, 1, [0])[0], plain, atol=1e-4)
    for temperature in (1, 100):
        reference = ODIN(model, eps=0.02, temperature=temperature).predict(convert_to_pixels(images)).detach()
        before, after = odin(network, images, temperature, [0, 0.02])
        assert spearmanr(after, reference).statistic > max(0.999, spearmanr(before, reference).statistic)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_perturbation_works_with_gradients_disabled(model, digits, images, mode):
    def run():
        network = Backbone(model)
        known, new = (extract(network, each).pooled["gap"] for each in (digits.images, images))
        gradients = [PerLayer(scorer).fit(known).score_gradients(new) for scorer in (Mahalanobis(), LOF())]
        moved = [perturbed_features(network, images, each, [0.01])[0][-1] for each in gradients]
        return odin(network, images), *moved

    expected = run()
    with mode():
        assert_close(run(), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_perturbed_features_equal_a_direct_implementation(model, digits, images, device):
    network = Backbone(model).to(device)
    known, new = (extract(network, each).pooled["gap"] for each in (digits.images, images))
    ensemble = PerLayer(Mahalanobis(shrink=True)).fit(known, digits.labels)
    (moved,) = perturbed_features(network, images, ensemble.score_gradients(new), [0.002])
    assert (ensemble.outlier_scores(moved) < ensemble.outlier_scores(new)).mean() > 0.95

    def third_tap(x):
        return model.stages[:2](model.stem(4 * (x - 0.5))).mean((2, 3))

    means, precision, *_ = ensemble.scorers_[2].gaussians_[0]
    x = convert_to_pixels(images).requires_grad_()
    offsets = third_tap(x)[:, None] - means.cpu()
    (slope,) = torch.autograd.grad((offsets @ precision.cpu() * offsets).sum(2).amin(1).sum(), x)
    assert_allclose(moved[2], third_tap(x - 0.002 * slope.sign()).detach(), atol=1e-4)
