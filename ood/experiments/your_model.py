"""Benchmark a model and scorers that are given by name or by file, with each slow step cached."""

__lazy_modules__ = ["timm"]

import runpy
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
from torch import nn

from ood.cache import remember
from ood.data import datasets
from ood.data.selection import find_directory, find_split_directory, parse_selection, select_images
from ood.device import select_device
from ood.errors import UserError, make_unknown_name_error
from ood.evaluation.extraction import ExtractedFeatures, extract_features
from ood.evaluation.methods import select_methods
from ood.evaluation.protocol import compute_accuracy, score_features, select_baseline, summarise_scores
from ood.evaluation.result import EvaluationResult
from ood.models.backbone import load_timm_model
from ood.models.checkpoints import load_weights, read_state_dict
from ood.models.classifier import train_classifier

DEMO_MODEL = "demo"
DEMO_SETS = "mnist5k:0-4", ["mnist5k:5-9"]
DEMO_TRAINING: dict[str, Any] = {"name": "resnet10", "width": 8, "epochs": 6, "mirror": False}
DEMO_SIZE = 32  # at which the demo model reads a directory


class Benchmark(NamedTuple):
    result: EvaluationResult
    features: ExtractedFeatures
    accuracy_text: str


def select_sets(known: str | None, unknown: Sequence[str]) -> tuple[str, list[str]]:
    """Return the given sets, or the embedded digits if neither is given."""
    if known is None and not unknown:
        return DEMO_SETS
    if known is None or not unknown:
        raise UserError(
            f"Give both known and unknown, or neither for the embedded digits; got {known=}, {unknown=}."
        )
    return known, list(unknown)


def run_your_model(
    model: str,
    checkpoint: str | None,
    known: str,
    unknown: Sequence[str],
    scorers: str | None = None,
    *,
    methods: Sequence[str] = (),
    baseline: str | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    size: int | None = None,
    head: str | None = "auto",
    layers: Sequence[str] = (),
    device: str = "auto",
) -> Benchmark:
    """Run the steps of `evaluate_model`. The features, and each of the user's scorers, are cached separately."""
    own_scorers = load_scorers(scorers) if scorers else {}
    # An invalid method or baseline fails before any slow work.
    select_baseline(baseline, list(select_methods(methods or None, own_scorers)))
    files = [_locate_set(known, "train"), *(_locate_set(name, "test") for name in (known, *unknown))]
    if model == DEMO_MODEL:
        if checkpoint or mean or std:
            raise UserError(
                "checkpoint, mean and std describe your own model. Name it with the parameter model."
            )
        network, size = train_demo_model(known, size, device)
    else:
        network, size = load_model(model, checkpoint, size)
    options = {"mean": mean or None, "std": std or None, "size": size, "head": head, "layers": layers}
    features = remember(_extract_features, files, network, known, unknown, device=device, **options)
    accuracy, accuracy_text = compute_accuracy(features, device)

    arrays = _remove_file_names(features)  # the cache would read every file that its arguments name
    scores = remember(score_features, arrays, methods or None, device=device)
    for name, scorer in own_scorers.items():
        scores |= remember(score_features, arrays, [], {name: scorer}, device=device)
    return Benchmark(summarise_scores(features, scores, baseline, accuracy), features, accuracy_text)


def load_model(model: str, checkpoint: str | None, size: int | None) -> tuple[nn.Module, int | None]:
    """Return a network and its input size. `model` is a timm name, `FILE.py:NAME` or `PACKAGE.MODULE:NAME`."""
    state = read_state_dict(checkpoint) if checkpoint else None
    source, _, name = (model, "", "create_model") if model.endswith(".py") else model.rpartition(":")
    if source.endswith(".py") or ("." in source and ":" not in source):
        network = _create_model(source, name)
    elif state is None:
        return load_timm_model(model, size)
    else:
        network = _create_timm_model(model, state, size)
    if state is not None:
        load_weights(network, state)
    return network, size


