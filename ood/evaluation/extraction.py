"""Extract the features and logits of any classifier, without modifying it."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm import tqdm

from ood.data.image_files import check_count
from ood.device import full_precision, reuse_freed_memory, select_device
from ood.errors import UserError, make_unknown_name_error
from ood.evaluation.inputs import ImageSource, Preprocessing, check_class_indices, open_source
from ood.models.backbone import Backbone, Images, concatenate_batches


class FeatureSet(NamedTuple):
    """What one pass over one set of images produces."""

    features: np.ndarray  # the input of the head
    logits: np.ndarray | None
    layer_features: np.ndarray | None  # the pooled outputs of `layers`, concatenated
    labels: np.ndarray | None
    files: list[str] | None


class ExtractedFeatures(NamedTuple):
    """The features of every set, and the weight and bias of the linear head if the model has one."""

    train: FeatureSet
    known: FeatureSet
    unknown: dict[str, FeatureSet]
    weight: np.ndarray | None
    bias: np.ndarray | None


@torch.inference_mode(False)
@torch.no_grad()
def extract_features(
    model: nn.Module,
    train_data: Any,
    known: Any,
    unknown: Any,
    *,
    mean: Any = None,
    std: Any = None,
    size: int | tuple[int, int] | None = None,
    head: str | None = "auto",
    layers: Sequence[str] = (),
    batch_size: int | None = None,
    device: str = "auto",
    verbose: bool = True,
) -> ExtractedFeatures:
    """Run a copy of `model` once over every set. The arguments are those of `evaluate_model`."""
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
    if batch_size is not None:
        check_count("batch_size", batch_size, 2**31)
    unknown = dict(unknown) if isinstance(unknown, Mapping) else {"unknown": unknown}
    if not unknown or "known" in unknown:
        raise UserError(f"unknown must hold at least one set, and none named 'known'; got {list(unknown)}.")
    check_class_indices(train_data, known)
    torch_device = select_device(device)
    extractor = FeatureExtractor(copy_for_inference(model, torch_device), head, layers)
    preprocessing = Preprocessing(extractor.model, mean, std, size, torch_device)
    reuse_freed_memory()

    sets = {"train_data": train_data, "known": known}
    sets |= {f"unknown[{name!r}]": data for name, data in unknown.items()}
    sources, feature_sets = {}, []
    with full_precision(torch_device):
        for name, data in sets.items():  # try the start of every set before the slow passes
            with _prefix_errors(name):
                split = "train" if name == "train_data" else "test"
                sources[name] = open_source(data, split, preprocessing.get_target_size())
                extractor(preprocessing.convert_images(sources[name].peek_images(), sources[name].is_stored))
        for name, source in sources.items():
            with _prefix_errors(name):
                description = name if verbose else None
                feature_sets.append(
                    _extract_source(extractor, preprocessing, source, batch_size, description)
                )
    train_set, known_set, *unknown_sets = feature_sets
    unknown_by_name = dict(zip(map(str, unknown), unknown_sets, strict=True))
    return ExtractedFeatures(train_set, known_set, unknown_by_name, *extractor.get_head_parameters())


@torch.no_grad()
def find_head(network: Backbone, images: Images) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the weight and bias of the linear layer that computes the logits, as `extract_features` finds it.

    Without one such layer, as when a network averages two heads, both are None.
    """
    device = network.mean.device
    extractor = FeatureExtractor(copy_for_inference(network, device), "auto", ())
    with full_precision(device), suppress(UserError):
        extractor(next(network.batches(images[:2])))
    return extractor.get_head_parameters()


@contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from error


def _extract_source(
    extractor: "FeatureExtractor",
    preprocessing: Preprocessing,
    source: ImageSource,
    batch_size: int | None,
    description: str | None,
) -> FeatureSet:
    labels: list[Any] = []
    pixel_range = [math.inf, -math.inf]

    def process_batches(bar: tqdm) -> Iterator[list[Tensor]]:
        for x, batch_labels in preprocessing.iterate_batches(source, batch_size):
            yield [x.new_empty(len(x), 0) if output is None else output for output in extractor(x)]
            labels.extend(batch_labels)
            if x.ndim == 4:
                pixel_range[:] = min(pixel_range[0], x.min().item()), max(pixel_range[1], x.max().item())
            bar.update(len(x))

    options: Any = {"unit": "image", "leave": False, "file": sys.__stderr__, "disable": not description}
    with tqdm(desc=description, total=source.image_count, **options) as bar:
        arrays = concatenate_batches(process_batches(bar), source.image_count)
    if len(arrays[0]) < 2:
        raise UserError("the set has 1 image; at least 2 are required.")
    preprocessing.check_pixel_range(*pixel_range)
    if not all(np.isfinite(array).all() for array in arrays):
        raise UserError(
            "the model's features or logits contain NaN or infinity. Check its weights and input."
        )
    logits, layer_features = (array if array.size else None for array in arrays[1:])
    return FeatureSet(arrays[0], logits, layer_features, np.array(labels) if labels else None, source.files)


