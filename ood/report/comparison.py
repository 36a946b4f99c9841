"""Our results beside the paper's and the best published ones."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
from IPython.display import Markdown, display

from ood.report.export import export_markdown_tables
from ood.report.tables import format_markdown_table
from ood.report.text import format_seed_count

TARGET_COLUMNS = ["Task", "We measured", "The paper", "Best published", "Our method"]


class Published(NamedTuple):
    """A published result, formatted like ours, and where it was checked."""

    value: str
    source: str
    url: str


class Target(NamedTuple):
    """A row of `targets`. `best` is None if no published result on the task has been confirmed."""

    task: str
    paper: str
    best: Published | None
    ours: str
    how: str


def targets(found: Sequence[Target]) -> None:
    """Display our results beside the paper's and the best published ones. The front page repeats them."""
    rows = [
        [task, ours, paper, f"{best.value} ([{best.source}]({best.url}))" if best else "none confirmed", how]
        for task, paper, best, ours, how in found
    ]
    text = f'<span id="comparison" class="claim"></span>\n\n{format_markdown_table(TARGET_COLUMNS, rows)}'
    files = export_markdown_tables(text, "published results")
    display(Markdown(text), metadata={"ood": {"targets": rows, "files": files}})


def format_mean_over_seeds(rows: pd.DataFrame, column: str = "auroc", spec: str = ".4f") -> str:
    """Return the mean of `column` and the range of its per-seed means, each in the format `spec`."""
    means = rows.groupby("seed")[column].mean()
    spread = f", {means.min():{spec}} to {means.max():{spec}}" * (len(means) > 1)
    return f"{means.mean():{spec}} ({format_seed_count(len(means))}{spread})"