def load_scorers(path: str) -> dict[str, Any]:
    """Return the dict `SCORERS` that the Python file at `path` defines."""
    scorers = _run_file(path).get("SCORERS")
    if not isinstance(scorers, dict) or not all(isinstance(name, str) for name in scorers):
        raise UserError(f'{path} must define a dict such as SCORERS = {{"my_method": my_function}}.')
    return scorers


def train_demo_model(known: str, size: int | None, device: str) -> tuple[nn.Module, int]:
    """Return a small ResNet trained on the `known` training images, and their size."""
    images, labels = select_images(known, "train", size or DEMO_SIZE)
    classes, class_indices = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise UserError(f"The demo model is a classifier, so known={known!r} must have two classes or more.")
    network, _ = remember(
        train_classifier, np.asarray(images), class_indices, device=select_device(device), **DEMO_TRAINING
    )
    return network, images.shape[1]


def _create_model(source: str, name: str) -> nn.Module:
    try:
        namespace = _run_file(source) if source.endswith(".py") else vars(import_module(source))
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot load the model from {source}: {error}.") from error
    if name not in namespace:
        names = [key for key, value in namespace.items() if callable(value) and not key.startswith("_")]
        raise make_unknown_name_error(f"name in {source}", name, names, f"Write model={source}:NAME.")
    try:
        network = namespace[name] if isinstance(namespace[name], nn.Module) else namespace[name]()
    except TypeError as error:
        raise UserError(f"{source}:{name} must be callable without arguments, but raised: {error}") from error
    if not isinstance(network, nn.Module):
        raise UserError(f"{source}:{name} must return a torch.nn.Module; got {type(network).__name__}.")
    return network


def _create_timm_model(name: str, state: dict[str, Any], size: int | None) -> nn.Module:
    """Return an uninitialised timm model with as many outputs and input channels as `state` has."""
    if not timm.is_model(name):
        raise UserError(
            f"With a checkpoint, model must be a timm architecture or FILE.py:NAME; got {name!r}."
        )
    config = timm.models.get_pretrained_cfg(name)

    def find_shape(layer_names: Any, default: tuple[int, int]) -> Any:
        suffixes = tuple(f".{each}.weight" for each in np.ravel(layer_names))
        return next((value.shape for key, value in state.items() if f".{key}".endswith(suffixes)), default)

    options = {"img_size": size} if size and config.fixed_input_size else {}
    class_count, channel_count = (
        find_shape(config.classifier, (0, 0))[0],
        find_shape(config.first_conv, (0, 3))[1],
    )
    return timm.create_model(name, num_classes=class_count, in_chans=channel_count, **options)


def _run_file(path: str) -> dict[str, Any]:
    """Execute a Python file, which may import the modules beside it, and return its variables."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise UserError(f"The Python file {file} does not exist.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    return runpy.run_path(str(file))


def _locate_set(name: str, split: str) -> list[Path]:
    """Return the files behind a set. A `known` directory must have separate training and test directories."""
    source, _ = parse_selection(name)
    if source in datasets.list_dataset_names():
        return datasets.get_dataset_files(source, [split])
    directory = find_directory(source)
    return [find_split_directory(directory, split) if split == "train" else directory]


def _extract_features(
    files: list[list[Path]], network: nn.Module, known: str, unknown: Sequence[str], **options: Any
) -> ExtractedFeatures:
    """`files` is an argument only so that their contents are part of the cache key."""
    return extract_features(network, known, known, {name: name for name in unknown}, **options)


def _remove_file_names(features: ExtractedFeatures) -> ExtractedFeatures:
    unknown = {
        f"set_{index}": each._replace(files=None) for index, each in enumerate(features.unknown.values())
    }
    return features._replace(
        train=features.train._replace(files=None), known=features.known._replace(files=None), unknown=unknown
    )
