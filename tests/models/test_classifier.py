import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICES
from torch.testing import assert_close

from ood import data
from ood.errors import UserError
from ood.models.classifier import augment_images, train_classifier
from ood.models.muon import orthogonalise
from ood.models.resnet import Conv3x3, ResNet


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50", "resnet101"])
def test_parameter_count_matches_torchvision_except_stem(name):
    from torchvision.models import get_model

    with torch.device("meta"):
        ours, theirs = ResNet(name), get_model(name, num_classes=10)
    counts = [sum(weight.numel() for weight in model.parameters()) for model in (ours, theirs)]
    assert counts[1] - counts[0] == 64 * 3 * (7 * 7 - 3 * 3)
    assert ours.forward_features(torch.empty(1, 3, 32, 32, device="meta")).shape[2:] == (4, 4)


def test_unknown_resnet_name_suggests_closest():
    with pytest.raises(UserError, match="Did you mean 'resnet18'"):
        ResNet("resnet-18")


def test_orthogonalise_keeps_singular_vectors_and_equalises_singular_values():
    torch.manual_seed(0)
    matrix = torch.linspace(0.1, 1, 16)[:, None] * torch.randn(16, 100)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    singular_values = left.T @ orthogonalise(matrix[None])[0] @ right.T
    assert_close(singular_values, singular_values.diag().diag(), atol=1e-3, rtol=0)
    assert singular_values.diag().min() > 0.6 and singular_values.diag().max() < 1.25


def test_augmentation_shifts_and_mirrors_each_image_independently():
    torch.manual_seed(0)
    images = torch.zeros(400, 11, 11, 1, dtype=torch.uint8)
    images[:, 5, 2] = 255
    mirrored = torch.arange(400) % 2 == 1
    image_indices, _, rows, columns = (augment_images(images, mirrored) == 1).nonzero().T
    assert image_indices.tolist() == list(range(400))
    columns = torch.where(mirrored, 10 - columns, columns)
    assert set(zip(rows.tolist(), columns.tolist(), strict=True)) == {
        (r, c) for r in range(3, 8) for c in range(5)
    }
    assert augment_images(images[:, :8, :8], mirrored, scale=0.5).shape == (400, 1, 4, 4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_classifier_learns_the_digits(device):
    digits, test = data.load("mnist5k", "train").take(slice(None, None, 4)), data.load("mnist5k", "test")
    model, history = train_classifier(
        *digits, name="resnet10", width=8, epochs=3, mirror=False, device=device
    )
    logits = model(torch.tensor(test.images, device=device).permute(0, 3, 1, 2) / 255)
    assert np.mean(logits.argmax(1).cpu().numpy() == test.labels) > 0.8
    assert list(history.epoch) == [1, 2, 3]


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (4, 1), (2, 2)])
def test_padding_only_weights_have_zero_gradient_in_bfloat16(shape):
    torch.manual_seed(0)
    conv, x = Conv3x3(8, 16, stride=2), torch.randn(17, 8, *shape)
    conv.to(memory_format=torch.channels_last)
    (plain,) = torch.autograd.grad(F.conv2d(x, conv.weight, stride=2, padding=1).sum(), conv.weight)
    for _ in range(20):  # the fault is to return whatever was in memory
        torch.full((2**16,), torch.nan)
        with torch.autocast("cpu", torch.bfloat16):
            total = conv(x).sum()
        assert_close(torch.autograd.grad(total, conv.weight)[0], plain, atol=0.1, rtol=0.02)


def test_training_handles_small_images_and_remainder_batch(rng):
    images = rng.integers(0, 256, (33, 8, 8, 3), np.uint8)
    _, history = train_classifier(images, np.arange(33) % 2, name="resnet10", width=2, epochs=1)
    assert np.isfinite(history.training_loss).all()


@pytest.mark.parametrize(
    "optimiser, expected", [("muon", [1.360792, 1.453499, 1.366151]), ("sgd", [1.398719, 1.374844, 1.245346])]
)
def test_early_losses_match_code_of_recorded_studies(monkeypatch, optimiser, expected):
    """The expected losses are from commit 49a3edf. Six steps are too few to amplify rounding differences."""
    monkeypatch.setattr("ood.device.get_training_dtype", lambda device: torch.float32)
    digits = data.load("mnist5k", "train")
    digits = digits.take(digits.labels < 4).take(slice(None, None, 50))
    _, history = train_classifier(*digits, name="resnet10", width=4, epochs=3, optimiser=optimiser)
    np.testing.assert_allclose(history.training_loss, expected, rtol=2e-5)
