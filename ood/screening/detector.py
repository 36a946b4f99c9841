"""The detector: fit it on normal images, save it, and screen new ones."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from PIL import Image

from ood.cache import remember
from ood.data.image_files import SkippedFile, check_count, warn_about_skipped_files
from ood.errors import UserError
from ood.screening.detector_file import read_detector_file, write_detector_file
from ood.screening.features import FeatureExtractor, Features, load_extractor, select_feature_settings
from ood.screening.fitting import (
    BATCH_SIZE,
    FittedState,
    check_scene_count,
    fit_state,
    get_min_scene_count,
    hash_pixels,
    track_progress,
)
from ood.screening.inputs import ImageInputs, collect_images, make_no_images_error
from ood.screening.scenes import compute_p_value
from ood.screening.scoring import BankScorer

MIN_SIZE, MAX_SIZE = 16, 2048
COLUMNS = ["file", "score", "p_value", "flagged", "nearest"]


class ScoredImage(NamedTuple):
    file: str
    score: float
    p_value: float
    flagged: bool
    nearest: str
    row: int  # in the screened `ImageInputs`
    nearest_row: int  # in `FittedState.images`
    components: list[float]  # in the order of `COMPONENTS`; `score` is the largest
    anomaly_map: np.ndarray  # one value for each patch


def make_table(images: Iterable[ScoredImage]) -> pd.DataFrame:
    """Return the `COLUMNS` of each image, indexed by its position among the screened images."""
    rows = {image.row: image[: len(COLUMNS)] for image in images}
    return pd.DataFrame(list(rows.values()), list(rows), COLUMNS)


class Detector:
    """Flags images that are unlike the known, normal ones, in any patch or as a whole.

    - `false_alarm_rate`: the fraction of normal images that may be flagged. It can be changed after `fit`.
    - `backbone`: a timm name, `local-dir:PATH` or `gradients`. `auto` selects `gradients` for grey images of up
      to 64 pixels per side, and otherwise DINOv2-small.
    - `size`: the network sees about `size` x `size` pixels, at each image's own aspect ratio. The default
      follows the known images, from 224 to 336.
    - `independent`: treat each known image as a scene of its own, instead of detecting bursts and videos.

    Wherever `images` is a parameter, it is a directory, a file, a PIL image, a uint8 array, or a list of those.
    """

    def __init__(
        self,
        false_alarm_rate: float = 0.05,
        backbone: str = "auto",
        size: int | None = None,
        device: str = "auto",
        independent: bool = False,
    ) -> None:
        get_min_scene_count(false_alarm_rate)  # validates the rate
        if size is not None:
            check_count("size", size, MAX_SIZE, MIN_SIZE)
        self.false_alarm_rate = false_alarm_rate
        self.backbone = backbone
        self.size = size
        self.device = device
        self.independent = independent

    def fit(self, images: Any, *, cache: bool = False) -> Self:
        """Fit on normal images. With `cache`, reuse an earlier fit on the same files and weights."""
        vars(self).pop("state_", None)
        inputs = collect_images(images, "known image")
        check_scene_count(len(inputs), len(inputs), self.false_alarm_rate)  # before loading the network
        extractor = FeatureExtractor(select_feature_settings(inputs, self.backbone, self.size), self.device)
        arguments = inputs, extractor, self.false_alarm_rate, self.independent
        state = remember(fit_state, *arguments) if cache and extractor.network else fit_state(*arguments)
        warn_about_skipped_files(state.skipped)
        return self._set_state(state, extractor)

    def _set_state(self, state: FittedState, extractor: FeatureExtractor) -> Self:
        self.state_, self.extractor_ = state, extractor
        self._scorer = BankScorer(state.banks, extractor.network is not None, extractor.device)
        self._known_rows = {image.digest: row for row, image in enumerate(state.images)}
        self._held_out = np.array([image.score for image in state.images])
        self._weights = np.array([image.weight for image in state.images])
        return self

    def _get_state(self) -> FittedState:
        if not hasattr(self, "state_"):
            raise UserError("This Detector is not fitted. Call fit(images) or Detector.load(path) first.")
        return self.state_

    def save(self, path: str | Path) -> None:
        """Write one file, which holds everything but the backbone's weights. Only a detector file is replaced."""
        options = {"false_alarm_rate": float(self.false_alarm_rate), "independent": bool(self.independent)}
        write_detector_file(Path(path).expanduser(), options, self._get_state())

    @classmethod
    def load(cls, path: str | Path, device: str = "auto", backbone: str | None = None) -> Self:
        """Read a file that `save` wrote. `backbone` names another source of the same weights."""
        options, state = read_detector_file(Path(path).expanduser())
        settings = replace(state.settings, backbone=backbone or state.settings.backbone)
        extractor = load_extractor(settings, device, state.weights_digest)
        if extractor is None:
            raise UserError(
                f"The weights of {settings.backbone!r} differ from those that {path} was fitted with. "
                "Restore the original weights, or fit the detector again."
            )
        detector = cls(backbone=settings.backbone, size=settings.size, device=device, **options)
        return detector._set_state(replace(state, settings=settings), extractor)

    def screen_images(self, images: Any) -> pd.DataFrame:
        """Return `file`, `score`, `p_value`, `flagged` and `nearest` for each image, in the order given.

        Files that could not be read are named in a warning, and listed in the table's `attrs["skipped"]`.
        """
        results = list(self.stream_results(images))
        skipped = [result for result in results if isinstance(result, SkippedFile)]
        table = make_table(result for result in results if isinstance(result, ScoredImage))
        if table.empty:
            raise make_no_images_error(skipped)
        warn_about_skipped_files(skipped)
        table.attrs["skipped"] = {file.name: file.reason for file in skipped}
        return table

    def compute_anomaly_map(self, image: Any) -> np.ndarray:
        """Return a float32 array of the upright image's height and width, in the units of `score`."""
        inputs = collect_images(image)
        if len(inputs) > 1:
            raise UserError(f"compute_anomaly_map takes one image; got {len(inputs):,}.")
        ((_, decoded),) = inputs.decode_images([0], self._get_state().select_value_range(inputs))
        if isinstance(decoded, SkippedFile):
            raise make_no_images_error([decoded])
        (result,) = (result for result in self.stream_results(inputs) if isinstance(result, ScoredImage))
        return resize_map(result.anomaly_map, decoded.size)

    def get_threshold(self) -> float:
        """Return the score above which an image is flagged at `false_alarm_rate`."""
        state = self._get_state()
        check_scene_count(state.scene_count, len(state.images), self.false_alarm_rate)
        return min(
            float(score)
            for score in self._held_out
            if compute_p_value(np.nextafter(score, np.inf), self._held_out, self._weights)
            <= self.false_alarm_rate
        )

    def stream_results(self, images: Any) -> Iterator[ScoredImage | SkippedFile]:
        """Yield a result for each image as it is scored, and the reason for each file that is not."""
        state = self._get_state()
        check_scene_count(state.scene_count, len(state.images), self.false_alarm_rate)
        inputs = collect_images(images, "new image")
        yield from inputs.skipped
        value_range = state.select_value_range(inputs)
        decoded = inputs.decode_images(range(len(inputs)), value_range, state.settings.decode_side)
        described = ((row, self._describe_image(image)) for row, image in decoded)
        for batch in batched(track_progress(described, len(inputs), "Screening"), BATCH_SIZE):
            yield from self._score_batch(batch, inputs)

    def _describe_image(self, image: Image.Image | SkippedFile) -> Features | int | SkippedFile:
        """Return the features of `image`, or its row among the known images if it is one of them."""
        if isinstance(image, SkippedFile):
            return image
        row = self._known_rows.get(hash_pixels(image))
        return self.extractor_.extract_features(image) if row is None else row

    def _score_batch(
        self, batch: tuple[tuple[int, Features | int | SkippedFile], ...], inputs: ImageInputs
    ) -> Iterator[ScoredImage | SkippedFile]:
        state = self.state_
        features = [item for _, item in batch if isinstance(item, dict)]
        all_distances = iter(self._scorer.compute_distances(features) if features else [])
        for row, item in batch:
            if isinstance(item, SkippedFile):
                yield item
                continue
            weights = self._weights
            if isinstance(item, int):  # a known image would match itself, so it keeps its held-out result
                known = state.images[item]
                components, anomaly_map, nearest = known.components, known.anomaly_map, known.nearest
                weights = np.where(np.arange(len(weights)) == item, 0, weights)
            else:
                distances = next(all_distances)
                components = state.normalisation.compute_components(distances).tolist()
                anomaly_map, nearest = state.normalisation.compute_map(distances), distances.nearest
            p_value = compute_p_value(max(components), self._held_out, weights)
            yield ScoredImage(
                file=inputs.names[row],
                score=max(components),
                p_value=p_value,
                flagged=bool(p_value <= self.false_alarm_rate),
                nearest=state.images[nearest].name,
                row=row,
                nearest_row=nearest,
                components=components,
                anomaly_map=anomaly_map,
            )


def resize_map(anomaly_map: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Interpolate a map of patches to `size`, which is (width, height)."""
    return np.array(Image.fromarray(anomaly_map).resize(size, Image.Resampling.BILINEAR))
