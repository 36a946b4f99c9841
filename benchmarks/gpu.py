"""Training steps and neighbour scorers beside plain eager PyTorch: python benchmarks/gpu.py --device cuda

The data are synthetic. The plain side has PyTorch's default precision: float32, with TF32 convolutions.
Learning rates are 0, so that both sides keep equal weights and must report the same loss.
"""

import argparse
from collections.abc import Callable
from copy import deepcopy
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from plain import build_plain_pair_network, compute_plain_losses
from timing import ResultTable
from torch import Tensor, nn
from torch.optim import SGD, Adadelta, Adam, Optimizer

from ood.device import select_device
from ood.models.autoencoder import build_plain_autoencoder, swap_in_fast_layers
from ood.models.classifier import WEIGHT_DECAY, augment_images
from ood.models.pair_networks import CapsNet
from ood.models.resnet import ResNet
from ood.scorers import KNN, LOF
from ood.training import Trainer

STEP_COUNT = 10
type Sides = tuple[Callable, Callable]  # ours and the plain one


def run_our_steps(trainer: Trainer) -> float:
    trainer.shuffle(0)
    return trainer.run_steps(STEP_COUNT)


def run_plain_steps(loss: Callable, optimiser: Optimizer, data: list[Tensor]) -> float:
    losses = []
    for batch in zip(*(tensor.chunk(STEP_COUNT) for tensor in data), strict=True):
        optimiser.zero_grad()
        losses.append(loss(*batch))
        losses[-1].backward()
        optimiser.step()
    return torch.stack(losses).mean().item()


def prepare_steps(model: nn.Module, ours: tuple, plain: tuple, data: list[Tensor]) -> Sides:
    """`ours` and `plain` are each a loss function and an optimiser."""
    trainer = Trainer(model, *ours, data, len(data[0]) // STEP_COUNT, cuda_graph=True)
    return partial(run_our_steps, trainer), partial(run_plain_steps, *plain, data)


def prepare_resnet(name: str, batch_size: int, device: torch.device) -> Sides:
    model = ResNet(name).to(device)
    plain = deepcopy(model).to(memory_format=torch.contiguous_format)
    images = torch.randint(256, (STEP_COUNT * batch_size, 32, 32, 3), dtype=torch.uint8, device=device)
    labels = torch.randint(10, (len(images),), device=device)

    def compute_loss(network: ResNet, batch: Tensor, targets: Tensor) -> Tensor:
        x = augment_images(batch, mirrored=targets % 2 == 1)
        return F.cross_entropy(network(x if network is model else x.contiguous()), targets)

    build_optimiser = partial(SGD, lr=0.0, momentum=0.9, weight_decay=WEIGHT_DECAY, nesterov=True)
    return prepare_steps(
        model,
        (partial(compute_loss, model), build_optimiser(model.parameters(), fused=True)),
        (partial(compute_loss, plain), build_optimiser(plain.parameters())),
        [images, labels],
    )


def prepare_capsnet(width: int, batch_size: int, device: torch.device) -> Sides:
    model = CapsNet(width).to(device)
    plain = build_plain_pair_network(model)
    images = torch.rand(STEP_COUNT * batch_size, 1, 36, 36, device=device)
    return prepare_steps(
        model,
        (model.losses, Adam(model.parameters(), 0.0, fused=True)),
        (lambda *batch: plain.losses(*batch)[0], Adam(plain.parameters(), 0.0)),
        [images, torch.randint(10, (len(images), 2), device=device)],
    )


def prepare_autoencoder(bottleneck: int, batch_size: int, device: torch.device) -> Sides:
    plain = build_plain_autoencoder(bottleneck).to(device)
    model = swap_in_fast_layers(deepcopy(plain))
    return prepare_steps(
        model,
        (model.loss, Adadelta(model.parameters(), 0.0, foreach=True)),
        (lambda x: compute_plain_losses(plain, x)[0], Adadelta(plain.parameters(), 0.0)),
        [torch.rand(STEP_COUNT * batch_size, 1, 28, 28, device=device)],
    )


def search_plainly(queries: Tensor, points: Tensor, k: int) -> list[Tensor]:
    tiles = [torch.cdist(tile, points).topk(k, largest=False) for tile in queries.split(8192)]
    return [torch.cat(parts) for parts in zip(*tiles, strict=True)]


def compute_plain_knn(X: Tensor, new: Tensor) -> Tensor:
    return search_plainly(new, X, 5)[0][:, -1]


def compute_plain_lof(X: Tensor, new: Tensor) -> Tensor:
    distances, rows = (each[:, 1:] for each in search_plainly(X, X, 21))
    k_distance = distances[:, -1]
    density = 1 / distances.maximum(k_distance[rows]).mean(1)
    distances, rows = search_plainly(new, X, 20)
    return density[rows].mean(1) * distances.maximum(k_distance[rows]).mean(1)


def prepare_scorer(scorer: type, plain: Callable, n: int, d: int, device: torch.device) -> Sides:
    """Both sides start from NumPy arrays, fit on `n` rows and score `n // 2`."""
    X, new = np.split(torch.randn(n + n // 2, d, device=device).numpy(force=True), [n])
    return (
        lambda: scorer(false_alarm_rate=None, device=str(device)).fit(X).outlier_score(new),
        lambda: plain(torch.as_tensor(X, device=device), torch.as_tensor(new, device=device)).numpy(
            force=True
        ),
    )


WORKLOADS = [  # the work, its input, the relative tolerance, and the function that prepares both sides
    (f"{STEP_COUNT} ResNet-18 steps", "SGD, batch 256", 0.05, partial(prepare_resnet, "resnet18", 256)),
    (f"{STEP_COUNT} ResNet-101 steps", "SGD, batch 256", 0.05, partial(prepare_resnet, "resnet101", 256)),
    (f"{STEP_COUNT} CapsNet steps", "width 256, batch 128", 0.05, partial(prepare_capsnet, 256, 128)),
    (f"{STEP_COUNT} autoencoder steps", "one model, batch 128", 1e-3, partial(prepare_autoencoder, 32, 128)),
    ("kNN", "50,000 × 2,048", 1e-4, partial(prepare_scorer, KNN, compute_plain_knn, 50_000, 2048)),
    ("LOF", "50,000 × 2,048", 1e-2, partial(prepare_scorer, LOF, compute_plain_lof, 50_000, 2048)),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=select_device, default="cuda")
    parser.add_argument("--record", action="store_true", help="replace the rows on the Speed page")
    parser.add_argument("--commit", default="", help="the commit to record, outside a git checkout")
    arguments = parser.parse_args()
    table = ResultTable("gpu", arguments.device, arguments.commit)
    for work, case, rtol, prepare_sides in WORKLOADS:
        torch.manual_seed(0)
        table.add_comparison(work, case, *prepare_sides(arguments.device), rtol=rtol)
        table.save_records()
        torch.cuda.empty_cache()
