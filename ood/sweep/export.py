"""Collect a notebook's tables, scores and figures in the export directory, from which its run is written.

The kernel writes to `Settings.current().export_directory`. Without one, as in a script, nothing is exported.
"""

import filecmp
import re
import shutil
from collections import defaultdict
from pathlib import Path

import pandas as pd

from ood.paths import number_path
from ood.settings import Settings
from ood.sweep.jobs import Job
from ood.sweep.tables import Tables
from ood.table_formats import escape_formulas

SCORES_TABLE = "image_scores"  # goes to a run's `scores/`, and never into the records
SWEEPS_DIRECTORY = ".sweeps"  # a numbered subdirectory for each sweep
INCOMPLETE_NAME = ".incomplete"
MAX_STEM_LENGTH = 50


def get_export_directory() -> Path | None:
    """Return the directory that collects this run's files, or None if no run is being written."""
    directory = Settings.current().export_directory
    return Path(directory) if directory else None


def export_results(table: pd.DataFrame | str) -> None:
    """Make `table`, a data frame or CSV text, the run's `results.csv`, in place of its sweeps' results."""
    if directory := get_export_directory():
        write_csv(table, directory / "results.csv")


def export_scores(table: pd.DataFrame, name: str = "all") -> None:
    """Write `table`, which has a row for each test image, to the run's `scores/NAME.csv`."""
    if directory := get_export_directory():
        path = find_unused_path(directory / "scores", name, ".csv")
        write_csv(escape_formulas(table), path)
        first = path.with_stem(make_file_stem(name) or path.stem)
        if path != first and filecmp.cmp(path, first, shallow=False):  # an earlier sweep had the same job
            path.unlink()


def export_incomplete(reason: str) -> None:
    """Make `ood run` print `reason` and exit with a non-zero code, after it has written its outputs."""
    if directory := get_export_directory():
        (directory / INCOMPLETE_NAME).write_text(reason, encoding="utf-8")


def export_sweep_tables(tables: Tables, jobs: dict[str, Job]) -> None:
    """Add one sweep's `tables` and `jobs` to those of the run."""
    if not (directory := get_export_directory()) or tables["results"].empty:
        return
    number = 1 + max((int(path.name) for path in directory.glob(f"{SWEEPS_DIRECTORY}/*")), default=0)
    part = directory / SWEEPS_DIRECTORY / f"{number:06}"
    write_csv(tables["results"], part / "results.csv")
    write_csv(
        pd.DataFrame([{"job": job_id, **job} for job_id, job in jobs.items()], dtype=object),
        part / "jobs.csv",
    )
    for name, table in tables.items():
        if name not in ("results", SCORES_TABLE) and len(table):
            write_csv(table, find_unused_path(part, f"results-{name}", ".csv"))


def collect_exports(directory: Path, destination: Path) -> None:
    """Copy the files exported to `directory`, with the sweeps' tables of each name joined into one file.

    A job that several sweeps ran is kept once.
    """
    parts = defaultdict(list)
    seen: set[frozenset] = set()
    for part in sorted(directory.glob(f"{SWEEPS_DIRECTORY}/*")):
        # As text, so that no value changes.
        by_name = {path.name: pd.read_csv(path, dtype=str, na_filter=False) for path in part.iterdir()}
        results = {job_id: _list_cells(rows) for job_id, rows in by_name["results.csv"].groupby("job")}
        repeated_ids = [job_id for job_id, cells in results.items() if cells in seen]
        seen.update(results.values())
        for name, table in by_name.items():
            parts[name].append(table[~table.job.isin(repeated_ids)])
    for name, tables in parts.items():
        write_csv(pd.concat(tables), destination / name)
    shutil.copytree(directory, destination, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)


def find_unused_path(directory: Path, name: str, suffix: str) -> Path:
    """Return a new path in `directory` for `name`, which is numbered from its second use on."""
    directory.mkdir(parents=True, exist_ok=True)
    return number_path(directory / f"{make_file_stem(name) or 'unnamed'}{suffix}", omit_first=True)


def make_file_stem(text: str) -> str:
    """Return the first words of `text` in lower case, joined by hyphens: safe in a shell, a URL and LaTeX."""
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))[:MAX_STEM_LENGTH].rstrip("-")


def write_csv(table: pd.DataFrame | str, path: Path) -> None:
    """Write a data frame without its index, or CSV text. A file name in it may be invalid Unicode."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(table, str):
        path.write_bytes(table.encode(errors="backslashreplace"))
    else:
        table.to_csv(path, index=False, errors="backslashreplace", lineterminator="\n")


def _list_cells(rows: pd.DataFrame) -> frozenset:
    """Return a job's results, whatever other jobs share its table. Its id alone could be another experiment's too."""
    return frozenset(
        (index, name, text.removesuffix(".0"))
        for name, column in rows.items()
        for index, text in enumerate(column)
        if text
    )
