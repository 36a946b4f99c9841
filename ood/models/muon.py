"""Muon (Jordan et al., 2024): an optimiser that reaches a given accuracy in fewer epochs than SGD."""

from collections import defaultdict

import torch
from torch import Tensor, nn


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each convolution's update made nearly orthogonal.

    Batch normalisation makes the scale of a convolution irrelevant, so its weights are held at a fixed
    norm, and `rate` is about their relative change in a step. Other weights take plain steps at `plain_rate`.
    A schedule sets `lr`, a factor on both rates.
    `torch.optim.Muon` takes no convolutions, and works in bfloat16, which many CPUs only emulate.
    """

    def __init__(self, model: nn.Module, rate: float, plain_rate: float, momentum: float) -> None:
        defaults = {"rate": rate, "plain_rate": plain_rate, "momentum": momentum, "lr": 1.0}
        super().__init__(model.parameters(), defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights, momentum = group["params"], group["momentum"]
        for weight in weights:
            if "velocity" not in self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        # One operator for a list of tensors, or for a stack of equal shapes, spares a GPU many launches.
        gradients = [weight.grad for weight in weights]
        velocities = [self.state[weight]["velocity"] for weight in weights]
        torch._foreach_mul_(velocities, momentum)
        torch._foreach_add_(velocities, gradients)
        by_shape = defaultdict(list)
        for weight, update in zip(
            weights, torch._foreach_add(gradients, velocities, alpha=momentum), strict=True
        ):
            by_shape[weight.shape].append((weight, update))
        for shape, pairs in by_shape.items():
            members, updates = [weight for weight, _ in pairs], torch.stack([update for _, update in pairs])
            if len(shape) == 4:
                scales = shape[0] ** 0.5 / torch.stack(torch._foreach_norm(members))
                torch._foreach_mul_(members, scales.unbind())
                updates = orthogonalise(updates.flatten(2)).reshape(updates.shape)
            rate = group["lr"] * group["rate" if len(shape) == 4 else "plain_rate"]
            torch._foreach_sub_(members, (updates * rate).unbind())


def orthogonalise(matrices: Tensor, steps: int = 4) -> Tensor:
    """Push each matrix's singular values towards 1 by Newton-Schulz steps, taken on the small Gram matrix."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, steps).mT
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    gram = matrices.bmm(matrices.mT)
    whitening = None
    for remaining_count in reversed(range(steps)):
        factor = gram.baddbmm(gram, gram, beta=-4.7750, alpha=2.0315)
        factor.diagonal(dim1=1, dim2=2).add_(3.4445)
        whitening = factor if whitening is None else factor.bmm(whitening)
        if remaining_count:
            gram = factor.bmm(gram).bmm(factor)
    return matrices if whitening is None else whitening.bmm(matrices)
