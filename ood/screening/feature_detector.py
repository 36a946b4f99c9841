"""The detector for embeddings and tabular features: a Mahalanobis distance that no column's unit affects."""

__lazy_modules__ = ["sklearn.model_selection"]  # slow to import, and only `fit` needs it

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import GroupKFold

from ood.errors import UserError
from ood.metrics import convert_to_array
from ood.scorers import Mahalanobis, p_values
from ood.scorers.calibration import compute_min_calibration_count
from ood.scorers.mahalanobis import Gaussians
from ood.screening.detector_file import FEATURES_FORMAT_NAME, read_tensor_file, write_tensor_file

FOLD_COUNT = 10
MIN_ROW_COUNT = 5
CONSTANT_SCALE = 1e-9  # of a column that never varies, as a fraction of its value: any change is then unusual


class StandardisedGaussian(NamedTuple):
    centre: torch.Tensor
    scale: torch.Tensor
    precision: torch.Tensor  # of the standardised columns

    def compute_distances(self, rows: np.ndarray) -> np.ndarray:
        gaussian = Gaussians(torch.zeros_like(self.centre)[None], self.precision, len(self.centre))
        return (
            gaussian.compute_squared_distances((torch.tensor(rows) - self.centre) / self.scale)[:, 0]
            .sqrt()
            .numpy()
        )


def fit_gaussian(rows: np.ndarray) -> StandardisedGaussian:
    """Standardise each column, and shrink their covariance, so that there may be fewer rows than columns."""
    centre = rows.mean(0)
    scale = np.where(
        np.ptp(rows, axis=0) > 0, rows.std(0), CONSTANT_SCALE * np.where(centre, np.abs(centre), 1)
    )
    scorer = Mahalanobis(shrink=True, false_alarm_rate=None, device="cpu").fit((rows - centre) / scale)
    return StandardisedGaussian(torch.tensor(centre), torch.tensor(scale), scorer.gaussians_[0].precision)


class FeatureDetector:
    """Flags rows of features that are unlike the known, normal ones.

    - `false_alarm_rate`: the fraction of normal rows that may be flagged. It can be changed after `fit`.

    `features` is a data frame, whose columns are matched by name, or an array or tensor with a row for each sample.
    """

    def __init__(self, false_alarm_rate: float = 0.05) -> None:
        compute_min_calibration_count(false_alarm_rate)  # validates the rate
        self.false_alarm_rate = false_alarm_rate

    def fit(self, features: Any) -> Self:
        """Fit on normal rows, and calibrate on their out-of-fold scores. Identical rows share a fold."""
        vars(self).pop("gaussian_", None)
        table = _convert_to_table(features)
        rows = _get_finite_rows(table)
        groups = pd.factorize(pd.util.hash_pandas_object(table, index=False))[0]
        self.distinct_count_ = len(np.unique(groups))
        self._check_row_count()
        self.feature_names_, self.held_out_ = list(table), np.empty(len(rows))
        folds = GroupKFold(min(FOLD_COUNT, self.distinct_count_), shuffle=True, random_state=0)
        for train, test in folds.split(rows, groups=groups):
            self.held_out_[test] = fit_gaussian(rows[train]).compute_distances(rows[test])
        self.gaussian_ = fit_gaussian(rows)
        return self

    def screen_features(self, features: Any) -> pd.DataFrame:
        """Return `score`, `p_value` and `flagged` for each row, under the index of `features`."""
        gaussian, table = self._get_gaussian(), _convert_to_table(features)
        self._check_row_count()
        if missing := [name for name in self.feature_names_ if name not in table]:
            raise UserError(
                f"The features lack {len(missing):,} of the detector's columns, such as {missing[0]!r}."
            )
        if not isinstance(features, pd.DataFrame) and table.shape[1] != len(self.feature_names_):
            raise UserError(f"The detector has {len(self.feature_names_):,} columns; got {table.shape[1]:,}.")
        scores = gaussian.compute_distances(_get_finite_rows(table[self.feature_names_]))
        result = pd.DataFrame({"score": scores, "p_value": p_values(scores, self.held_out_)}, table.index)
        return result.assign(flagged=result.p_value <= self.false_alarm_rate)

    def save(self, path: str | Path) -> None:
        """Write one file, which holds statistics and no row of the data. Only a detector file is replaced."""
        tensors = self._get_gaussian()._asdict() | {"held_out": torch.tensor(self.held_out_)}
        content = {
            "rate": float(self.false_alarm_rate),
            "names": self.feature_names_,
            "count": self.distinct_count_,
        }
        write_tensor_file(Path(path).expanduser(), FEATURES_FORMAT_NAME, content, tensors)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` wrote."""
        content, tensors = read_tensor_file(Path(path).expanduser(), FEATURES_FORMAT_NAME)
        detector = cls(content["rate"])
        detector.feature_names_, detector.distinct_count_ = content["names"], content["count"]
        detector.held_out_ = tensors.pop("held_out").numpy()
        detector.gaussian_ = StandardisedGaussian(**tensors)
        return detector

    def _get_gaussian(self) -> StandardisedGaussian:
        if not hasattr(self, "gaussian_"):
            raise UserError("This FeatureDetector is not fitted. Call fit(features) or load(path) first.")
        return self.gaussian_

    def _check_row_count(self) -> None:
        required = max(MIN_ROW_COUNT, compute_min_calibration_count(self.false_alarm_rate))
        if self.distinct_count_ < required:
            raise UserError(
                f"false_alarm_rate={self.false_alarm_rate} requires {required:,} distinct known rows; "
                f"got {self.distinct_count_:,}."
            )


def _convert_to_table(features: Any) -> pd.DataFrame:
    values = convert_to_array(features)
    if np.ndim(values) != 2 or not np.size(values):
        raise UserError(
            f"features must have a row for each sample, and a column for each feature; got shape {np.shape(values)}."
        )
    table = pd.DataFrame(values).rename(columns=str)
    if table.columns.has_duplicates:
        raise UserError(
            f"The features have two columns named {table.columns[table.columns.duplicated()][0]!r}."
        )
    return table


def _get_finite_rows(table: pd.DataFrame) -> np.ndarray:
    if text_columns := [
        name for name, dtype in table.dtypes.items() if not pd.api.types.is_numeric_dtype(dtype)
    ]:
        raise UserError(f"The column {text_columns[0]!r} is not numeric. Make it the index, or drop it.")
    rows = np.ascontiguousarray(table.to_numpy(np.float64, na_value=np.nan))
    for row, column in np.argwhere(~np.isfinite(rows))[:1]:
        raise UserError(
            f"Row {table.index[row]} has {rows[row, column]} in the column {table.columns[column]!r}."
        )
    return rows
