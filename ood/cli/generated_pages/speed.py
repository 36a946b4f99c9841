"""The Speed page, from the tables that the scripts in `benchmarks/` record."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from ood.report import format_list, format_markdown_table
from ood.sweep import records

NOT_RUN = "*Not run.*"


def render_speed() -> dict[str, str]:
    """Return the page's sections by name. A recorded row goes to the table whose columns it has."""
    paths = sorted((records.RESULTS / "speed").glob("*.csv"))
    rows = pd.concat([pd.read_csv(path, dtype={"commit": str}) for path in paths])
    profiled = rows.reindex(columns=["work", "case", "profile"]).dropna()
    return {
        "machines": "\n".join(_describe_machine(group) for _, group in rows.groupby("hardware", sort=False)),
        "ratios": _format_tables(rows, "ours", ["Work", "Input", "Baseline", "Ours", "Ratio"], _format_ratio),
        "profiles": "\n".join(f"- {row.work}, {row.case}: {row.profile}." for row in profiled.itertuples())
        or NOT_RUN,
        "commands": _format_tables(
            rows, "baseline", ["Command", "Case", "Time", "Beside", "Its time", "Ratio"], _format_command
        ),
        "interfaces": _format_tables(
            rows, "notebook_seconds", ["Work", "Input", "Function", "Notebook", "Command"], _format_interfaces
        ),
        "scaling": _format_tables(
            rows, "tenfold_seconds", ["Work", "Usual size", "It needs", "Time", "Memory, MB"], _format_scaling
        ),
    }


def _format_tables(
    rows: pd.DataFrame, column: str, header: list[str], format_row: Callable[[Any], list[str]]
) -> str:
    """Return the `rows` that have a value in `column`, as one table for each hardware."""
    if column not in rows:
        return NOT_RUN
    return "\n\n".join(
        f"**{hardware}**\n\n{format_markdown_table(header, [format_row(row) for row in group.itertuples()])}"
        for hardware, group in rows.dropna(subset=column).groupby("hardware", sort=False)
    )


def _describe_machine(rows: pd.DataFrame) -> str:
    versions = format_list(f"`{each}`" for each in rows.versions.unique())
    commits = format_list(f"`{each[:7]}`" for each in rows.commit.unique())
    precision = format_list(rows.precision.unique())
    return f"- **{rows.hardware.iloc[0]}**, whose fastest native format is {precision}; {versions}; commit {commits}."


def _format_ratio(row: Any) -> list[str]:
    return [row.work, row.case, *map(_format_seconds, (row.plain, row.ours)), f"{row.plain / row.ours:.3g}×"]


def _format_command(row: Any) -> list[str]:
    ours = [f"`ood {row.command}`", row.case, _format_seconds(row.seconds)]
    baseline = [f"`{row.baseline}`", _format_seconds(row.baseline_seconds)]
    return [*ours, *baseline, f"{row.baseline_seconds / row.seconds:.3g}×"]


def _format_interfaces(row: Any) -> list[str]:
    seconds = row.function_seconds, row.notebook_seconds, row.command_seconds
    return [row.work, row.case, *map(_format_seconds, seconds)]


def _format_scaling(row: Any) -> list[str]:
    seconds = f"{_format_seconds(row.seconds)} → {_format_seconds(row.tenfold_seconds)}"
    megabytes = f"{row.megabytes:.0f} → {row.tenfold_megabytes:.0f}"
    return [row.work, f"{row.size:,.0f}", row.needs, seconds, megabytes]


def _format_seconds(seconds: float) -> str:
    if pd.isna(seconds):
        return ""
    value, unit = (seconds, "s") if seconds >= 0.1 else (1000 * seconds, "ms")
    return f"{float(f'{value:.3g}'):,g}&nbsp;{unit}"
