"""Describe an image by four sets of feature vectors: for its patches and for the whole, learned and raw."""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import constants as hub_constants
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ood.device import full_precision, select_device
from ood.errors import UserError
from ood.models.backbone import Backbone, load_timm_model
from ood.models.gradients import gradient_histograms
from ood.screening.inputs import ImageInputs

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
AUTO_SIZES = (224, 252, 280, 308, 336)
PATCH_DEPTH = 0.75  # the fraction of the network's layers that precede the patch features
GRADIENT_SIZE, MAX_GRADIENT_SIDE = 28, 64  # grey images of up to 64 pixels per side need no network
MAX_DETAIL_FACTOR = 4  # the resolution of the `detail` features, relative to the network's input

# Each value is H x W x D. `patch` and `detail` share one grid; `image` and `colour` are 1 x 1 x D.
type Features = dict[str, Tensor]


@dataclass(frozen=True)
class FeatureSettings:
    backbone: str  # a timm name, or "gradients"
    size: int  # images are resized to about size x size pixels in area
    detail_factor: int

    @property
    def decode_side(self) -> int:
        """The side length beyond which an image's resolution is not used."""
        return self.size * self.detail_factor


def select_feature_settings(inputs: ImageInputs, backbone: str, size: int | None) -> FeatureSettings:
    """Resolve `backbone="auto"` and `size=None` from the known images."""
    if backbone == "auto":
        backbone = "gradients" if _is_small_and_grey(inputs) else DEFAULT_BACKBONE
    elif backbone.startswith("local-dir:"):
        backbone = f"local-dir:{Path(backbone.removeprefix('local-dir:')).expanduser().resolve()}"
    native_size = float(np.median(inputs.get_sizes()))
    if backbone == "gradients":
        size = GRADIENT_SIZE
    elif size is None:
        size = max((each for each in AUTO_SIZES if each <= native_size), default=AUTO_SIZES[0])
    return FeatureSettings(backbone, int(size), min(max(round(native_size / size), 1), MAX_DETAIL_FACTOR))


def _is_small_and_grey(inputs: ImageInputs) -> bool:
    if max(max(header.size) for header in inputs.headers) > MAX_GRADIENT_SIDE:
        return False
    images = (image for _, image in inputs.decode_images(range(len(inputs)), None))
    return not any(np.ptp(image, axis=2).any() for image in images if isinstance(image, Image.Image))


