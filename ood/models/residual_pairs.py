"""A residual network for overlapping digits, with weight imprinting and elastic augmentation for a new class."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ood.data import Split
from ood.data.overlap import Placement, plan, render
from ood.models.capsules import CLASSES, compute_sigmoid_loss
from ood.models.muon import Muon
from ood.models.pair_networks import PairNetwork
from ood.models.resnet import Block
from ood.training import Phase, Trainer, derive_epoch_seed

type Renderer = Callable[[Tensor], tuple[Tensor, Tensor]]  # a plan of pairs -> their images and labels
PRETRAINING_BATCH_SIZE, PRETRAINING_RATES = 256, (0.03, 0.02)


class Residual(PairNetwork):
    """Batch normalisation, skip connections, average pooling, and a sigmoid for each digit."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()

        def build_downsampling(inputs: int, outputs: int, kernel: int = 3) -> list[nn.Module]:
            conv = nn.Conv2d(inputs, outputs, kernel, stride=2, padding=kernel // 2, bias=False)
            return [conv, nn.BatchNorm2d(outputs), nn.ReLU(True)]

        self.features = nn.Sequential(
            *build_downsampling(1, width // 4, kernel=5),  # 18 x 18
            *build_downsampling(width // 4, width // 2),  # 9 x 9
            Block(width // 2, width // 2, 1, False),
            *build_downsampling(width // 2, width),  # 5 x 5
            Block(width, width, 1, False),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.head = nn.Linear(width, CLASSES)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> list[Tensor]:
        """In evaluation mode, average over three shifts, since strided convolutions are not shift-invariant."""
        views = [x] if self.training else [x.roll((shift, shift), (2, 3)) for shift in (-1, 0, 1)]
        return [torch.stack([self.head(self.features(view)).float() for view in views]).mean(0)]

    def losses(self, x: Tensor, labels: Tensor) -> list[Tensor]:
        return [compute_sigmoid_loss(self(x)[0], labels)]

    def fit_pairs(
        self,
        render_batch: Renderer,
        pairs: Tensor,
        batch_size: int,
        rates: tuple[float, float],
        seed: int,
        evaluation_steps: Sequence[int] = (),
        evaluate_step: Callable[[int], None] = lambda step: None,
    ) -> None:
        """Train for one pass by Muon, whose `rates` for the convolutions and the other weights decay to 0.

        `evaluate_step` is called after each of the `evaluation_steps` that the pass reaches.
        """
        optimiser = Muon(self, *rates, momentum=0.8)

        def prepare_step(sample_count: int) -> Phase:
            optimiser.param_groups[0]["lr"] = 1 - sample_count / len(pairs)
            return {}

        def compute_losses(batch: Tensor) -> list[Tensor]:
            return self.losses(*render_batch(batch))

        trainer = Trainer(self, compute_losses, optimiser, [pairs], batch_size)
        trainer.shuffle(derive_epoch_seed(seed, 1))
        step_count = len(trainer.batches)
        for start, stop in pairwise([0, *(step for step in evaluation_steps if step <= step_count)]):
            trainer.run_steps(stop - start, prepare_step)
            evaluate_step(stop)
        trainer.run_steps(len(trainer.batches), prepare_step)
        self.eval()

    @torch.no_grad()
    def imprint(self, x: Tensor, labels: Tensor, digit: int) -> None:
        """Set the output of `digit` in closed form, with no gradient step (after Qi et al., 2018).

        They copy in the mean feature vector. Here every image shows another digit too, so we take the
        difference between the means with and without this one, and whiten it: Fisher's discriminant.
        """
        features = torch.cat([self.eval().features(batch) for batch in x.split(128)]).double()
        has_digit = (labels == digit).any(1)
        present, absent = features[has_digit].mean(0), features[~has_digit].mean(0)
        covariance = (features - torch.where(has_digit[:, None], present, absent)).T.cov()
        covariance.diagonal().add_(1e-3 * covariance.diagonal().mean())
        weight = torch.linalg.solve(covariance, present - absent)
        self.head.weight[digit] = weight
        self.head.bias[digit] = has_digit.double().mean().logit() - weight @ (present + absent) / 2


class PairEnsemble(nn.ModuleList):
    """Averages the logits of its members."""

    def forward(self, x: Tensor) -> list[Tensor]:
        return [torch.stack([member(x)[0] for member in self]).mean(0)]


def pretrain_residual(
    digits: Split,
    held_out: int,
    width: int,
    steps: int,
    seed: int,
    device: str,
    placement: Placement = "matched",
) -> Residual:
    """Train a new network for `steps` batches of newly sampled pairs, none of which contains `held_out`."""
    torch.manual_seed(seed)
    model, images = Residual(width).to(device), torch.tensor(digits.images[..., 0], device=device)
    pairs = plan(
        digits.labels, steps * PRETRAINING_BATCH_SIZE, [seed, 0], without=[held_out], placement=placement
    ).to(device)
    model.fit_pairs(partial(render, images), pairs, PRETRAINING_BATCH_SIZE, PRETRAINING_RATES, seed)
    return model


def distort_digits(digits: Tensor, strength: Tensor) -> Tensor:
    """Distort each of N x H x W `digits` elastically, by interpolating a 4 x 4 grid with noise of its `strength`."""
    n, height, width = digits.shape
    linear = torch.eye(2, 3, device=digits.device).repeat(n, 1, 1)
    linear[..., :2] += strength[:, None, None] * torch.randn(n, 2, 2, device=digits.device)
    anchors = F.affine_grid(linear, [n, 1, 4, 4], align_corners=True)
    anchors += strength[:, None, None, None] * torch.randn_like(anchors)
    sources = F.interpolate(
        anchors.permute(0, 3, 1, 2).contiguous(), (height, width), mode="bilinear", align_corners=True
    )
    return F.grid_sample(digits[:, None].float(), sources.permute(0, 2, 3, 1), align_corners=True)[:, 0]
