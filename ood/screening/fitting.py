"""Fit a detector: sample the known images' features, and score each known scene against the others."""

import hashlib
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BytesIO
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load, save
from torch import Tensor
from tqdm import tqdm

from ood.data.image_decoding import ValueRange
from ood.data.image_files import SkippedFile
from ood.errors import UserError
from ood.scorers.calibration import compute_min_calibration_count
from ood.screening.features import FeatureExtractor, Features, FeatureSettings, compute_layout
from ood.screening.inputs import ImageInputs, make_no_images_error
from ood.screening.scenes import compute_scene_weights, find_scenes, split_folds
from ood.screening.scoring import (
    COMPONENTS,
    BankScorer,
    Distances,
    Normalisation,
    compute_offsets,
    fit_normalisation,
    pool_distances,
)

MAX_KNOWN_COUNT = 5000  # a larger set is sampled at random, which bounds time and memory
MIN_SCENE_COUNT = 6
BANK_IMAGE_COUNT = 20  # the bank holds as many patches as this number of images have
BATCH_SIZE = 16
THUMBNAIL_SIZE = 224


@dataclass
class KnownImage:
    """A known image, with the results of scoring it while its scene was held out."""

    name: str
    digest: str  # of its pixels
    weight: float  # 1 / the number of images in its scene
    components: list[float]
    nearest: int
    anomaly_map: np.ndarray
    thumbnail: bytes  # JPEG

    @property
    def score(self) -> float:
        return max(self.components)


@dataclass
class FittedState:
    """All that a detector learns from the known images."""

    settings: FeatureSettings
    weights_digest: str
    value_range: ValueRange | None
    banks: dict[str, Tensor]
    normalisation: Normalisation
    images: list[KnownImage]  # without exact copies
    skipped: list[SkippedFile]
    total_count: int  # of the known images, with copies and those that were not sampled
    formats: list[str]
    size_range: tuple[float, float]  # of `ImageInputs.get_sizes`

    @property
    def scene_count(self) -> int:
        return count_scenes(image.weight for image in self.images)

    def select_value_range(self, inputs: ImageInputs) -> ValueRange | None:
        """Return the range with which to decode `inputs`: that of the known images, or else their own."""
        return self.value_range or inputs.compute_value_range()


def count_scenes(weights: Iterable[float]) -> int:
    return math.floor(math.fsum(weights) + 1e-6)


def get_min_scene_count(false_alarm_rate: float) -> int:
    return max(compute_min_calibration_count(false_alarm_rate), MIN_SCENE_COUNT)


def check_scene_count(scene_count: int, image_count: int, false_alarm_rate: float) -> None:
    """Raise `UserError` if no p-value can be as low as `false_alarm_rate` with `scene_count` known scenes."""
    if scene_count >= (required_count := get_min_scene_count(false_alarm_rate)):
        return
    message = (
        f"A false-alarm rate of {false_alarm_rate:g} needs at least {required_count:,} distinct scenes, but "
    )
    if scene_count == image_count:
        raise UserError(f"{message}there are only {image_count:,} different known images.")
    raise UserError(
        f"{message}the {image_count:,} known images show only {scene_count:,}: near-duplicates, such as a burst or "
        "the frames of a video, count as one scene. Add other scenes, or raise the rate. If each image does show "
        "a different object, set independent=True (--independent)."
    )


def track_progress[Item](items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Show a progress bar on the process's own stderr, which keeps it out of a notebook."""
    interval = 0.2 if sys.__stderr__ and sys.__stderr__.isatty() else 10
    yield from tqdm(
        items, description, total, file=sys.__stderr__, delay=2, mininterval=interval, unit="image"
    )


def hash_pixels(image: Image.Image) -> str:
    return hashlib.sha256(str(image.size).encode() + image.tobytes()).hexdigest()[:32]


def shrink_image(image: Image.Image, max_side: int) -> Image.Image:
    """Return `image` with no side over `max_side`. Unlike in `Image.thumbnail`, no side is rounded to 0."""
    scale = min(max_side / max(image.size), 1)
    return image.resize((max(round(scale * image.width), 1), max(round(scale * image.height), 1)))


def encode_jpeg(image: Image.Image, max_side: int, quality: int = 80) -> bytes:
    buffer = BytesIO()
    shrink_image(image, max_side).save(buffer, "JPEG", quality=quality, exif=b"", comment=b"")
    return buffer.getvalue()


class FeatureStore:
    """The features of many images, in temporary files so that memory does not grow with their number."""

    def __init__(self, directory: str) -> None:
        self.directory, self.count = Path(directory), 0

    def append(self, features: Features) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in features.items()}
        (self.directory / str(self.count)).write_bytes(save(tensors))
        self.count += 1

    def __getitem__(self, index: int) -> Features:
        return load((self.directory / str(index)).read_bytes())


