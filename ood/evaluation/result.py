"""The tables and the figure of a benchmark."""

from __future__ import annotations

__lazy_modules__ = ["matplotlib.figure", "matplotlib.pyplot"]

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ood.errors import make_unknown_name_error
from ood.metrics import METRIC_LABELS, compare, compute_metric_intervals
from ood.table_formats import escape_formulas, format_latex


@dataclass(frozen=True, repr=False)
class EvaluationResult:
    """What `evaluate_model` returns."""

    metrics: pd.DataFrame
    """A row per `method` and `unknown` set. Each metric, and the paired `lead` in AUROC over `baseline`, has a
    95% interval in the columns `NAME_low` and `NAME_high`."""
    scores: pd.DataFrame
    """A row per test image: its `set`, its `index` in that set, its `file` if any, and each method's score."""
    baseline: str
    """The method that `lead` refers to."""
    accuracy: float | None
    """The accuracy on the known images, or None if they have no labels."""

    def __repr__(self) -> str:
        return self.format_table().to_string()

    def format_table(self, metrics: Sequence[str] = ("auroc", "lead")) -> pd.DataFrame:
        """Return `metrics` as percentages with intervals: a row per method, and columns per unknown set."""
        table = self.metrics.set_index(["method", "unknown"])
        cells = {
            _get_metric_label(metric): (100 * table[[metric, f"{metric}_low", f"{metric}_high"]]).apply(
                lambda row: "{:z.1f} ({:.1f}, {:.1f})".format(*row), axis="columns"
            )
            for metric in metrics
        }
        by_set = pd.DataFrame(cells).groupby("unknown", sort=False)
        return pd.concat({name: rows.droplevel("unknown") for name, rows in by_set}, axis="columns")

    def to_csv(self, path: str | Path | None = None) -> str | None:
        """Write `metrics` as CSV to `path`, or return the text if `path` is None."""
        return escape_formulas(self.metrics).to_csv(path, index=False)

    def to_latex(
        self, path: str | Path | None = None, metrics: Sequence[str] = ("auroc", "lead")
    ) -> str | None:
        """Write `format_table(metrics)` as a booktabs table to `path`, or return the text if `path` is None."""
        text = format_latex(self.format_table(metrics).rename_axis(index=None), booktabs=True)
        if path is None:
            return text
        Path(path).expanduser().write_text(text, encoding="ascii")
        return None

    def plot_metrics(self, metric: str = "auroc") -> Figure:
        """Return a figure of `metric` and its 95% interval for each method, with a panel per unknown set."""
        label, sets = _get_metric_label(metric), self.metrics.groupby("unknown", sort=False)
        methods = self.metrics.groupby("method")[metric].mean().sort_values().index
        figure, axes = plt.subplots(
            len(sets),
            sharex=True,
            squeeze=False,
            figsize=(6.5, len(sets) * (0.9 + 0.2 * len(methods))),
            layout="constrained",
        )
        for axis, (name, rows) in zip(axes[:, 0], sets, strict=True):
            rows, positions = rows.set_index("method").loc[methods], np.arange(len(methods))
            axis.axvline(rows[metric][self.baseline], color="grey", linestyle=":")
            axis.hlines(positions, rows[f"{metric}_low"], rows[f"{metric}_high"])
            axis.plot(rows[metric], positions, "o", markersize=4)
            axis.set_yticks(positions, methods, parse_math=False)
            axis.tick_params(labelbottom=True)
            axis.set_title(f"Known against {name}", parse_math=False)
        figure.supxlabel(
            f"{label} with 95% interval (dotted: {self.baseline})", parse_math=False, size="medium"
        )
        plt.close(figure)  # or a notebook would display it twice
        return figure


def tabulate_metrics(scores: pd.DataFrame, methods: Sequence[str], baseline: str) -> pd.DataFrame:
    """Return the `metrics` table of an `EvaluationResult` from its `scores` table."""
    sets = dict(iter(scores.groupby("set", sort=False)))
    known = sets.pop("known")
    return pd.DataFrame(
        {"method": method, "unknown": name}
        | compute_metric_intervals(known[method], unknown[method])
        | compare((known[method], unknown[method]), (known[baseline], unknown[baseline]))
        for method in methods
        for name, unknown in sets.items()
    )


def _get_metric_label(metric: str) -> str:
    if metric not in METRIC_LABELS:
        raise make_unknown_name_error("metric", metric, METRIC_LABELS)
    return METRIC_LABELS[metric]
