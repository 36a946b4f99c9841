"""Cached embeddings of images, optionally averaged over each image and its mirror image."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ood import storage
from ood.cache import remember
from ood.models.backbone import Backbone, concatenate_batches
from ood.models.features import embed

BATCHES_PER_CHUNK = 16
CHECKPOINT_INTERVAL = 60.0  # seconds


def embed_views(
    network: Backbone, images: np.ndarray, mixed: bool, mirror_average: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and logits. Each view is cached separately, so both settings share the first."""
    views = [images, np.flip(images, 2).copy()] if mirror_average else [images]
    outputs = [remember(_embed_in_chunks, network, view, mixed) for view in views]
    features, logits = (np.mean(parts, axis=0) for parts in zip(*outputs, strict=True))
    return features, logits


def _embed_in_chunks(
    network: Backbone, images: np.ndarray, mixed: bool, checkpoint: Path
) -> tuple[np.ndarray, np.ndarray]:
    """Resume from `checkpoint`. A chunk holds whole batches, so the result equals that of one `embed` call."""
    chunks = _generate_chunks(network, images, mixed, checkpoint)
    features, logits = concatenate_batches(chunks, len(images))
    return features, logits


def _generate_chunks(
    network: Backbone, images: np.ndarray, mixed: bool, checkpoint: Path
) -> Iterator[list[Tensor]]:
    """Yield the features and logits of each chunk, starting with those that `checkpoint` holds."""
    chunk_size = BATCHES_PER_CHUNK * network.get_batch_size(images)
    outputs, saved_at = storage.load_object(checkpoint) or [], time.monotonic()
    yield from outputs
    for chunk in np.split(images, range(chunk_size, len(images), chunk_size))[len(outputs) :]:
        outputs.append([torch.from_numpy(array) for array in embed(network, chunk, mixed)])
        if time.monotonic() - saved_at >= CHECKPOINT_INTERVAL:
            storage.save_object(checkpoint, outputs)
            saved_at = time.monotonic()
        yield outputs[-1]
