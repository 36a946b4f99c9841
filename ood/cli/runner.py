"""`ood run`: check the request, execute the notebook, and write its outputs."""

# These take seconds to import, so a wrong request fails before they are needed.
__lazy_modules__ = [
    "nbformat",
    "ood.cli.execution",
    "ood.cli.html_export",
    "ood.runs.files",
    "ood.sweep.cluster",
    "ood.sweep.export",
    "ood.sweep.records",
]

import hashlib
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nbformat

from ood.cli.execution import load_or_execute_notebook
from ood.cli.html_export import render_html
from ood.cli.legacy_outputs import is_legacy_run_file
from ood.device import select_device
from ood.errors import IncompleteRunError, UserError
from ood.parameters import is_divisible
from ood.paths import NOTEBOOKS
from ood.runs.files import RUN_FILE_NAMES, find_differences, format_parameters, format_value, write_run_files
from ood.runs.notebook import Notebook
from ood.runs.outputs import OutputDirectory
from ood.settings import Settings
from ood.sweep.cluster import connect_to_cluster
from ood.sweep.export import INCOMPLETE_NAME, make_file_stem
from ood.sweep.records import get_current_commit


def run_notebook(
    notebook: Notebook, changes: Mapping[str, Any], settings: Settings, output_directory: Path | None = None
) -> list[Path]:
    """Run `notebook` with its profile's values, overridden by `changes`. Return the paths of the outputs.

    By default they go to a directory in `runs/` that is named after the values, with a copy in `runs/NOTEBOOK`.
    """
    values, profile_values = notebook.values(settings.profile, changes), notebook.values(settings.profile)
    if settings.mode == "record":
        _check_recordable(notebook, values, profile_values)
        settings = replace(settings, commit=get_current_commit())
    elif values != profile_values:
        settings = replace(settings, profile="")
    if settings.scheduler:
        with connect_to_cluster(settings.scheduler):
            pass  # a wrong address fails now, and not after the live examples
    elif settings.device == "cuda":
        select_device(settings.device)

    latest = Path("runs", notebook.name)
    if output_directory and output_directory.resolve() != latest.resolve():
        directories = [output_directory]
    else:
        directories = [latest.with_name(make_run_name(notebook, values)), latest]
    page_name = f"{notebook.name}.html"
    names = [notebook.path.name, page_name, f"{notebook.name}.failed.ipynb", *RUN_FILE_NAMES]
    *archives, outputs = [_open_outputs(notebook, directory, names) for directory in directories]
    with outputs.stage_files(names) as staging, outputs.create_staging_directory() as exports:
        executed = load_or_execute_notebook(
            notebook, values, replace(settings, export_directory=str(exports)), outputs
        )
        # A parameter with no declared type would read `null` as text, and its default is None in any case.
        typed_values = {
            name: value
            for name, value in values.items()
            if value is not None or notebook.parameters[name].annotation != "Any"
        }
        texts = {notebook.path.name: nbformat.writes(executed)}
        write_run_files(exports, typed_values, texts[notebook.path.name], staging)
        texts[page_name] = render_html(executed, notebook.path, outputs.path)
        for name, text in texts.items():
            (staging / name).write_bytes(text.encode(errors="backslashreplace"))
        written_names = sorted(path.name for path in staging.iterdir())
        incomplete_reasons = [path.read_text(encoding="utf-8") for path in exports.glob(INCOMPLETE_NAME)]
        for archive in archives:
            with archive.stage_files() as archive_staging:
                shutil.copytree(staging, archive_staging, dirs_exist_ok=True)
    if incomplete_reasons:
        raise IncompleteRunError(f"{incomplete_reasons[0]} See {outputs.path / page_name}.")
    return [*(outputs.path / name for name in written_names), *(archive.path for archive in archives)]


def make_run_name(notebook: Notebook, values: dict[str, Any]) -> str:
    """Return a directory name that shows which of `values` differ from the defaults, and is unique to them all."""
    changed = find_differences([values, notebook.defaults])
    summary = make_file_stem(" ".join(f"{name} {format_value(values[name])}" for name in changed))
    digest = hashlib.sha256(format_parameters(values).encode()).hexdigest()[:8]
    return f"{notebook.name}-{summary or 'defaults'}-{digest}"


def _open_outputs(notebook: Notebook, directory: Path, names: list[str]) -> OutputDirectory:
    """Return the writer of `directory`, after checking that it may replace the files `names`."""
    if (directory / notebook.path.name).resolve() == notebook.path:
        raise UserError(f"The run would overwrite {notebook.path} itself. Choose another --out directory.")
    is_legacy = partial(is_legacy_run_file, directory, notebook.name)
    outputs = OutputDirectory(directory, _get_owner(notebook, directory), is_legacy)
    outputs.check_files(names)
    return outputs


def _get_owner(notebook: Notebook, output_directory: Path) -> str:
    """Identify a chapter by its name, and any other notebook by its path from `output_directory`."""
    if notebook.path.parent == NOTEBOOKS:
        return f"ood run {notebook.name}"
    if notebook.path.drive != output_directory.resolve().drive:  # on Windows, there is no relative path
        return f"ood run {notebook.path}"
    return f"ood run {os.path.relpath(notebook.path, output_directory.resolve())}"


def _check_recordable(notebook: Notebook, values: dict[str, Any], profile_values: dict[str, Any]) -> None:
    """Raise `UserError` unless `values` select a subset of the profile's jobs."""
    if notebook.path.parent != NOTEBOOKS:
        raise UserError("--record is for the book's own notebooks, not for copies.")
    for name, value in values.items():
        expected = profile_values[name]
        divisible = isinstance(value, list) and is_divisible(notebook.parameters[name].annotation)
        if not (set(value) <= set(expected) if divisible else value == expected):
            raise UserError(f"--record takes only a part of the profile, whose {name} is {expected}.")
