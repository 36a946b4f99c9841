"""Compare the results of runs, job by job, with paired intervals where they scored the same images."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ood.errors import UserError, make_unknown_name_error
from ood.metrics import Z_95, compute_placements

DEFAULT_METRICS = ("auroc", "tnr_at_95_tpr", "peak_accuracy", "final_accuracy")
# Text columns that describe a result, and do not identify it.
DESCRIPTIVE_COLUMNS = {"job", "commit", "hardware", "precision", "versions", "weights", "own_scorers"}


@dataclass
class Run:
    """A run's directory or a chapter's records. `results` holds text, with "" for a missing value."""

    name: str
    parameters: dict[str, Any]
    results: pd.DataFrame
    job_parameters: list[str]  # the columns of `results` that are arguments of its jobs
    scores_directory: Path | None = None
    _scores: dict[str, pd.DataFrame] = field(default_factory=dict)

    def find_scores(self, row: pd.Series, metric: str) -> pd.DataFrame | None:
        """Return the `image_id` and `score` of the images behind the `metric` of a result `row`, if stored.

        For `auroc` there are also `is_unknown` and any `split`. For `STAGE_accuracy`, a score is an image's accuracy.
        """
        if self.scores_directory is None:
            return None
        path = self.scores_directory / f"{row.get('job', 'all')}.csv"
        if not path.is_file():
            return None
        if path.name not in self._scores:  # rows come job by job, so one file at a time is enough
            labels = dict.fromkeys(["image_id", *row.index], "category")
            self._scores = {path.name: pd.read_csv(path, dtype=labels)}
        table = self._scores[path.name]
        if metric != "auroc":
            if not {"stage", "head", "is_ten_digit", "accuracy"} <= set(table):
                return None
            table = table[(table.stage + "_accuracy" == metric) & (table["head"] == 0) & table.is_ten_digit]
            return table[["image_id"]].assign(score=table.accuracy.astype(float)) if len(table) else None
        if not {row.get("method"), "image_id", "is_unknown"} <= set(table):
            return None
        for column in table.columns.intersection(row.index):
            table = table[table[column] == row[column]]
        scores = table.filter(["split", "image_id", "is_unknown"]).assign(score=table[row.method]).dropna()
        return scores if len(scores) else None


class Series(NamedTuple):
    """The rows of a run that have one value of each parameter that the runs do not share."""

    label: str
    run: Run
    rows: pd.DataFrame


def select_metrics(runs: Sequence[Run], names: Sequence[str]) -> list[str]:
    """Return `names` after checking them, or the default metrics that all `runs` have."""
    numeric = [
        column
        for column in runs[0].results
        if all(column in run.results and _is_numeric(run.results[column]) for run in runs)
        and column not in {"job", "commit", *(name for run in runs for name in run.job_parameters)}
    ]
    for name in names:
        if name not in numeric:
            raise make_unknown_name_error("metric", name, numeric)
    if not numeric:
        raise UserError("The runs' results have no numeric column in common.")
    return list(dict.fromkeys(names)) or [name for name in DEFAULT_METRICS if name in numeric] or numeric[:1]


def compare_metric(runs: Sequence[Run], metric: str, group_columns: Sequence[str] = ()) -> pd.DataFrame:
    """Return a row for each series and each value of the text columns, such as `method`, and of `group_columns`.

    `metric` is the series' mean over the jobs that it shares with the baseline, the first run's largest series.
    `baseline` is the baseline's mean over those jobs. `low` and `high` bound the `difference` at 95%, and are NaN
    unless the metric is `auroc` or an accuracy of Part III, and every pair of jobs scored the same images.
    """
    keys = _find_key_columns(runs, metric)
    for name in group_columns:
        if name not in keys:
            raise make_unknown_name_error("column for --by", name, keys)
    tables = [
        _normalise_keys(run.results[run.results[metric] != ""] if metric == "auroc" else run.results, keys)
        for run in runs
    ]
    for run, table in zip(runs, tables, strict=True):
        if table.empty:
            raise UserError(f"Run {run.name} has no values of {metric}.")
    # A column that varies within a job, such as `method`, may have values that only one run has.
    row_keys = [
        key for key in keys if key == "method" or any(_varies_within_jobs(table, key) for table in tables)
    ]
    job_keys, tables = _select_shared_jobs(tables, [key for key in keys if key not in row_keys])
    other_keys = [key for key in keys if key not in (*row_keys, *job_keys, "seed")]
    baseline, *others = _split_series(runs, tables, job_keys, other_keys)
    groups = [
        key
        for key in (*job_keys, *row_keys)
        if key in group_columns
        or (not _is_numeric(values := pd.concat(table[key] for table in tables)) and values.nunique() > 1)
    ]
    rows = [
        row
        for series in others
        for row in _compare_series(baseline, series, metric, job_keys, row_keys, groups)
    ]
    table = pd.DataFrame(rows)
    table.attrs["baseline"] = baseline.label
    constant_columns = [key for key in groups if table[key].nunique() == 1 and key != "method"]
    return table.drop(columns=constant_columns)


def compute_paired_margin(
    pairs: Iterator[tuple[pd.DataFrame | None, pd.DataFrame | None]], expected: float
) -> float:
    """Return the half-width of the 95% interval of the mean difference in a metric over `pairs` of scores.

    For one pair of AUROCs, this is the interval of DeLong et al. (1988). Over several pairs, the terms of each
    image are added before they are squared, as jobs that share test images share their sampling error. The result
    is NaN if a pair's images differ, or if the scores do not give the `expected` difference.
    """
    terms, differences = [], []
    for first, second in pairs:
        columns = ["image_id", "is_unknown"]
        if (
            first is None
            or second is None
            or not np.array_equal(first.filter(columns), second.filter(columns))
        ):
            return np.nan
        # A result may be a mean over several splits of the test images.
        for rows in first.groupby(first.get("split", np.zeros(len(first)))).indices.values():
            if not (samples := _compute_image_differences(first.iloc[rows], second.iloc[rows])):
                return np.nan
            terms += [(each - each.mean()) / np.sqrt(len(each) * (len(each) - 1)) for each in samples]
            differences.append(samples[0].mean())
    if not differences or abs(np.mean(differences) - expected) > 1e-4:  # recorded results have five digits
        return np.nan
    return float(Z_95 * np.linalg.norm(pd.concat(terms).groupby(level=0).sum()) / len(differences))


def _compute_image_differences(first: pd.DataFrame, second: pd.DataFrame) -> list[pd.Series]:
    """Return, for each independent sample, a series by `image_id` whose mean is the difference in the metric.

    An AUROC has two samples, the known and the unknown images. With fewer than two images in one, return none.
    """
    image_ids, scores = first.image_id.to_numpy(), [each.score.to_numpy() for each in (first, second)]
    if "is_unknown" not in first:
        return [pd.Series(scores[0] - scores[1], image_ids)]
    is_unknown = first.is_unknown.to_numpy(bool)
    if min(is_unknown.sum(), (~is_unknown).sum()) < 2:
        return []
    placements = [compute_placements(each[~is_unknown], each[is_unknown]) for each in scores]
    masks = ~is_unknown, is_unknown
    return [pd.Series(a - b, image_ids[mask]) for mask, a, b in zip(masks, *placements, strict=True)]


def _compare_series(
    baseline: Series, series: Series, metric: str, job_keys: list[str], row_keys: list[str], groups: list[str]
) -> Iterator[dict[str, Any]]:
    first, second = baseline.rows, series.rows
    first_jobs, second_jobs = (_join_keys(rows, job_keys) for rows in (first, second))
    if first_jobs.isin(second_jobs).any():
        first, second = first[first_jobs.isin(second_jobs)], second[second_jobs.isin(first_jobs)]
    both = pd.concat([first.assign(_is_baseline=True), second.assign(_is_baseline=False)], ignore_index=True)
    both["_key"] = _join_keys(both, job_keys + row_keys)
    for _, rows in both.groupby(_join_keys(both, groups), sort=False):
        old, new = (rows[mask].sort_values("_key") for mask in (rows._is_baseline, ~rows._is_baseline))
        if is_matched := old._key.isin(new._key).any():
            old, new = old[old._key.isin(new._key)], new[new._key.isin(old._key)]
        old_mean, new_mean = (
            pd.to_numeric(each[metric]).groupby(each._key).mean(skipna=False).mean(skipna=False)
            for each in (old, new)
        )
        difference, margin = new_mean - old_mean if is_matched else np.nan, np.nan
        if (metric == "auroc" or metric.endswith("_accuracy")) and is_matched and len(old) == len(new):
            pairs = (
                (series.run.find_scores(a.dropna(), metric), baseline.run.find_scores(b.dropna(), metric))
                for (_, a), (_, b) in zip(new.iterrows(), old.iterrows(), strict=True)
            )
            margin = compute_paired_margin(pairs, difference)
        yield {key: rows[key].iloc[0] for key in groups} | {
            "run": series.label,
            "count": len(new),
            "baseline": old_mean,
            metric: new_mean,
            "difference": difference,
            "low": difference - margin,
            "high": difference + margin,
        }


def _find_key_columns(runs: Sequence[Run], metric: str) -> list[str]:
    """Return the columns that identify a result: the jobs' parameters, and the text columns such as `method`."""
    parameters = {name for run in runs for name in run.job_parameters}
    keys = [
        column
        for run in runs
        for column, values in run.results.items()
        if column in parameters
        or column == "unknown"
        or not (_is_numeric(values) or column.endswith("_parameter"))
    ]
    return [key for key in dict.fromkeys(keys) if key not in (*DESCRIPTIVE_COLUMNS, metric)]


