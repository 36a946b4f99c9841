"""Residual networks for small images (He et al., 2016): a 3x3 stem, no max-pooling, four stages."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from ood.device import is_cpu_without_autocast
from ood.errors import make_unknown_name_error
from ood.models.winograd import WinogradConvolution, select_tile_size

BLOCKS = {  # in each stage
    "resnet10": (1, 1, 1, 1),
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
}
WITH_BOTTLENECKS = {"resnet50", "resnet101"}


class Conv3x3(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, 3, stride, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if 1 in x.shape[2:]:  # in bfloat16, CPUs leave the gradient unset where a weight meets only padding
            return F.conv2d(F.pad(x, [1] * 4), self.weight, self.bias, self.stride)
        # The transforms cost more than they save with few channels or few pixels.
        is_faster = self.in_channels >= 64 and x.numel() >= 2**15
        is_supported = self.stride == (1, 1) and self.bias is None and is_cpu_without_autocast(x)
        if self.training and is_faster and is_supported and (tile_size := select_tile_size(*x.shape)):
            return WinogradConvolution.apply(x, self.weight, tile_size)
        return super().forward(x)


class Block(nn.Module):
    """ReLU(branch(x) + x). A bottleneck branch narrows to `width` and widens to four times that."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        convs: list[nn.Conv2d]
        if bottleneck:
            convs = [
                _make_conv1x1(inputs, width),
                Conv3x3(width, width, stride),
                _make_conv1x1(width, self.outputs),
            ]
        else:
            convs = [Conv3x3(inputs, width, stride), Conv3x3(width, width)]
        layers = [part for conv in convs for part in (conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(True))]
        self.branch = nn.Sequential(*layers[:-1])
        self.shortcut = nn.Sequential()
        if stride > 1 or inputs != self.outputs:
            # Subsample first, or CPUs corrupt memory: github.com/uxlfoundation/oneDNN/issues/6035
            if inputs < 16:
                self.shortcut.append(nn.AvgPool2d(1, stride))
                stride = 1
            self.shortcut.extend([_make_conv1x1(inputs, self.outputs, stride), nn.BatchNorm2d(self.outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """Takes pixels in [0, 1]. It names its parts as timm does, so that one `Backbone` can tap both."""

    def __init__(self, name: str = "resnet18", classes: int = 10, width: int = 64, channels: int = 3) -> None:
        super().__init__()
        if name not in BLOCKS:
            raise make_unknown_name_error("backbone", name, BLOCKS)
        self.stem = nn.Sequential(Conv3x3(channels, width), nn.BatchNorm2d(width), nn.ReLU(True))
        self.stages = nn.Sequential()
        inputs = width
        for stage, count in enumerate(BLOCKS[name]):  # each halves the maps and doubles their number
            blocks = []
            for stride in [2 if stage else 1] + [1] * (count - 1):
                blocks.append(Block(inputs, width * 2**stage, stride, name in WITH_BOTTLENECKS))
                inputs = blocks[-1].outputs
            self.stages.append(nn.Sequential(*blocks))
        self.head = nn.Linear(inputs, classes)
        self.feature_info = [{"module": part} for part in ("stem", *(f"stages.{i}" for i in range(4)))]
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward_features(self, x: Tensor) -> Tensor:
        return self.stages(self.stem(4 * (x - 0.5)))  # about zero mean and unit variance

    def forward_head(self, maps: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = maps.mean((2, 3))
        return pooled if pre_logits else self.head(pooled)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def fold_batch_norms(self) -> None:
        """Fuse each batch normalisation into the preceding convolution, for inference only."""
        for layers in [part for part in self.modules() if isinstance(part, nn.Sequential)]:
            for index, (conv, norm) in enumerate(pairwise(layers)):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    layers[index], layers[index + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()


def _make_conv1x1(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 1, stride, bias=False)
