"""Capsules and routing by agreement (Sabour, Frosst and Hinton, 2017)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PRIMARY, DIGIT = 8, 16  # the dimensions of a primary capsule and of a digit capsule
CLASSES = 10
MAX_ROUTING_ELEMENTS = 2**22  # in one tensor on a CPU, where a larger one needs new pages in each step
type Activation = Callable[..., Tensor]  # (vectors, dim) -> vectors


def squash(s: Tensor, dim: int = -1) -> Tensor:
    """Keep each vector's direction, and map its length from L to L^2 / (1 + L^2)."""
    squared = s.square().sum(dim, keepdim=True)
    return s * ((squared + 1e-12).sqrt() / (1 + squared))


def keep_vectors(s: Tensor, dim: int = -1) -> Tensor:
    """Return `s` unchanged. Controls use this activation in place of `squash`."""
    return s


def compute_lengths(capsules: Tensor) -> Tensor:
    """Return the length of each of N x J x 16 capsules, which is its digit's score."""
    return torch.linalg.vector_norm(capsules, dim=2)


def route(
    u: Tensor, weight: Tensor, iterations: int, present: Tensor, activation: Activation = squash
) -> tuple[Tensor, list[Tensor]]:
    """Return the N x J x 16 outputs and each iteration's J x N x I couplings, from N x 8 x I inputs.

    Input i votes for output j with `u[i] @ weight[j, :, i]`. The votes are never stored: the inputs are
    weighted by the couplings first, and one matrix product then computes the weighted sum of their votes.
    Outputs that are not `present` have couplings of 0. As in the authors' code, the couplings have no gradient.
    """
    weight = weight.flatten(1, 2)  # J, (8, I), 16
    uniform = (present / present.sum()).view(-1, 1, 1)
    couplings, logits = [uniform.expand(-1, len(u), u.shape[2])], uniform.log()
    v = activation(uniform * (u.flatten(1) @ weight))  # J, N, 16
    for _ in range(iterations - 1):
        with torch.no_grad():
            logits = logits + (v @ weight.mT).unflatten(2, u.shape[1:]).mul_(u).sum(2)  # vote . output
            couplings.append(logits.softmax(0))
        v = activation((couplings[-1][:, :, None] * u).flatten(2) @ weight)
    return v.transpose(0, 1), couplings


def primary_capsules(maps: Tensor, activation: Activation = squash) -> Tensor:
    """Return N x 8 x I capsules from N x C x H x W `maps`: eight channels at one position are one capsule."""
    return activation(maps.contiguous().view(len(maps), PRIMARY, -1), dim=1)


class Routing(nn.Module):
    """The layer from feature maps, which hold the primary capsules, to N x 10 x 16 digit capsules."""

    present: Tensor

    def __init__(self, inputs: int, iterations: int = 3, activation: Activation = squash) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(CLASSES, PRIMARY, inputs, DIGIT) / inputs**0.5)
        self.register_buffer("present", torch.ones(CLASSES))
        self.iterations, self.activation = iterations, activation

    def forward(self, maps: Tensor) -> Tensor:
        u = primary_capsules(maps, self.activation)
        parts = u.split(max(1, MAX_ROUTING_ELEMENTS // (CLASSES * u[0].numel())) if u.is_cpu else len(u))
        return torch.cat(
            [route(x, self.weight, self.iterations, self.present, self.activation)[0] for x in parts]
        )


def encode_multi_hot(labels: Tensor) -> Tensor:
    """Encode N x 2 labels as N x 10 zeros and ones."""
    return F.one_hot(labels, CLASSES).amax(1).float()


def margin_loss(lengths: Tensor, labels: Tensor) -> Tensor:
    """Penalise lengths below 0.9 for the digits in `labels` and, with half the weight, above 0.1 for the others."""
    targets = encode_multi_hot(labels)
    losses = targets * (0.9 - lengths).relu() ** 2 + (1 - targets) * (lengths - 0.1).relu() ** 2 / 2
    return losses.sum(1).mean()


def compute_sigmoid_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the binary cross-entropy, summed over the ten digits."""
    return F.binary_cross_entropy_with_logits(logits, encode_multi_hot(labels)) * CLASSES


def mask_capsules(capsules: Tensor, digits: Tensor) -> Tensor:
    """Return (N K) x 10 x 16: for each of the N x K `digits`, its image's capsules with the others zeroed."""
    return (F.one_hot(digits, CLASSES)[..., None] * capsules[:, None]).flatten(0, 1)