def copy_for_inference(model: nn.Module, device: torch.device) -> nn.Module:
    """Return a float32 copy of `model` in evaluation mode, without `torch.compile` or data-parallel wrappers."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        model, "_orig_mod"
    ):
        (model,) = model.children()
    # `deepcopy` rejects tensors with a gradient history, such as those that `weight_norm` stores.
    values = (value for module in model.modules() for value in vars(module).values())
    memo = {id(value): value.detach().clone() for value in values if isinstance(value, Tensor)}
    copy = deepcopy(model, memo).to(device).float()
    copy.eval()  # an override of `train` may not return self
    return copy


class FeatureExtractor:
    """Maps model input to (the head's input, logits, pooled outputs of `layers`). It adds hooks to `model`."""

    def __init__(self, model: nn.Module, head: str | None, layers: Sequence[str]) -> None:
        self.model, self.head = model, head
        self.layers = [layers] if isinstance(layers, str) else list(layers)
        self.modules = dict(model.named_modules())
        for name in self.layers + ([head] if head not in ("auto", None) else []):
            if name not in self.modules:
                raise make_unknown_name_error("layer", str(name), filter(None, self.modules))
        self.memory_format: torch.memory_format | None = None
        self.is_head_linear = self.is_head_output_logits = False

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if len(x) == 1:  # a model that calls `squeeze` would drop the batch dimension
            return tree_map_only(Tensor, lambda rows: rows[:1], self(torch.cat([x, x])))
        if self.memory_format is None:
            self._inspect_model(x[:2])
        has_head = self.head in self.modules
        outputs, inputs_by_name, outputs_by_name = self._run_model(x, self.layers + [self.head] * has_head)
        layer_features = (
            torch.hstack([outputs_by_name[name] for name in self.layers]) if self.layers else None
        )
        if has_head:
            logits = outputs_by_name[self.head] if self.is_head_output_logits else outputs[0]
            return inputs_by_name[self.head], logits, layer_features
        if self.head is None or layer_features is None:
            return outputs[0], None, layer_features
        return layer_features, outputs[0], None  # a classifier with no identifiable head

    def get_head_parameters(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the weight and bias of the head, or (None, None) if it is not a linear layer."""
        head: Any = self.modules.get(self.head)  # type: ignore[arg-type]
        if not self.is_head_linear:
            return None, None
        bias = None if head.bias is None else head.bias.numpy(force=True)
        return head.weight.flatten(1).numpy(force=True), bias

    def _inspect_model(self, x: Tensor) -> None:
        """Select the memory format, and find and check the head, by running the model on two images."""
        self.memory_format = torch.contiguous_format
        candidates = [name for name, module in self.modules.items() if _is_linear(module)]
        if self.head == "auto" and getattr(self.model, "num_classes", None) == 0:  # timm's headless models
            self.head = None
        outputs, _, outputs_by_name = self._run_model(
            x, candidates if self.head == "auto" else [], optional=True
        )
        if self.head == "auto":
            matches = [name for name, logits in outputs_by_name.items() if _is_model_output(logits, outputs)]
            if len(matches) == 1:
                self.head = matches[0]
            elif not self.layers:
                raise UserError(
                    "cannot tell which layer computes the logits. Pass head=NAME "
                    f"(candidates: {matches or list(outputs_by_name)[-8:]}), or head=None if the model's output "
                    "is a feature vector. If the head is not a module, as with F.linear, pass layers=[NAME] "
                    f"for the features (the model has {[name for name, _ in self.model.named_children()]})."
                )
        if self.head in self.modules:
            self._inspect_head(x)
        if self.head is not None and not self.is_head_output_logits:
            _check_logits(outputs)
        if x.ndim == 4:  # channels-last convolutions are faster, but some models call `view` on their maps
            self.memory_format = torch.channels_last
            try:
                self._run_model(x, [])
            except UserError:
                self.memory_format = torch.contiguous_format
        self._check_batch_independence(x)

    def _inspect_head(self, x: Tensor) -> None:
        """Determine whether the head's output is the logits, and whether its weight and bias reproduce it."""
        head: Any = self.modules[str(self.head)]
        outputs, inputs_by_name, outputs_by_name = self._run_model(x, [self.head])
        features, logits = inputs_by_name[self.head], outputs_by_name[self.head]
        if _is_linear(head):  # a subclass, such as a cosine classifier, may override `forward`
            expected = nn.functional.linear(features, head.weight.flatten(1), head.bias)
            self.is_head_linear = not _exceeds_tolerance(logits, expected)
        self.is_head_output_logits = self.is_head_linear or (
            _is_model_output(logits, outputs) and not _is_normalised(logits)
        )

    def _check_batch_independence(self, x: Tensor) -> None:
        """Raise `UserError` if the first image's outputs change when the second image does."""
        for first, second in zip(self(x), self(torch.stack([x[0], x[1] + 1])), strict=True):
            if first is not None and second is not None and _exceeds_tolerance(first[0], second[0]):
                raise UserError(
                    "in evaluation mode, the model's output for an image is random or depends on the rest of "
                    "the batch. Usual causes: F.dropout without training=self.training, or batch "
                    "normalisation with track_running_stats=False."
                )

    def _run_model(
        self, x: Tensor, names: list[Any], optional: bool = False
    ) -> tuple[list[Tensor], dict, dict]:
        """Return the model's outputs, and the inputs and outputs of the named modules, all pooled to vectors."""
        inputs: dict[str, Tensor] = {}
        outputs: dict[str, Tensor] = {}

        def record_call(name: str, module: nn.Module, arguments: Any, options: Any, output: Any) -> None:
            if name == self.head:
                inputs[name] = self._pool_output(_list_tensors([arguments, options])[0], module)
            outputs[name] = self._pool_output(_list_tensors(output)[0], module)

        with ExitStack() as hooks:
            for name in names:
                hook: Callable = partial(record_call, name)
                hooks.enter_context(self.modules[name].register_forward_hook(hook, with_kwargs=True))
            try:
                result = self.model(x.clone(memory_format=self.memory_format))
            except torch.OutOfMemoryError as error:
                raise UserError(
                    f"a batch of {len(x)} images exceeds the memory. Reduce batch_size."
                ) from error
            except (RuntimeError, AssertionError, ValueError) as error:
                raise UserError(
                    f"the model rejects input of shape {tuple(x.shape)} (images, channels, height, width). "
                    f"Check the channels and size. It raised: {error}"
                ) from error
        if not optional and (missing := [name for name in names if name not in outputs]):
            raise UserError(f"the model's forward pass never calls {missing}.")
        return [self._pool_output(output, self.model) for output in _list_tensors(result)], inputs, outputs

    def _pool_output(self, x: Tensor, module: nn.Module) -> Tensor:
        """Average over pixels or tokens. The result is a copy, which later in-place operations cannot modify."""
        if x.ndim <= 2:
            return x.reshape(len(x), -1).clone() if x.ndim else x.reshape(1, 1)
        is_nhwc = getattr(self.model, "output_fmt", None) == "NHWC" and not isinstance(module, nn.Conv2d)
        if x.ndim == 3 or is_nhwc or isinstance(module, nn.Linear):
            return x.flatten(1, -2).mean(1)
        return x.flatten(2).mean(2)


def _is_linear(module: Any) -> bool:
    is_pointwise = isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1) and module.groups == 1
    return isinstance(module, nn.Linear) or is_pointwise


def _is_model_output(logits: Tensor, outputs: list[Tensor]) -> bool:
    """Return whether the model returns these `logits`, their softmax, their log-softmax or their sigmoid."""
    forms = logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid()
    return any(
        form.shape == output.shape and torch.allclose(form, output, rtol=1e-4, atol=1e-6, equal_nan=True)
        for output in outputs
        for form in forms
    )


def _exceeds_tolerance(actual: Tensor, expected: Tensor) -> bool:
    """Return whether the two differ by more than rounding error. NaN is reported by `_extract_source`."""
    return bool((actual - expected).abs().max() > 1e-3 * expected.abs().max() + 1e-6)


def _is_normalised(output: Tensor) -> bool:
    """Return whether the rows of `output` are probabilities or log-probabilities."""
    return any(p.min() >= 0 and (p.sum(1) - 1).abs().max() < 1e-5 for p in (output, output.exp()))


def _check_logits(outputs: list[Tensor]) -> None:
    """Raise `UserError` unless the model's `outputs` are one tensor that can be logits."""
    if len(outputs) > 1 or _is_normalised(outputs[0]):
        actual = f"{len(outputs)} tensors" if len(outputs) > 1 else "probabilities or their logarithms"
        raise UserError(
            f"the model returns {actual}, so its logits cannot be identified. Pass head=NAME of the module "
            "that returns them, or head=None and layers=[NAME] to use features only."
        )


def _list_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(getattr(value, "logits", value)) if isinstance(leaf, Tensor)]
