import inspect

import pytest
import torch
from conftest import DEVICES
from plain import build_plain_pair_network, route_plainly
from torch.nn import functional as F
from torch.testing import assert_close

from ood.device import full_precision
from ood.models.capsules import margin_loss, route, squash
from ood.models.fourier import convolve_by_fourier
from ood.models.pair_networks import CNN, NETWORKS, CapsNet, Memo
from ood.training import step_optimisers


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def create_double_tensors(*shapes, device="cpu"):
    return [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(actual, plain, inputs):
    assert_close(actual, plain)
    gradient = torch.randn_like(plain)
    assert_close(torch.autograd.grad(actual, inputs, gradient), torch.autograd.grad(plain, inputs, gradient))


def create_batch(n=16):
    return torch.rand(n, 1, 36, 36), torch.rand(n, 10).topk(2).indices


def test_squash_by_hand_and_at_zero():
    assert_close(squash(torch.tensor([3.0, 4.0])), torch.tensor([0.6, 0.8]) * 25 / 26)
    zero = torch.zeros(8, requires_grad=True)
    squash(zero).sum().backward()
    assert not squash(zero).any() and zero.grad.abs().max() < 1e-5


def test_margin_loss_matches_hand_computed_value():
    lengths = torch.tensor([[0.95, 0.5, 0.3, 0.1, 0, 0, 0, 0, 0, 0]])
    assert margin_loss(lengths, torch.tensor([[0, 1]])).item() == pytest.approx(0.4**2 + 0.2**2 / 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("iterations", [1, 2, 3])
def test_routing_equals_the_textbook_in_value_and_gradient(iterations, device):
    u, weight = create_double_tensors((5, 8, 6), (3, 8, 6, 16), device=device)
    actual, couplings = route(u / 4, weight, iterations, torch.ones(3).to(u))
    plain, last = route_plainly(u / 4, weight, iterations)
    assert_same_with_gradients(actual, plain, [u, weight])
    assert_close(couplings[-1], last.transpose(0, 1))
    assert_close(couplings[0], torch.full((3, 5, 6), 1 / 3).to(u))


def test_absent_capsule_equals_routing_without_it():
    u, weight = create_double_tensors((5, 8, 6), (3, 8, 6, 16))
    actual, _ = route(u / 4, weight, 3, torch.tensor([1.0, 0, 1]).to(u))
    assert not actual[:, 1].any()
    assert_same_with_gradients(actual[:, ::2], route_plainly(u / 4, weight[::2], 3)[0], [u, weight])


@pytest.mark.parametrize("size, stride", [(9, 1), (13, 1), (36, 1), (18, 2), (28, 2)])
def test_fourier_convolution_equals_the_plain_one(size, stride, monkeypatch):
    monkeypatch.setattr("ood.models.fourier.MAX_TILE_ELEMENTS", 2000)
    x, weight = create_double_tensors((2, 3, size, size), (4, 3, 9, 9))
    assert_same_with_gradients(
        convolve_by_fourier(x, weight, stride), F.conv2d(x, weight, stride=stride), [x, weight]
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_each_network_equals_its_plain_form(name, monkeypatch):
    monkeypatch.setattr("ood.models.capsules.MAX_ROUTING_ELEMENTS", 50_000)
    model, (x, labels), found = NETWORKS[name](16).double().eval(), create_batch(), []
    for each in (model, build_plain_pair_network(model)):
        loss = sum(each.losses(x.double(), labels))
        found.append((loss, torch.autograd.grad(loss, list(each.parameters()))))
    assert_close(*found)


def get_weight_shapes(module):
    return [tuple(weight.shape) for weight in module.parameters() if weight.ndim > 1]


def test_networks_have_the_papers_shapes():
    with torch.device("meta"):
        cnn, capsnet, memo = CNN(), CapsNet(), Memo()
        assert [head.shape for model in (cnn, capsnet, memo) for head in model(create_batch()[0])] == [
            (16, 10)
        ] * 4
    later, decoder = [(256, 128, 9, 9), (256, 256, 9, 9)], [(512, 160), (1024, 512), (1296, 1024)]
    assert get_weight_shapes(cnn) == [(128, 1, 9, 9), *later, (1024, 9216), (10, 1024)]
    assert get_weight_shapes(capsnet) == [(256, 1, 9, 9), (256, 256, 9, 9), (10, 8, 3200, 16), *decoder]
    assert get_weight_shapes(memo) == [
        *[(128, 1, 9, 9), *later, (10, 8, 1152, 16)],
        *[(128, 1, 3, 3), (128, 128, 3, 3), (2304, 9216), (1024, 2304), (1296, 1024)],
        *decoder,
        *[(128, 11, 9, 9), *later, (1024, 9216), (160, 1024)],
    ]


@pytest.mark.parametrize(
    "rates, warming_up, expected",
    [
        ((1, 0), False, {"maps", "routing", "decoder"}),
        ((0, 1), False, {"maps", "routing", "memo_decoder", "memo_maps", "memo_head"}),
        ((1, 1), True, {"maps", "routing", "decoder"}),
    ],
)
def test_each_optimiser_updates_its_weights_from_its_own_loss(rates, warming_up, expected):
    model, (x, labels) = Memo(8).double().eval(), create_batch(4)
    before = {name: w.clone() for name, w in model.named_parameters()}
    losses = model.losses(x.double(), labels, warming_up)
    (gradient,) = torch.autograd.grad(losses[rates.index(1)], model.routing.weight, retain_graph=True)
    step_optimisers(
        losses, [torch.optim.SGD(*pair) for pair in zip(model.get_parameter_groups(), rates, strict=True)]
    )
    assert {
        name.split(".")[0] for name, w in model.named_parameters() if not w.equal(before[name])
    } == expected
    assert_close(before["routing.weight"] - model.routing.weight, gradient)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NETWORKS)
def test_predictions_are_independent_of_labels_and_batch(name, device):
    model, x = NETWORKS[name](16).to(device).eval(), create_batch()[0].to(device)
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    with full_precision(x.device):
        assert_close([head[3:4] for head in model(x)], model(x[3:4]))


def test_reset_output_gives_the_withheld_digit_the_mean_logit_of_the_others():
    model, x = CNN(8).eval(), create_batch()[0]
    torch.nn.init.normal_(model.layers[-1].bias)
    (before,) = model(x)
    model.reset_output(6)
    (after,), others = model(x), torch.arange(10) != 6
    assert_close(after[:, 6], before[:, others].mean(1))
    assert after[:, others].equal(before[:, others])


@pytest.mark.parametrize("hidden_layer, input_count", [(True, 256), (False, 6 * 6 * 8)])
def test_cnn_can_score_by_squashed_length(hidden_layer, input_count):
    model, (x, labels) = CNN(8, "margin", "length", hidden_layer).eval(), create_batch()
    assert get_weight_shapes(model)[-1] == (160, input_count)
    squared = model.layers(x).view(-1, 10, 16).square().sum(2)
    assert_close(model(x), [squared / (1 + squared)])
    assert_close(model.losses(x, labels), [margin_loss(squared / (1 + squared), labels)])


def test_capsnet_can_score_by_the_sum_before_the_squash():
    inputs = torch.randn(4, 10, 16, dtype=torch.float64) / 4
    scores = CapsNet(8, score="logit").compute_scores(squash(inputs))
    assert_close(scores, inputs.sum(2).sigmoid(), atol=1e-5, rtol=0)


def test_capsnet_without_squash_or_routing_is_linear_in_its_maps():
    layer, maps = CapsNet(8, iterations=1, squashed=False).routing, torch.randn(3, 8, 10, 10)
    assert_close(layer(maps), torch.einsum("jdie,ndi->nje", layer.weight, maps.flatten(2)) / 10)
