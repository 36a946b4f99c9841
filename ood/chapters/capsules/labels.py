"""Labels, colours and number formats of the chapters on capsules."""

import numpy as np
import pandas as pd

from ood.experiments.variants import VARIANTS

COLOURS = {"cnn": "#D55E00", "capsnet": "#0072B2", "memo": "#009E73"}
NETWORK_NAMES = VARIANTS | {"cnn_equal_cost": "CNN, equal cost", "memo_first_head": "memo, first head"}


def get_colour(network: str) -> str:
    """Return the colour of `network`, which a variant shares with its baseline."""
    return COLOURS[network.partition("_")[0]]


def format_network_label(network: str, width: object) -> str:
    return f"{NETWORK_NAMES[network]}, width {width}"


def format_injection(injection: str) -> str:
    return "all examples" if injection == "full" else f"{int(injection):,} example{'s' * (injection != '1')}"


def format_steps(values: pd.Series) -> str:
    """Return the median over seeds and their range. NaN is a level that was not reached, and sorts last."""
    ordered = ["not reached" if np.isnan(value) else f"{value:,.0f}" for value in np.sort(values)]
    return ordered[len(ordered) // 2] + f" ({ordered[0]} to {ordered[-1]})" * (ordered[0] != ordered[-1])


def format_factor(values: pd.Series) -> str:
    """Return the median over seeds of a ratio, and its range."""
    low, median, high = (f"{value:.1f}" for value in values.agg(["min", "median", "max"]))
    return median + f" ({low} to {high})" * (low != high)


def format_percent(values: pd.Series) -> str:
    """Return the mean over seeds and their range, in percent."""
    low, mean, high = (f"{100 * value:z.1f}" for value in values.agg(["min", "mean", "max"]))
    return "–" if values.isna().all() else mean + f" ({low} to {high})" * (len(values) > 1)


def format_points(differences: pd.Series) -> str:
    """Return the mean over seeds and their range, in signed percentage points."""
    mean, low, high = (f"{100 * value:+z.1f}" for value in differences.agg(["mean", "min", "max"]))
    return f"{mean} points" + f" ({low} to {high})" * (len(differences) > 1)
