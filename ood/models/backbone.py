"""A frozen network with taps on its layers: any timm model, or one of this book's ResNets."""

__lazy_modules__ = ["timm"]

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from difflib import get_close_matches
from typing import Any, Self

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import TqdmWarning

from ood.data.image_files import MAX_SIZE, ImageFiles, check_count
from ood.device import check_memory, reuse_freed_memory, select_device
from ood.errors import UserError
from ood.models.resnet import ResNet

type Images = np.ndarray | ImageFiles  # uint8, N x H x W x C
Pool = Callable[[Tensor, int], Any]  # (N x C x H x W maps, layer index) -> the value to keep


class _StopForward(Exception):
    """Ends a forward pass early."""


class Backbone(nn.Module):
    """A frozen copy of `model` that takes pixels in [0, 1] and standardises them with `mean` and `std`.

    `model` has timm's `forward_features` and `forward_head`. The taps are the modules that its `feature_info`
    names (the stem and each stage's end), and the input to the head. Images are resized to `size`, if given.
    With `copy=False`, `model` itself is frozen.
    """

    mean: Tensor
    std: Tensor

    @torch.inference_mode(False)
    def __init__(
        self,
        model: nn.Module,
        mean: Sequence[float] = (0,),
        std: Sequence[float] = (1,),
        size: int | None = None,
        *,
        copy: bool = True,
    ) -> None:
        super().__init__()
        if size is not None:
            check_count("size", size, MAX_SIZE)
        self.model: Any = deepcopy(model) if copy else model
        module_names = dict(model.named_modules(remove_duplicate=False))
        taps = [info["module"] for info in getattr(model, "feature_info", [])][:-1]
        self.taps = [name for name in dict.fromkeys(taps) if name in module_names]  # HRNet lists absent ones
        self.size = size
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))
        self.eval().requires_grad_(False)
        self.to(next(model.parameters()).device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def extra_repr(self) -> str:
        return f"taps={self.taps}, size={self.size}"

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits of N x C x H x W pixels in [0, 1]."""
        return self.model(self.standardise(x))

    def fuse_batch_norms(self) -> Self:
        """Return an equivalent backbone: for this book's ResNets, a faster copy without batch-norm layers."""
        if not isinstance(self.model, ResNet):
            return self
        copy = deepcopy(self)
        copy.model.fold_batch_norms()
        return copy.requires_grad_(False)

    def standardise(self, x: Tensor) -> Tensor:
        """Return `(x - mean) / std`."""
        return (x - self.mean) / self.std

    def tap(self, x: Tensor, pool: Pool, layers: int | None = None) -> tuple[list[Any], Tensor | None]:
        """Return `pool(maps, index)` for each tap, and the logits. With `layers`, stop after that many taps.

        `pool` runs inside the forward hook, before a later in-place ReLU can modify the maps.
        """
        pooled: list[Any] = []
        logits = None

        def pool_output(output: Any) -> None:
            pooled.append(pool(self._convert_to_maps(output, x.shape[2] / x.shape[3]), len(pooled)))
            if len(pooled) == layers:
                raise _StopForward

        with ExitStack() as hooks, suppress(_StopForward):
            for name in self.taps:
                module = self.model.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: pool_output(output)))
            last = self.model.forward_features(self.standardise(x))
            pool_output(last)
            logits = self.model.forward_head(last)
        return pooled, logits

    def collect(self, images: Images, keep: Callable[[Tensor], Sequence[Tensor]]) -> list[np.ndarray]:
        """Apply `keep` to each batch, and concatenate each of the tensors that it returns over all images."""
        return concatenate_batches(map(keep, self.batches(images)), len(images))

    def batches(self, images: Images) -> Iterator[Tensor]:
        """Yield uint8 N x H x W x C `images` as resized N x C x H x W batches in [0, 1], on this device."""
        if len(images.shape) != 4 or images.shape[3] not in (1, 3) or not len(images):
            raise UserError(f"Images must be N x H x W x C with C 1 or 3, not {tuple(images.shape)}.")
        reuse_freed_memory()
        step = self.get_batch_size(images)
        for start in range(0, len(images), step):
            x = torch.from_numpy(np.asarray(images[start : start + step]).copy()).to(self.mean.device)
            if x.dtype != torch.uint8:
                raise UserError(f"Images must be uint8, from 0 to 255, not {x.dtype}.")
            yield self.resize(x.permute(0, 3, 1, 2) / 255)

    def get_batch_size(self, images: Images) -> int:
        """Return the number of `images` in each batch but the last."""
        pixel_count = self.size**2 if self.size else math.prod(images.shape[1:3])
        return select_batch_size(pixel_count, self.mean.device)

    def resize(self, x: Tensor) -> Tensor:
        """Resize an N x C x H x W batch to `size`, with antialiasing."""
        return resize_images(x, (self.size, self.size)) if self.size else x

    def _convert_to_maps(self, output: Any, aspect_ratio: float) -> Tensor:
        """Return a layer's output as float32 N x C x H x W maps. `aspect_ratio` is the input's H / W."""
        if not isinstance(output, Tensor):  # PiT returns (maps, class token), and HRNet maps per resolution
            output = max(reversed(output), key=Tensor.dim)
        if output.ndim == 4:
            is_square_nhwc = aspect_ratio == 1 and output.shape[1] == output.shape[2] != output.shape[3]
            is_nhwc = is_square_nhwc or getattr(self.model, "output_fmt", "NCHW") == "NHWC"
            return (output.permute(0, 3, 1, 2) if is_nhwc else output).float()
        # N x T x C tokens. CaiT and XCiT add their class token late, and CoaT does not declare its own.
        for prefix_count in (getattr(self.model, "num_prefix_tokens", 0), 0, 1):
            patch_count = output.shape[1] - prefix_count
            height = max(1, round(math.sqrt(max(0, patch_count) * aspect_ratio)))
            if (
                patch_count > 0
                and patch_count % height == 0
                and (aspect_ratio != 1 or height**2 == patch_count)
            ):
                return output[:, prefix_count:].mT.unflatten(2, (height, -1)).float()
        raise UserError(f"Cannot arrange {output.shape[1]} tokens of {type(self.model).__name__} as a grid.")


