"""Render a screening as HTML that opens offline. File names are always escaped."""

import base64
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from ood.screening.detector import ScoredImage, resize_map
from ood.screening.fitting import FittedState, encode_jpeg, shrink_image, track_progress
from ood.screening.results import LabelledMetrics, Screening

REPORT_NAME, IMAGE_DIRECTORY = "report.html", "images"
DISPLAY_SIZE = 640
PAGE_SIZE = 100  # cards; the first page embeds its images, and the others load files on demand
MIN_CARD_COUNT = 12
REASONS = (  # in the order of `COMPONENTS`
    "a region looks unusual",
    "the whole image looks unusual",
    "a spot has an unusual colour or contrast",
    "the overall colour or brightness is unusual",
)
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    finalize=lambda value: value.encode(errors="backslashreplace").decode() if type(value) is str else value,
)


class Card(NamedTuple):
    name: str
    caption: str
    nearest: str
    sources: list[str]  # the URLs of the image, its anomaly map and its nearest known image


def compute_map_floor(state: FittedState) -> float:
    """Return the score at which maps start to show. Unlike the threshold, one odd known image cannot raise it."""
    scores, weights = np.array([(image.score, image.weight) for image in state.images]).T
    return float(np.quantile(scores, 0.7, weights=weights, method="inverted_cdf"))


def overlay_map(image: Image.Image, anomaly_map: np.ndarray, floor: float) -> Image.Image:
    """Tint `image` from transparent yellow, at a score of `floor`, to red at `floor` + 2.5."""
    level = resize_map(anomaly_map, image.size)[..., None] - floor
    colour = np.array([255, 220, 0]) - np.array([0, 220, 0]) * np.clip((level - 0.5) / 2, 0, 1)
    opacity = 0.7 * np.clip(level, 0, 1)
    return Image.fromarray((np.asarray(image) * (1 - opacity) + colour * opacity).astype(np.uint8))


def encode_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def make_cards(
    screening: Screening, results: Sequence[ScoredImage], directory: Path | None = None
) -> Iterator[Card]:
    """Yield a card for each result. Beyond the first page, images are written under `directory`, if it is given."""
    state = screening.detector.state_
    floor = compute_map_floor(state)
    value_range = state.select_value_range(screening.inputs)
    decoded = screening.inputs.decode_images([result.row for result in results], value_range, DISPLAY_SIZE)
    for position, (result, (_, image)) in enumerate(zip(results, decoded, strict=True)):
        caption = f"{'Flagged' if result.flagged else 'Not flagged'}, p = {result.p_value:.2g}"
        caption += f": {REASONS[np.argmax(result.components)]}" if result.flagged else ""
        if not isinstance(image, Image.Image):
            yield Card(result.file, f"{caption}. The file can no longer be read", result.nearest, [])
            continue
        image = shrink_image(image, DISPLAY_SIZE)
        jpegs = [
            encode_jpeg(each, DISPLAY_SIZE) for each in (image, overlay_map(image, result.anomaly_map, floor))
        ]
        jpegs.append(state.images[result.nearest_row].thumbnail)
        if directory is None or position < PAGE_SIZE:
            sources = [encode_data_url(jpeg) for jpeg in jpegs]
        else:
            sources = [f"{IMAGE_DIRECTORY}/{position + 1}-{kind}.jpg" for kind in ("image", "map", "nearest")]
            (directory / IMAGE_DIRECTORY).mkdir(exist_ok=True)
            for source, jpeg in zip(sources, jpegs, strict=True):
                (directory / source).write_bytes(jpeg)
        yield Card(result.file, caption, result.nearest, sources)


def make_known_cards(screening: Screening) -> Iterator[Card]:
    """Yield cards for the known images with the highest held-out scores, and for all that are far from normal."""
    known_images, floor = screening.detector.state_.images, compute_map_floor(screening.detector.state_)
    ranked = sorted(known_images, key=lambda image: -image.score)[:PAGE_SIZE]
    for position, known in enumerate(ranked):
        if position >= min(MIN_CARD_COUNT, len(known_images) / 10) and known.score < floor + 2.5:
            return
        nearest = known_images[known.nearest]
        with Image.open(BytesIO(known.thumbnail), formats=["JPEG"]) as image:
            overlay = encode_jpeg(overlay_map(image, known.anomaly_map, floor), DISPLAY_SIZE)
        sources = [encode_data_url(jpeg) for jpeg in (known.thumbnail, overlay, nearest.thumbnail)]
        yield Card(
            known.name,
            f"Score {known.score:.2f}: {REASONS[np.argmax(known.components)]}",
            nearest.name,
            sources,
        )


def render_gallery(screening: Screening, count: int) -> str:
    """Return an HTML fragment with the `count` most unusual images and the skipped files, for a notebook."""
    macros: Any = TEMPLATES.get_template("cards.html.j2").module
    cards = macros.render_cards(make_cards(screening, screening.images[:count]))
    return str(macros.render_style() + cards + macros.render_skipped(screening.list_skipped_files()))


def write_report(screening: Screening, directory: Path, metrics: LabelledMetrics | None = None) -> None:
    """Write `REPORT_NAME` into `directory`, with every flagged image."""
    results = screening.images[: max(screening.flagged_count, MIN_CARD_COUNT)]
    cards = track_progress(make_cards(screening, results, directory), len(results), "Writing the report")
    page = TEMPLATES.get_template("report.html.j2").render(
        summary=screening.summarise(),
        metrics=metrics,
        pages=list(batched(cards, PAGE_SIZE)),
        page_size=PAGE_SIZE,
        known_cards=[] if screening.is_unsorted else list(make_known_cards(screening)),
        skipped=screening.list_skipped_files(),
    )
    (directory / REPORT_NAME).write_text(page, encoding="utf-8")
