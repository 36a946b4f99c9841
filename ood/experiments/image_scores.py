"""The table `image_scores` that an experiment returns: a row for each test image, and a column for each method."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd


def describe_images(images: Iterable[Any], index: Any, label: Any, is_unknown: Any) -> pd.DataFrame:
    """Return the columns that identify each of the test `images`. `index` is its position in its test set."""
    ids = hash_images(images)
    return pd.DataFrame({"index": index, "label": label, "image_id": ids, "is_unknown": is_unknown})


def hash_images(images: Iterable[Any]) -> list[str]:
    """Return each image's `image_id`, by which `ood compare` knows that two runs scored the same images."""
    return [hashlib.sha256(np.ascontiguousarray(image)).hexdigest()[:10] for image in images]


def tabulate_scores(images: pd.DataFrame, scores: Mapping[str, np.ndarray], **labels: Any) -> pd.DataFrame:
    """Return `labels`, such as `unknown`, then the rows `images` of `describe_images`, then each method's `scores`."""
    columns = {method: np.asarray(values, np.float64) for method, values in scores.items()}
    return pd.DataFrame(labels | dict(images.reset_index(drop=True)) | columns)
