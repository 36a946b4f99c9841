"""Turn the supported kinds of image collection into batches of model input."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset

from ood.data.image_files import MAX_SIZE, ImageFiles, check_count, list_subdirectories
from ood.data.selection import select_all_images, select_images
from ood.errors import UserError
from ood.metrics import convert_to_array
from ood.models.backbone import resize_images, select_batch_size

LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601 weights of red, green and blue, as in Pillow
OVERSHOOT = 0.25  # tolerance around [0, 1] for float pixels, which resampling may exceed
READ_SIZE = 64  # rows of an array or a directory that are read at once


@dataclass
class ImageSource:
    """A stream of (images, labels or None) chunks. `is_stored` marks a named set or a directory."""

    chunks: Iterable[tuple[Any, Any]]
    image_count: int | None = None
    files: list[str] | None = None
    is_stored: bool = False

    def peek_images(self) -> Any:
        """Return the first one or two images, without consuming them."""
        chunks = iter(self.chunks)
        if (first := next(chunks, None)) is None or not len(first[0]):
            raise UserError("the set is empty.")
        self.chunks = chain([first], chunks)
        return first[0][:2]


def open_source(data: Any, split: str, size: tuple[int, int] | None) -> ImageSource:
    """Open an array, an (images, labels) pair, a directory, a named set, a data set or a data loader."""
    if isinstance(data, str | Path):
        return _open_stored_set(str(data), split, size)
    if (
        isinstance(data, tuple | list)
        and len(data) == 2
        and _is_array(data[0])
        and np.ndim(convert_to_array(data[1])) < 3
    ):
        return _open_array(*data)
    if _is_array(data):
        return _open_array(data, None)
    if isinstance(data, Dataset | Sequence):  # of single images
        is_indexed = hasattr(data, "__len__") and not hasattr(data, "__iter__")
        items: Any = (data[index] for index in range(len(data))) if is_indexed else data  # type: ignore[arg-type]
        return ImageSource(map(_convert_sample, items), len(data) if hasattr(data, "__len__") else None)
    if isinstance(data, Iterable) and not isinstance(data, Mapping):  # of batches
        return ImageSource(map(_split_sample, data))
    raise UserError(
        f"expected an array, a directory, a named set, a Dataset or a DataLoader; got {type(data).__name__}."
    )


def check_class_indices(train_data: Any, known: Any) -> None:
    """Raise `UserError` if two data sets, such as `ImageFolder`s, give one class different indices."""

    def get_class_indices(data: Any) -> Mapping[str, int]:
        while isinstance(data, DataLoader | Subset):
            data = data.dataset
        return getattr(data, "class_to_idx", {})

    train_indices = get_class_indices(train_data)
    for name, index in get_class_indices(known).items():
        if train_indices.get(name, index) != index:
            raise UserError(
                f"The class {name!r} has index {train_indices[name]} in train_data but {index} in known. "
                "Give both the same class directories, or pass their paths, which are matched by name."
            )


def _is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray | Tensor | ImageFiles)


def _open_array(images: Any, labels: Any) -> ImageSource:
    if labels is not None and (labels := np.atleast_1d(convert_to_array(labels))).shape[0] != len(images):
        raise UserError(f"there are {len(images)} images but {len(labels)} labels.")
    slices = (slice(start, start + READ_SIZE) for start in range(0, len(images), READ_SIZE))
    chunks = ((images[rows], None if labels is None else labels[rows]) for rows in slices)
    files = list(map(str, images.paths)) if isinstance(images, ImageFiles) else None
    return ImageSource(chunks, len(images), files, is_stored=files is not None)


def _open_stored_set(name: str, split: str, size: tuple[int, int] | None) -> ImageSource:
    path = Path(name).expanduser()
    is_unsplit = path.is_dir() and not any(
        child.name.lower() == "train" for child in list_subdirectories(path)
    )
    images, labels = (select_all_images if is_unsplit else select_images)(name, split, max(size or [1]))
    if size is None and isinstance(images, ImageFiles):
        raise UserError("a directory requires size, the height and width that the model expects.")
    source = _open_array(images, None if "" in labels.tolist() else labels)
    source.is_stored = True
    return source


def _split_sample(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        raise UserError(f"samples must be images or (images, labels), not a dict with keys {list(sample)}.")
    if isinstance(sample, tuple | list):
        return sample[0], sample[1] if len(sample) > 1 else None
    return sample, None


def _convert_sample(sample: Any) -> tuple[Any, Any]:
    image, label = _split_sample(sample)
    if isinstance(image, Image.Image):
        image = np.asarray(image if image.mode == "L" else image.convert("RGB"))
    if not _is_array(image):
        raise UserError(f"each sample must be an array, a tensor or a PIL image; got {type(image).__name__}.")
    if len(image.shape) == 4:  # a batch
        return image, label
    return image[None], None if label is None else [convert_to_array(label)]


class Preprocessing:
    """Scales uint8 pixels to [0, 1], resizes them, and standardises them with `mean` and `std`.

    Float input is taken to be in [0, 1] if `mean` and `std` are given, and otherwise to be model input already.
    Without them, a timm model's own statistics and size apply. The default `size` is that of the first image.
    """

    def __init__(self, model: nn.Module, mean: Any, std: Any, size: Any, device: torch.device) -> None:
        if (mean is None) != (std is None):
            raise UserError(f"Give both mean and std, or neither; got {mean=}, {std=}.")
        self.is_explicit, self.device = mean is not None, device
        config = {} if self.is_explicit else getattr(model, "pretrained_cfg", {})
        convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d))
        self.channel_count = next((module.in_channels for module in convolutions), None)
        if mean is None:
            has_statistics = len(config.get("mean", ())) == self.channel_count
            mean, std = (config["mean"], config["std"]) if has_statistics else (0, 1)
        self.mean, self.std = (
            torch.tensor(np.array(convert_to_array(values), np.float32), device=device).view(-1, 1, 1)
            for values in (mean, std)
        )
        if not (self.std > 0).all() or not (self.mean.abs() <= 1).all():
            raise UserError(
                f"mean and std refer to pixels in [0, 1], and std must be positive; got {mean=}, {std=}."
            )
        self.size = None if size is None else _validate_size(size)
        fixed_size = getattr(getattr(model, "patch_embed", None), "img_size", None)  # a timm transformer's
        self.model_size = fixed_size or config.get("input_size", ())[1:] or None
        self.accepts_float: bool | None = None
        self.pixel_range: tuple[float, float] | None = None  # of the first set

    def check_pixel_range(self, low: float, high: float) -> None:
        """Raise `UserError` if a set of float images that spans [low, high] was evidently not standardised."""
        if self.is_explicit or not self.accepts_float or low > high:
            return
        self.pixel_range = self.pixel_range or (low, high)
        ranges = self.pixel_range, (low, high)
        if not any(minimum >= 0 and maximum <= 1 for minimum, maximum in ranges):
            return
        if any(minimum < -OVERSHOOT or maximum > 1 + OVERSHOOT for minimum, maximum in ranges):
            cause = "those of train_data span [{:.3g}, {:.3g}]".format(*self.pixel_range)
        elif self.mean.any():
            cause = "this timm model expects standardised input"
        else:
            return
        raise UserError(
            f"the pixels span [{low:.3g}, {high:.3g}], but {cause}. Standardise every set with the same "
            "transform, or give pixels in [0, 1] with mean and std (0 and 1 for none)."
        )

    def get_target_size(self) -> tuple[int, int] | None:
        """Return the height and width to which images are resized, if it is known yet."""
        return self.size or (_validate_size(self.model_size) if self.model_size else None)

    def iterate_batches(
        self, source: ImageSource, batch_size: int | None
    ) -> Iterator[tuple[Tensor, list[Any]]]:
        """Yield (model input, labels). The default `batch_size` suits a CPU cache or fills a GPU."""
        inputs: list[Tensor] = []
        labels: list[Any] = []
        step = batch_size
        for images, chunk_labels in source.chunks:
            inputs.append(self.convert_images(images, source.is_stored))
            if chunk_labels is not None:
                labels += np.ravel(convert_to_array(chunk_labels)).tolist()
            step = step or select_batch_size(inputs[0][0, 0].numel(), self.device)
            if sum(map(len, inputs)) >= step:
                yield from _split_batches(inputs, labels, step)
                inputs, labels = [], []
        if inputs and step:
            yield from _split_batches(inputs, labels, step)

    def convert_images(self, images: Any, is_stored: bool) -> Tensor:
        """Return one chunk as model input. If `is_stored`, convert between grey and RGB to suit the model."""
        if not isinstance(images, Tensor):
            images = torch.from_numpy(np.array(images, order="C"))
        x, is_float = images.to(self.device), images.is_floating_point()
        if not is_float and x.dtype != torch.uint8:
            raise UserError(f"images must be uint8 or floating point; got {x.dtype}.")
        if self.accepts_float is None:
            self.accepts_float = is_float
        if not self.is_explicit and is_float != self.accepts_float:
            raise UserError(
                "some sets are uint8 and others floating point, so their preprocessing could differ. "
                "Give mean and std (0 and 1 for none), with floating-point pixels in [0, 1]."
            )
        x = x.float() if is_float else x / 255
        is_preprocessed = is_float and not self.is_explicit
        if is_preprocessed and x.ndim != 4:
            return x
        if is_float and not is_preprocessed and (x.min() < -OVERSHOOT or x.max() > 1 + OVERSHOOT):
            raise UserError(
                f"mean and std apply to pixels in [0, 1], but these span [{x.min():.3g}, {x.max():.3g}]. "
                "If the images are already standardised, omit mean and std."
            )
        x = x[:, None] if x.ndim == 3 else x
        if x.ndim != 4:
            raise UserError(
                f"images must be N x H x W x C or N x C x H x W; got shape {tuple(images.shape)}."
            )
        if x.shape[3] <= 4 and x.shape[3] < x.shape[1]:
            x = x.permute(0, 3, 1, 2)
        if is_stored and {x.shape[1], self.channel_count} == {1, 3}:
            x = (
                x.expand(-1, 3, -1, -1)
                if x.shape[1] == 1
                else (x * x.new_tensor(LUMA).view(3, 1, 1)).sum(1, True)
            )
        self.size = (self.size if is_preprocessed else self.get_target_size()) or (x.shape[2], x.shape[3])
        x = resize_images(x, self.size)
        if is_preprocessed:
            return x
        if {len(self.mean), len(self.std)} - {1, x.shape[1]}:
            raise UserError(
                f"the images have {x.shape[1]} channels, but mean and std have {len(self.mean)} and {len(self.std)}."
            )
        return (x - self.mean) / self.std


def _split_batches(inputs: list[Tensor], labels: list[Any], step: int) -> Iterator[tuple[Tensor, list[Any]]]:
    if len({x.shape[1:] for x in inputs}) > 1:
        raise UserError(
            f"the images differ in their channels or shape: {sorted({tuple(x.shape[1:]) for x in inputs})}."
        )
    batch = torch.cat(inputs)
    if labels and len(labels) != len(batch):
        raise UserError(
            f"expected one class label per image; got {len(labels)} labels for {len(batch)} images."
        )
    for start, x in zip(count(0, step), batch.split(step)):
        yield x, labels[start : start + step]


def _validate_size(size: Any) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    for side in sides:
        check_count("size", side, MAX_SIZE)
    return sides[0], sides[1]