class FeatureExtractor:
    """Computes `Features` for one image at a time, so that they never depend on a batch."""

    def __init__(self, settings: FeatureSettings, device: str = "auto") -> None:
        self.settings, self.device = settings, select_device(device)
        self.network: Backbone | None = None
        self.patch_size: int | None = None  # None if the input must be a square of `self.size`
        self.size = settings.size
        if settings.backbone != "gradients":
            self._load_network()

    @torch.inference_mode(False)
    def _load_network(self) -> None:
        model: Any = load_timm_model(self.settings.backbone)[0]
        config = model.pretrained_cfg
        if type(model).__name__ == "VisionTransformer" and hasattr(model.patch_embed, "strict_img_size"):
            # Equivalent to `dynamic_img_size=True`: the position embedding is resampled for each input.
            model.dynamic_img_size, model.patch_embed.strict_img_size = True, False
            model.patch_embed.flatten, model.patch_embed.output_fmt = False, "NHWC"
            self.patch_size = model.patch_embed.patch_size[0]
        elif config.get("fixed_input_size"):
            model, self.size = load_timm_model(self.settings.backbone, self.size)
        else:
            self.patch_size = 32  # the total stride of most convolutional networks
        model.reset_classifier(0)  # the head then returns the embedding
        self.network = Backbone(model.to(self.device), config["mean"], config["std"], copy=False)

    def compute_weights_digest(self) -> str:
        """Return the SHA-256 of the network's weights and input normalisation."""
        return hash_tensors(self.network.state_dict() if self.network else {})

    def get_input_size(self, image: Image.Image) -> tuple[int, int]:
        """Return a width and height in whole patches, with the aspect ratio of `image` and an area near size^2."""
        if self.patch_size is None:
            return self.size, self.size
        count, stretch = self.size / self.patch_size, math.sqrt(image.width / image.height)
        stretch = min(max(stretch, 1 / count), count)
        return tuple(self.patch_size * max(1, round(count * factor)) for factor in (stretch, 1 / stretch))  # type: ignore[return-value]

    @torch.no_grad()
    def extract_features(self, image: Image.Image) -> Features:
        """Return the features of an RGB image, on `device`."""
        width, height = self.get_input_size(image)
        factor = self.settings.detail_factor
        pixels = self._resize_image(image, (width, height))
        fine_pixels = pixels if factor == 1 else self._resize_image(image, (factor * width, factor * height))
        with full_precision(self.device):
            patches, embedding = self._run_network(pixels) if self.network else compute_gradients(pixels)
        return {
            # Rounding to float16 here lets them be stored at half the size with no change in any score.
            "patch": F.normalize(patches, dim=2).half(),
            "image": F.normalize(embedding, dim=0).view(1, 1, -1).half(),
            "detail": compute_detail_features(fine_pixels, patches.shape[:2]),
            "colour": compute_colour_features(pixels).view(1, 1, -1),
        }

    def _resize_image(self, image: Image.Image, size: tuple[int, int]) -> Tensor:
        array = np.array(image.resize(size, Image.Resampling.BICUBIC))
        return torch.from_numpy(array).to(self.device).permute(2, 0, 1)[None] / 255

    def _run_network(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        network: Any = self.network
        layer = round(PATCH_DEPTH * (len(network.taps) + 1)) - 1
        maps, embedding = network.tap(pixels, lambda maps, index: maps.clone() if index == layer else None)
        patches = maps[layer][0].permute(1, 2, 0)
        if getattr(network.model, "dynamic_img_size", False):
            patches = network.model.norm(patches)  # a transformer's tokens are normalised only at its end
        return patches, embedding[0]


class _SkipRandomInitialisation(TorchFunctionMode):
    """Leaves a new layer's weights uninitialised. Drawing them takes longer than loading the trained ones."""

    def __torch_function__(self, function: Callable, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if getattr(function, "__name__", "") in ("kaiming_uniform_", "uniform_", "normal_", "erfinv_"):
            return arguments[0] if arguments else options["tensor"]
        return function(*arguments, **options)


def load_extractor(settings: FeatureSettings, device: str, weights_digest: str) -> FeatureExtractor | None:
    """Return the extractor of `settings`, or None if its weights do not have `weights_digest`.

    The first attempt neither contacts the model hub nor initialises the weights. The digest verifies both shortcuts.
    """
    was_offline, hub_constants.HF_HUB_OFFLINE = hub_constants.HF_HUB_OFFLINE, True
    try:
        with suppress(UserError), _SkipRandomInitialisation():
            extractor = FeatureExtractor(settings, device)
            if extractor.compute_weights_digest() == weights_digest:
                return extractor
    finally:
        hub_constants.HF_HUB_OFFLINE = was_offline
    extractor = FeatureExtractor(settings, device)
    return extractor if extractor.compute_weights_digest() == weights_digest else None


def compute_gradients(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient histograms of each 3 x 3 block of cells, and of the whole image."""
    histograms = gradient_histograms(pixels)[0]
    blocks = F.unfold(histograms.view(1, -1, 7, 7), 3, padding=1)[0].T
    # The constant gives a blank block a direction, so that normalising it does not amplify noise.
    return F.pad(blocks, (0, 1), value=0.3).reshape(7, 7, -1), histograms


def compute_detail_features(pixels: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Return each patch's mean colour, and how far its brightest and darkest pixels are from their mean."""
    colours = F.adaptive_avg_pool2d(pixels, grid)  # type: ignore[arg-type]
    brightness, mean_brightness = pixels.mean(1, keepdim=True), colours.mean(1, keepdim=True)
    extremes = [F.adaptive_max_pool2d(sign * brightness, grid) - sign * mean_brightness for sign in (1, -1)]
    return torch.cat([colours, *extremes], dim=1)[0].permute(1, 2, 0)


def compute_colour_features(pixels: Tensor) -> Tensor:
    """Return the mean, standard deviation and maximum of each channel, to which networks are nearly invariant."""
    channels = pixels[0].flatten(1).contiguous()
    return torch.cat([channels.mean(1), channels.std(1), channels.amax(1)])


def compute_layout(features: Features) -> Tensor:
    """Return the patch features pooled to 4 x 4: a unit vector that changes little between shots of one scene."""
    return F.normalize(F.adaptive_avg_pool2d(features["patch"].float().permute(2, 0, 1), 4).flatten(), dim=0)


def hash_tensors(tensors: dict[str, Tensor], text: str = "") -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(np.ascontiguousarray(tensor.numpy(force=True)))
    return digest.hexdigest()
