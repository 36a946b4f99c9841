"""Features and perturbations against timm and plain PyTorch: python benchmarks/networks.py

It needs the image directory `imagenette`, and downloads two pretrained networks on first use.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import numpy as np
import timm
import torch
from PIL import Image
from pytorch_ood.detector import ODIN
from timing import CPU, ResultTable
from torch import Tensor, nn

from ood import data
from ood.data import ImageFiles
from ood.data.selection import select_images
from ood.device import get_training_dtype
from ood.experiments.ensembles import EPSILONS, SquaredMahalanobis
from ood.models.backbone import Backbone, pretrained
from ood.models.features import extract
from ood.models.perturbation import odin, perturbed_features
from ood.models.pooling import POOLINGS
from ood.models.resnet import ResNet
from ood.scorers import PerLayer

EPSILON_VALUES = [setting["epsilon"] for setting in EPSILONS]  # the first is 0


def split_batches(images: np.ndarray, size: int = 64) -> tuple[Tensor, ...]:
    """Return float batches, as torchvision's `ToTensor` and a data loader would."""
    return (torch.tensor(images).permute(0, 3, 1, 2).contiguous() / 255).split(size)


def extract_our_features(network: Backbone, mixed: bool, images: np.ndarray) -> list[float]:
    """Return the norm of each feature matrix, on which both sides must agree."""
    pooled = extract(network, images, list(POOLINGS), mixed=mixed).pooled
    return [np.linalg.norm(layer) for layers in pooled.values() for layer in layers]


@torch.no_grad()
def extract_plain_features(
    model: nn.Module, batch_size: int, layout: torch.memory_format, images: np.ndarray
) -> list[float]:
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    pooled = []
    for x in split_batches(images, batch_size):
        last, stages = model.forward_intermediates(((x - mean) / std).to(memory_format=layout))
        pooled.append([pool(maps) for pool in POOLINGS.values() for maps in [*stages[:-1], last]])
    return [torch.linalg.vector_norm(torch.cat(parts)).item() for parts in zip(*pooled, strict=True)]


def build_timm_settings(weights: str) -> dict[str, Callable]:
    """Return timm's feature extraction in each memory layout and batch size."""
    settings = {}
    for layout_name, layout in {
        "channels first": torch.contiguous_format,
        "channels last": torch.channels_last,
    }.items():
        model = timm.create_model(weights, pretrained=True).eval().to(memory_format=layout)
        for size in (1, 4, 8, 24):
            settings[f"batches of {size}, {layout_name}"] = partial(
                extract_plain_features, model, size, layout
            )
    return settings


def run_our_search(network: Backbone, fitted: PerLayer, images: np.ndarray) -> np.ndarray:
    """Return the score for each epsilon, image and layer."""
    layers = extract(network, images).pooled["gap"]
    perturbed = perturbed_features(network, images, fitted.score_gradients(layers), EPSILON_VALUES[1:])
    return np.stack([fitted.outlier_scores(each) for each in (layers, *perturbed)])


def run_plain_search(model: ResNet, fitted: PerLayer, images: np.ndarray) -> np.ndarray:
    """For each epsilon and layer: forward as far as that layer, backward, and forward again."""

    def compute_score(x: Tensor, layer: int) -> Tensor:
        means, precision = fitted.scorers_[layer].gaussians_[0][:2]
        differences = model.stages[:layer](model.stem(4 * (x - 0.5))).mean((2, 3))[:, None] - means
        return (differences @ precision * differences).sum(2).amin(1)

    def score_perturbed(x: Tensor, layer: int, epsilon: float) -> Tensor:
        (gradient,) = torch.autograd.grad(compute_score(x.requires_grad_(), layer).sum(), x)
        return compute_score(x.detach() - epsilon * gradient.sign(), layer)

    layers = range(len(fitted.scorers_))
    scores = [
        [torch.cat([score_perturbed(x, layer, epsilon) for x in split_batches(images)]) for layer in layers]
        for epsilon in EPSILON_VALUES[1:]
    ]
    unperturbed = fitted.outlier_scores(
        extract(Backbone(model), images).pooled["gap"]
    )  # epsilon = 0 needs no gradient
    return np.stack([unperturbed, *np.transpose(scores, (0, 2, 1))])


def run_plain_odin(model: ResNet, images: np.ndarray) -> list[Tensor]:
    detectors = [ODIN(model, eps=epsilon, temperature=1) for epsilon in EPSILON_VALUES[1:]]
    return [torch.cat([each.predict(x).detach() for x in split_batches(images)]) for each in detectors]


def read_with_pillow(files: ImageFiles) -> np.ndarray:
    return np.stack([Image.open(path).convert("RGB").resize((files.size,) * 2) for path in files.paths])


if __name__ == "__main__":
    table, files = ResultTable("networks"), select_images("imagenette", "test").images
    table.add_comparison(
        "Reading photographs", "500 small files", np.asarray, read_with_pillow, files[:500], rtol=0
    )
    photographs = np.asarray(files[:24])
    for name, weights in {
        "ResNet-50": "resnet50.a1_in1k",
        "EfficientNet-B3": "efficientnet_b3.ra2_in1k",
    }.items():
        network, settings = pretrained(weights, device="cpu"), build_timm_settings(weights)
        for mixed in (False, True) if get_training_dtype(CPU) == torch.bfloat16 else (False,):
            case = f"{name}, {len(photographs)} photographs{', `mixed=True`' * mixed}"
            ours = partial(extract_our_features, network, mixed)
            table.add_comparison(
                "Features",
                case,
                ours,
                settings,
                photographs,
                rtol=0.05 if mixed else 1e-3,
                with_profile=not mixed,
            )

    torch.manual_seed(0)
    images, labels = data.load("cifar10", "test").take(slice(0, 300))
    model = ResNet("resnet18")
    network = Backbone(model)
    plain_model = deepcopy(model).to(memory_format=torch.contiguous_format).eval().requires_grad_(False)
    layers = extract(network, images[24:]).pooled["gap"]
    fitted = PerLayer(SquaredMahalanobis(shrink=True)).fit(layers, labels[24:])
    sides = partial(run_our_search, network, fitted), partial(run_plain_search, plain_model, fitted)
    table.add_comparison("Lee et al.'s ε search", "ResNet-18, 24 images", *sides, images[:24], rtol=0.02)
    sides = (
        lambda images: -1 / (1 + np.exp(odin(network, images, 1, EPSILON_VALUES[1:]))),
        partial(run_plain_odin, plain_model),
    )
    table.add_comparison("ODIN's ε search", "ResNet-18, 24 images", *sides, images[:24], rtol=1e-3)
    table.save_records()
