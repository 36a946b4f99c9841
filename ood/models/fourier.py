"""A 9x9 convolution through the Fourier transform, for CPUs: 5 to 20 times fewer multiplications.

At each frequency, a convolution is one matrix product over the channels. A stride of 2 is a stride of 1 on
four times the channels, one for each position in a 2x2 block of pixels.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ood.device import is_cpu_without_autocast

MAX_TILE_ELEMENTS = 2**21


class Conv9x9(nn.Conv2d):
    """Equal to `nn.Conv2d(inputs, outputs, 9, stride)`, up to rounding."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, 9, stride)

    def forward(self, x: Tensor) -> Tensor:
        n, channels, height, width = x.shape
        stride = self.stride[0]
        # The transforms cost more than they save with few channels or a small batch.
        is_faster = min(channels, self.out_channels) >= 8 * stride and n >= 16
        is_supported = height == width and height % stride == 0
        if is_faster and is_supported and is_cpu_without_autocast(x):
            assert self.bias is not None
            return convolve_by_fourier(x, self.weight, stride) + self.bias.view(-1, 1, 1)
        return super().forward(x.to(memory_format=torch.channels_last))


def convolve_by_fourier(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Return `F.conv2d(x, weight, stride=stride)` for square inputs whose size is a multiple of `stride`."""
    size, taps = x.shape[2] // stride, math.ceil(weight.shape[2] / stride)
    forward, kernel, inverse = (matrix.to(x.dtype) for matrix in _build_bases(size, taps))
    weight = F.pad(weight, [0, -weight.shape[2] % stride] * 2)
    inputs = _split_blocks(x, stride).flatten(3)  # H x W x N x C, where C counts each position in a block
    filters = _split_blocks(weight, stride).flatten(3).mT  # H x W x C x outputs
    # A few vertical frequencies at a time: whole spectra could need hundreds of megabytes of new pages.
    step = max(1, MAX_TILE_ELEMENTS // (len(forward) * max(inputs[0, 0].numel(), filters[0, 0].numel())))
    input_tiles = _transform_height(forward, inputs).split(step)
    filter_tiles = _transform_height(kernel, filters).split(step)
    tiles = [
        _transform_width(
            inverse, _transform_width(forward, input_tile) @ _transform_width(kernel, filter_tile)
        )
        for input_tile, filter_tile in zip(input_tiles, filter_tiles, strict=True)
    ]
    return _transform_height(inverse, torch.cat(tiles)).permute(2, 0, 1, 3).contiguous().permute(0, 3, 1, 2)


def _split_blocks(x: Tensor, stride: int) -> Tensor:
    """Reshape N x C x H x W to H/stride x W/stride x N x stride x stride x C."""
    blocks = x.permute(0, 2, 3, 1).unflatten(2, (-1, stride)).unflatten(1, (-1, stride))
    return blocks.permute(1, 3, 0, 2, 4, 5)


def _transform_height(matrix: Tensor, x: Tensor) -> Tensor:
    return (matrix @ x.flatten(1)).unflatten(1, x.shape[1:])


def _transform_width(matrix: Tensor, x: Tensor) -> Tensor:
    return matrix.expand(len(x), -1, -1).bmm(x.flatten(2)).unflatten(2, x.shape[2:])


@cache
@torch.inference_mode(False)
def _build_bases(size: int, taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return real matrices for which `inverse @ ((forward @ row) * (kernel @ filter))` is a 1-D correlation.

    Each frequency's complex product takes three real ones, by Gauss's trick, or one where the sine is zero.
    """
    parts = []
    for frequency in range(size // 2 + 1):
        angles = 2 * math.pi * frequency * torch.arange(size, dtype=torch.float64) / size
        cos, sin = angles.cos(), angles.sin()
        if 2 * frequency % size == 0:
            parts.append((cos, cos, cos))
        else:
            parts += [(cos - sin, cos, 2 * (cos - sin)), (cos, cos - sin, 2 * sin), (sin, cos + sin, 2 * cos)]
    forward, kernel, inverse = map(torch.stack, zip(*parts, strict=True))
    return forward, kernel[:, :taps].contiguous(), inverse.T[: size - taps + 1].contiguous() / size