def _select_shared_jobs(tables: list[pd.DataFrame], keys: list[str]) -> tuple[list[str], list[pd.DataFrame]]:
    """Return the `keys` on which jobs are matched, and each table's rows that then have a match in all the others.

    A key is added if some job still matches. Those with the most values, which the runs sweep over, go first.
    """
    shared_keys: list[str] = []
    for key in sorted(keys, key=lambda key: -min(table[key].nunique() for table in tables)):
        jobs = [_join_keys(table, [*shared_keys, key]) for table in tables]
        if shared_jobs := set.intersection(*map(set, jobs)):
            shared_keys.append(key)
            tables = [table[each.isin(shared_jobs)] for table, each in zip(tables, jobs, strict=True)]
    return [key for key in keys if key in shared_keys], tables


def _split_series(
    runs: Sequence[Run], tables: list[pd.DataFrame], job_keys: list[str], keys: list[str]
) -> Iterator[Series]:
    """Yield each run's series, the largest first. Averaging over `keys` would mix unlike conditions."""
    for run, table in zip(runs, tables, strict=True):
        jobs = table.groupby(_join_keys(table, job_keys))  # a width may only follow the architecture
        varying = [key for key in keys if jobs[key].nunique().max() > 1]
        parts = [rows for _, rows in table.groupby(_join_keys(table, varying), sort=False)]
        for rows in sorted(parts, key=len, reverse=True):
            labels = [f"{key}={rows[key].iloc[0]}" for key in varying if rows[key].iloc[0]]
            yield Series(", ".join([run.name, *labels]), run, rows)


def _normalise_keys(results: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Return the distinct rows with all of `keys`, in which `8.0` is written as `8`."""
    table = results.drop_duplicates()
    texts = table.reindex(columns=keys, fill_value="")
    return table.assign(
        **{key: texts[key].replace(re.compile(r"^(-?\d+)\.0$"), r"\1", regex=True) for key in keys}
    )


def _varies_within_jobs(table: pd.DataFrame, key: str) -> bool:
    return (table.groupby("job")[key].nunique().max() if "job" in table else table[key].nunique()) > 1


def _join_keys(table: pd.DataFrame, keys: list[str]) -> pd.Series:
    return pd.Series([repr(list(row)) for row in table[keys].to_numpy()], table.index, dtype=object)


def _is_numeric(texts: pd.Series) -> bool:
    return pd.to_numeric(texts[texts != ""], errors="coerce").notna().all()
