"""Exact, faster CPU forms of 3x3 convolutions that have only one or two channels on one side.

Convolution libraries are tuned for many channels in and out. But a convolution is two steps that
commute, shifting the image nine ways and mixing channels, and each is a matrix product. So shift on
the thin side, and touch the wide side only to mix.

Each class takes over the parameters of the plain layers that it replaces, and runs the plain operations on a
GPU, where they are faster.
Tensors go in and out as N x C x H x W. In memory the batch is last, which makes every product long.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ThinConv(nn.Conv2d):
    """`Upsample(scale_factor=upsample)`, then `conv`, which has a 3x3 kernel and padding 1."""

    def __init__(self, conv: Any, upsample: int = 1) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 3, padding=1, device="meta")
        self.weight, self.bias, self.upsample = conv.weight, conv.bias, upsample

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return super().forward(F.interpolate(x, scale_factor=self.upsample) if self.upsample > 1 else x)
        assert self.bias is not None
        n, c, h, w = x.shape
        x = x.permute(1, 2, 3, 0)  # C, H, W, N
        if self.in_channels > self.out_channels:
            return _add_shifted(self, _flatten_kernel(self) @ x.reshape(c, -1), h, w, self.upsample)
        down, across = (_make_shift_matrices(size, self.upsample).flatten(0, 1) for size in (h, w))
        h, w = h * self.upsample, w * self.upsample
        patches = _multiply_both_axes(down, across, x).view(c, 3, h, 3, w * n).transpose(2, 3)
        y = torch.addmm(self.bias[:, None], self.weight.flatten(1), patches.reshape(9 * c, -1))
        return y.view(-1, h, w, n).permute(3, 0, 1, 2)


class ConvPoolConv(nn.Module):
    """The 3x3 convolution `first`, ReLU, 2x2 max-pooling, and the 3x3 convolution `second`.

    Each pooled pixel depends on one 4x4 window of the image. More than half of a digit's windows
    are all zero, and their common output is computed once.
    """

    def __init__(self, first: Any, second: Any) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, images: Tensor) -> Tensor:
        if images.requires_grad or not images.is_cpu:  # each zero window has its own input gradient
            return self.second(F.max_pool2d(self.first(images), 2).relu())
        _, c, h, w = images.shape
        padded = F.pad(images, (1, 1, 1, 1)).permute(1, 2, 3, 0).contiguous()
        windows = padded.unfold(1, 4, 2).unfold(2, 4, 2).permute(0, 4, 5, 1, 2, 3).reshape(16 * c, -1)
        norms = windows.abs().sum(0)
        norms[0] = 1  # pooling needs at least one window, even if every image is zero
        indices = norms.nonzero().T
        constant = self._mix_channels(windows.new_zeros(16 * c, 1)).expand(-1, windows.shape[1])
        mixed = self._mix_channels(windows.gather(1, indices.expand(16 * c, -1)))
        return _add_shifted(self.second, constant.scatter(1, indices.expand_as(mixed), mixed), h // 2, w // 2)

    def _mix_channels(self, windows: Tensor) -> Tensor:
        """Apply everything before the second convolution's shifts. Each column is one window."""
        corners = [F.pad(self.first.weight, (j, 1 - j, i, 1 - i)) for i in (0, 1) for j in (0, 1)]
        y = windows.T @ torch.cat(corners).flatten(1).T  # windows x (4 corners * channels)
        y = y.view(1, -1, 4, self.first.out_channels).permute(0, 3, 1, 2)
        pooled = F.max_pool2d(y, (1, 4)).permute(0, 2, 3, 1).flatten(0, 2)
        return _flatten_kernel(self.second) @ (pooled + self.first.bias).relu_().T


def _flatten_kernel(conv: Any) -> Tensor:
    """Return the weights as a matrix, with a row for each output channel and each of the nine shifts."""
    return conv.weight.permute(0, 2, 3, 1).flatten(0, 2)


def _add_shifted(conv: Any, mixed: Tensor, h: int, w: int, scale: int = 1) -> Tensor:
    """Finish `conv` from `mixed = _flatten_kernel(conv) @ input`, for an input of `h` x `w` pixels."""
    down, across = (_make_shift_matrices(size, scale).transpose(0, 1).flatten(1) for size in (h, w))
    mixed = mixed.view(conv.out_channels, 3, 3, h, -1).transpose(2, 3)
    y = _multiply_both_axes(down, across, mixed.reshape(conv.out_channels, 3 * h, 3 * w, -1))
    return (y + conv.bias.view(-1, 1, 1, 1)).permute(3, 0, 1, 2)


@cache
@torch.inference_mode(False)  # a cached matrix must be usable in training too
def _make_shift_matrices(size: int, scale: int) -> Tensor:
    """Return three 0/1 matrices that upsample one axis by `scale` and shift it by -1, 0 and 1, zero-padded."""
    padded = F.pad(torch.eye(size, device="cpu").repeat_interleave(scale, 0), (0, 0, 1, 1))
    return torch.stack([padded[k : k + size * scale] for k in range(3)])


def _multiply_both_axes(down: Tensor, across: Tensor, x: Tensor) -> Tensor:
    """Apply one matrix to the H axis of a C x H x W x N tensor, and another to its W axis."""
    c, _, w, n = x.shape
    x = torch.bmm(down.to(x.dtype).expand(c, -1, -1), x.flatten(2)).view(-1, w, n)
    return torch.bmm(across.to(x.dtype).expand(len(x), -1, -1), x).view(c, len(down), len(across), n)