def fit_state(
    inputs: ImageInputs, extractor: FeatureExtractor, false_alarm_rate: float, independent: bool
) -> FittedState:
    """Extract the features of the known images, group them into scenes, and calibrate."""
    value_range, skipped = inputs.compute_value_range(), list(inputs.skipped)
    max_count = max(MAX_KNOWN_COUNT, 2 * get_min_scene_count(false_alarm_rate))
    sampled = set(np.random.default_rng(0).permutation(len(inputs))[:max_count].tolist())
    indices = [index for index in inputs.get_natural_order() if index in sampled]
    decoded = inputs.decode_images(indices, value_range, extractor.settings.decode_side)
    entries: dict[str, tuple[str, bytes]] = {}  # pixel digest -> (name, thumbnail)
    with TemporaryDirectory(prefix="ood-features-") as directory:
        store = FeatureStore(directory)
        for index, image in track_progress(decoded, len(indices), "Fitting"):
            if isinstance(image, SkippedFile):
                skipped.append(image)
            elif (digest := hash_pixels(image)) not in entries:
                entries[digest] = inputs.names[index], encode_jpeg(image, THUMBNAIL_SIZE)
                store.append(extractor.extract_features(image))
        if not entries:
            raise make_no_images_error(skipped)
        check_scene_count(store.count, store.count, false_alarm_rate)
        same_scene = np.eye(store.count, dtype=bool)
        if not independent:
            same_scene = find_scenes(np.stack([compute_layout(store[i]).numpy() for i in range(store.count)]))
        weights = compute_scene_weights(same_scene)
        check_scene_count(count_scenes(weights), store.count, false_alarm_rate)
        banks, owners = sample_banks(store, weights)
        results = dict(
            track_progress(
                score_folds(store, same_scene, banks, owners, extractor), store.count, "Calibrating"
            )
        )

    pooled = np.array([pool_distances(results[index]) for index in range(store.count)])
    mean_embedding = np.average(banks["image"].float().numpy(), 0, weights)
    offsets = compute_offsets(float(mean_embedding @ mean_embedding) if extractor.network else None)
    digests, images = list(entries), {}
    for fold, excluded in split_folds(same_scene):
        # A new image has no influence on the normalisation, so a held-out one must have none either.
        normalisation = fit_normalisation(pooled[~excluded], weights[~excluded], offsets)
        for index in fold.tolist():
            name, thumbnail = entries[digests[index]]
            images[index] = KnownImage(
                name=name,
                digest=digests[index],
                weight=float(weights[index]),
                components=normalisation.compute_components(results[index]).tolist(),
                nearest=results[index].nearest,
                anomaly_map=normalisation.compute_map(results[index]),
                thumbnail=thumbnail,
            )
    return FittedState(
        settings=extractor.settings,
        weights_digest=extractor.compute_weights_digest(),
        value_range=value_range,
        banks=banks,
        normalisation=fit_normalisation(pooled, weights, offsets),
        images=[images[index] for index in range(store.count)],
        skipped=skipped,
        total_count=len(inputs) - (len(skipped) - len(inputs.skipped)),
        formats=sorted({header.format for header in inputs.headers}),
        size_range=(float(inputs.get_sizes().min()), float(inputs.get_sizes().max())),
    )


def sample_banks(store: FeatureStore, weights: np.ndarray) -> tuple[dict[str, Tensor], dict[str, np.ndarray]]:
    """Return each component's bank, and the index of the image that each row comes from.

    Each scene contributes the same number of random patches, and each image its whole-image vectors.
    """
    generator = np.random.default_rng(0)
    vectors: dict[str, list[Tensor]] = {name: [] for name in COMPONENTS}
    for index, fraction in enumerate(BANK_IMAGE_COUNT * weights / weights.sum()):
        for name, grid in sorted(store[index].items()):
            rows = grid.flatten(0, 1)
            sample_count = math.ceil(fraction * len(rows))  # at least 1, so a 1 x 1 grid is always kept
            vectors[name].append(rows[generator.permutation(len(rows))[:sample_count]])
    owners = {
        name: np.repeat(np.arange(store.count), [len(rows) for rows in vectors[name]]) for name in vectors
    }
    return {name: torch.cat(vectors[name]) for name in vectors}, owners


def score_folds(
    store: FeatureStore,
    same_scene: np.ndarray,
    banks: dict[str, Tensor],
    owners: dict[str, np.ndarray],
    extractor: FeatureExtractor,
) -> Iterator[tuple[int, Distances]]:
    """Yield each known image's index, and its distances to the banks without the rows from its own scene."""
    for indices, excluded in split_folds(same_scene):
        remaining = {name: bank[~excluded[owners[name]]] for name, bank in banks.items()}
        scorer = BankScorer(remaining, extractor.network is not None, extractor.device)
        for batch in batched(indices.tolist(), BATCH_SIZE):
            for index, distances in zip(
                batch, scorer.compute_distances([store[i] for i in batch]), strict=True
            ):
                yield index, distances._replace(nearest=int(np.flatnonzero(~excluded)[distances.nearest]))
