"""`ood compare`: read the runs, and write a table and a figure for each metric."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import seaborn as sns
import yaml
from matplotlib.figure import Figure

from ood import plots
from ood.errors import UserError
from ood.metrics import METRIC_LABELS
from ood.plots.export import write_figure
from ood.report.export import write_table
from ood.runs.comparison import DEFAULT_METRICS, Run, compare_metric, select_metrics
from ood.runs.files import PARAMETERS_NAME, find_differences, format_value, read_digests
from ood.runs.notebook import list_chapters, open_notebook
from ood.runs.outputs import OutputDirectory
from ood.sweep import records
from ood.sweep.export import find_unused_path

MAX_FIGURE_ROWS = 100
METHOD_LABELS = plots.NAMES | {"mahalanobis": "Mahalanobis"}  # its form depends on the chapter


def compare_runs(
    names: Sequence[str], metrics: Sequence[str], group_columns: Sequence[str], output_directory: Path
) -> str:
    """Write the comparison of the runs `names` to `output_directory`, and return its summary."""
    if len(names) < 2:
        raise UserError("Give two runs or more: directories that `ood run` wrote, or NOTEBOOK:PROFILE.")
    runs = [read_run(name) for name in names]
    differences = find_differences([run.parameters for run in runs])
    parameters = pd.DataFrame(
        [[format_value(run.parameters.get(name)) for run in runs] for name in differences],
        pd.Index(differences, name="parameter"),
        [chr(ord("A") + index) if len(runs) <= 26 else f"R{index + 1}" for index in range(len(runs))],
    )
    legend = pd.DataFrame([names], pd.Index(["run"], name="parameter"), parameters.columns)
    sections = ["\n".join(f"{letter}: {name}" for letter, name in legend.iloc[0].items())]
    sections.append(parameters.to_string(index_names=False) if differences else "No parameter differs.")
    for run, letter in zip(runs, parameters.columns, strict=True):
        run.name = letter
    tables = {metric: compare_metric(runs, metric, group_columns) for metric in select_metrics(runs, metrics)}

    with OutputDirectory(output_directory, "ood compare").stage_files() as staging:
        paths = write_table(pd.concat([legend, parameters]), staging / "parameters.csv")
        for metric, table in tables.items():
            if table.low.isna().all():
                table = table.drop(columns=["low", "high"])
            path = find_unused_path(staging, metric, ".csv")
            paths += write_table(table, path, labels=METHOD_LABELS) + write_figure(
                plot_comparison(table, metric), path
            )
            note = "low and high: paired 95% interval" if "low" in table else "no paired interval"
            heading = f"{metric}, against the baseline {table.attrs['baseline']} ({note}):"
            sections.append(
                f"{heading}\n{table.to_string(index=False, na_rep='', float_format='{:.4f}'.format)}"
            )
    return "\n\n".join([*sections, f"Wrote to {output_directory}: {', '.join(path.name for path in paths)}"])


def read_run(name: str) -> Run:
    """Read the directory `name`, or the records that `NOTEBOOK:PROFILE` names."""
    directory, (chapter, _, profile) = Path(name), name.partition(":")
    if not directory.exists() and chapter in list_chapters() and profile:
        parameters = open_notebook(chapter).values(profile)
        results = records.read_records(chapter, profile)["results"]
        if results.empty:
            raise UserError(f"{chapter} has no records under the profile {profile}.")
        results = results.astype(object).fillna("").astype(str)
        # A record has no list of its parameters. They come first, before the methods and metrics.
        first_result = results.columns.isin(["method", "pre_accuracy", *DEFAULT_METRICS]).argmax()
        return Run(name, parameters, results, list(results.columns[:first_result]))
    if not (directory / "results.csv").is_file():
        raise UserError(
            f"{name} has no results.csv. Give a directory that `ood run` wrote, or NOTEBOOK:PROFILE."
        )
    try:
        results = pd.read_csv(directory / "results.csv", dtype=str, na_filter=False)
        text = (directory / PARAMETERS_NAME).read_text("utf-8")
        parameters = dict(yaml.safe_load(text) or {})
        parameters |= {key: f"{parameters[key]} ({digest})" for key, digest in read_digests(text).items()}
        jobs = [column for path in directory.glob("jobs.csv") for column in pd.read_csv(path, nrows=0)]
    except FileNotFoundError:
        raise UserError(
            f"{name} has no {PARAMETERS_NAME}. Repeat the run with this version of ood-book."
        ) from None
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the run {name}: {' '.join(str(error).split())}") from error
    return Run(name, parameters, results, jobs, directory / "scores")


def plot_comparison(table: pd.DataFrame, metric: str) -> Figure:
    """Return a drawn figure of a table from `compare_metric`: the values, and their differences."""
    groups = table.iloc[:, : table.columns.get_loc("run")]
    labels = [
        ", ".join(METHOD_LABELS.get(value, value) for value in row if value) for row in groups.to_numpy()
    ]
    positions, distinct_labels = pd.factorize(pd.Series(labels))
    series = table.groupby("run", sort=False)
    row_count = min(len(distinct_labels), max(1, MAX_FIGURE_ROWS // len(series)))
    height = 1.3 + row_count * (0.14 + 0.1 * len(series)) + 0.2 * (len(series) // 3)
    figure, (left, right) = plots.create_panels(1, 2, height, sharey=True)
    colours = sns.color_palette("colorblind", len(series))
    for index, (name, rows) in enumerate(series):
        y = positions[rows.index] + 0.7 * ((index + 0.5) / len(series) - 0.5)
        baseline_label = None if index else f"{table.attrs['baseline']} (baseline)"
        left.hlines(y, rows.baseline, rows[metric], color="0.8", zorder=1)
        left.plot(rows.baseline, y, "o", color="0.3", markerfacecolor="white", label=baseline_label)
        left.plot(rows[metric], y, "o", color=colours[index], markersize=4.5, label=name)
        right.plot(rows.difference, y, "o", color=colours[index], markersize=4.5)
        if "low" in rows:
            right.hlines(y, rows.low, rows.high, color=colours[index])
    right.axvline(0, color="grey", linestyle=":")
    left.set_yticks(np.arange(row_count), distinct_labels[:row_count], parse_math=False)
    left.set_ylim(row_count - 0.5, -0.5)
    left.set_xlabel(METRIC_LABELS.get(metric, metric), parse_math=False)
    right.set_xlabel("difference, with paired 95% interval" if "low" in table else "difference")
    if row_count < len(distinct_labels):
        figure.suptitle(f"The first {row_count} of {len(distinct_labels)} rows")
    for text in figure.legend(loc="outside lower center", ncols=3).get_texts():
        text.set_parse_math(False)
    figure.draw_without_rendering()
    return figure