def resize_images(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize an N x C x H x W batch to the height and width `size`, with antialiasing."""
    return x if x.shape[2:] == size else F.interpolate(x, size, mode="bilinear", antialias=True)


def concatenate_batches(batches: Iterable[Sequence[Tensor]], image_count: int | None) -> list[np.ndarray]:
    """Concatenate the i-th tensors of all `batches` into the i-th float32 array. `image_count` may be unknown.

    The arrays are preallocated: a list of small pieces would fragment the heap between the activations.
    """
    arrays: list[np.ndarray] = []
    rows = slice(0, 0)

    def resize_arrays(row_count: int) -> None:
        for array in arrays:
            array.resize((row_count, *array.shape[1:]), refcheck=False)

    for parts in batches:
        rows = slice(rows.stop, rows.stop + len(parts[0]))
        if not arrays or rows.stop > len(arrays[0]):
            capacity = image_count if image_count and image_count >= rows.stop else rows.stop * 5 // 4
            required_bytes = 4 * capacity * sum(part[0].numel() for part in parts)
            check_memory(
                required_bytes, f"The features of {capacity:,} images", "Use fewer images or poolings."
            )
            resize_arrays(capacity)
            arrays = arrays or [np.empty((capacity, *part.shape[1:]), np.float32) for part in parts]
        for array, part in zip(arrays, parts, strict=True):
            array[rows] = part.float().numpy(force=True)
    resize_arrays(rows.stop)
    return arrays


def select_batch_size(pixel_count: int, device: torch.device) -> int:
    """Return an inference batch size, for images of `pixel_count` pixels, that fits a CPU cache or fills a GPU."""
    return min(128, math.ceil(2**18 / pixel_count)) * (1 if device.type == "cpu" else 8)


@torch.inference_mode(False)
def pretrained(name: str, size: int = 224, device: str = "auto") -> Backbone:
    """Return a timm model as a `Backbone`. `name` is downloaded on first use, or is `local-dir:PATH`.

    A model that cannot run at `size`, such as MaxViT or LeViT, keeps its own: see the result's `size`.
    """
    model, size = load_timm_model(name, size)
    config: Any = model.pretrained_cfg
    return Backbone(model.to(select_device(device)), config["mean"], config["std"], size, copy=False)


def load_timm_model(name: str, size: int | None = None) -> tuple[nn.Module, int]:
    """Return a pretrained timm model and its input size: `size` if it supports that, and otherwise its own."""
    if size is not None:
        check_count("size", size, MAX_SIZE)
    source, separator, _ = name.partition(":")
    if separator and source not in ("hf-hub", "hf_hub", "local-dir"):
        raise UserError(
            f"Unknown model source in {name!r}. Use a timm name, hf-hub:OWNER/NAME or local-dir:PATH."
        )
    with warnings.catch_warnings(action="ignore", category=TqdmWarning):  # importing timm without ipywidgets
        is_registered = timm.is_model(name)
    if not separator and not is_registered:
        nearest = get_close_matches(name, timm.list_pretrained(), n=1)
        raise UserError(f"timm has no model {name!r}." + "".join(f" Did you mean {n!r}?" for n in nearest))
    try:
        model: Any = timm.create_model(name, pretrained=True)
    except Exception as error:  # the HTTP client, safetensors and torch each raise their own types
        raise UserError(f"Cannot load the weights of {name!r}: {type(error).__name__}: {error}") from error
    channel_count, own_size, _ = model.pretrained_cfg["input_size"]
    if size in (None, own_size) or not model.pretrained_cfg.get("fixed_input_size"):
        return model, size or own_size
    with suppress(AssertionError, RuntimeError, TypeError, ValueError, ZeroDivisionError), torch.no_grad():
        resized = timm.create_model(name, pretrained=True, img_size=size).eval()
        resized(torch.zeros(1, channel_count, size, size))
        return resized, size
    return model, own_size
