"""The wall time of the commands, beside that of an earlier commit, with the same Python and libraries.

Usage: python benchmarks/commands.py COMMIT [--chapters NAME...] [--no-book] [--record]

Each side runs from a temporary checkout, with a cache of its own. Uncommitted changes are not measured.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tarfile
import tomllib
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import numpy as np
import pandas as pd
from timing import ResultTable, time_call

from ood.paths import CONTENT

EDITED_CHAPTER = "simulation"


def time_process(command: list, directory: Path, statuses: tuple[int, ...] = (0,), **variables: str) -> float:
    """Return the wall time of `command`, whose working directory and cache are in `directory`."""
    environment = os.environ | {"OOD_CACHE": str(directory / "cache")} | variables
    seconds, process = time_call(
        subprocess.run, [*map(str, command)], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode in statuses, process.stderr
    return seconds


class Checkout:
    """The files of `commit`, compiled to bytecode as an installed package is, and a working directory."""

    def __init__(self, commit: str, directory: Path) -> None:
        self.root, self.directory = directory / "checkout", directory / "work"
        archive = subprocess.check_output(["git", "archive", commit], cwd=CONTENT)
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(self.root)
        compileall.compile_dir(self.root / "ood", quiet=1)
        self.directory.mkdir()
        scripts = tomllib.loads((self.root / "pyproject.toml").read_text())["project"]["scripts"]
        self.script = "from {0} import {1}; {1}()".format(*scripts["ood"].split(":"))

    def time_command(self, command: str) -> float:
        arguments = [sys.executable, "-c", self.script, *command.split()]
        return time_process(arguments, self.directory, PYTHONPATH=str(self.root))

    def edit_chapter(self, cell_type: str) -> None:
        """Add a line to the last cell of `cell_type` in `EDITED_CHAPTER`."""
        path = self.root / "notebooks" / f"{EDITED_CHAPTER}.ipynb"
        notebook = nbformat.read(path, as_version=4)
        [cell for cell in notebook.cells if cell.cell_type == cell_type][-1].source += "\n\nedited = True"
        nbformat.write(notebook, path)

    def read_mean_auroc(self, chapter: str) -> float:
        return pd.read_csv(self.directory / "runs" / chapter / "results.csv").auroc.mean()


def compare_commands(
    table: ResultTable, ours: Checkout, earlier: Checkout, options: argparse.Namespace
) -> None:
    def add_row(command: str, case: str, baseline_seconds: float | None = None) -> float:
        baseline_seconds = baseline_seconds or earlier.time_command(command)
        seconds = ours.time_command(command)
        baseline = {"baseline": options.commit[:7], "baseline_seconds": baseline_seconds}
        table.add_row(
            command=command, case=case, seconds=seconds, **baseline, ratio=baseline_seconds / seconds
        )
        return baseline_seconds

    add_row("list", "no cache is involved")
    for chapter in options.chapters:
        add_row(f"run {chapter}", "empty cache")
        add_row(f"run {chapter}", "repeated")
        if chapter == "simulation":  # the other chapters' methods have changed between versions
            np.testing.assert_allclose(
                *(each.read_mean_auroc(chapter) for each in (ours, earlier)), rtol=1e-3
            )
            add_row(f"run {chapter} -p seeds 0,1", "every job cached, but new values")
    if not options.no_book:
        baseline_seconds = add_row("book", "empty cache")  # version 0.1.0 reuses nothing in a rebuild
        for cell_type, part in {"markdown": "prose", "code": "code"}.items():
            ours.edit_chapter(cell_type)
            add_row("book", f"after editing the {part} of `{EDITED_CHAPTER}`", baseline_seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--chapters", nargs="*", default=["simulation"])
    parser.add_argument("--no-book", action="store_true")
    parser.add_argument("--record", action="store_true")
    options, table = parser.parse_args(), ResultTable("commands")
    with TemporaryDirectory() as temporary:
        ours = Checkout("HEAD", Path(temporary, "ours"))
        compare_commands(table, ours, Checkout(options.commit, Path(temporary, "earlier")), options)
    table.save_records()
