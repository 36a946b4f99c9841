"""Execute a notebook through papermill, or take its executed page from the cache."""

__lazy_modules__ = ["papermill", "nbclient.exceptions", "ood.cli.kernel"]  # a cached page needs none of them

import json
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from ood.cli.kernel import NotebookKernelManager
from ood.cli.page_cache import CacheEntry, observe_code
from ood.errors import UserError
from ood.paths import BOOK, NOTEBOOKS, PACKAGE, get_cache_directory
from ood.runs.notebook import Notebook
from ood.runs.outputs import OutputDirectory
from ood.settings import Settings

PAGE_NAME = ".page.ipynb"  # in a cache entry, beside the exported files


def load_or_execute_notebook(
    notebook: Notebook,
    values: dict[str, Any],
    settings: Settings,
    outputs: OutputDirectory,
    environment: dict[str, str] | None = None,
) -> nbformat.NotebookNode:
    """Like `execute_notebook`, but reuse the page and its exported files if nothing that it read has changed.

    A user's own notebook, a recording and a run on a cluster may have other effects, so they always execute.
    """
    if notebook.path.parent not in (NOTEBOOKS, BOOK) or settings.mode == "record" or settings.scheduler:
        return execute_notebook(notebook, values, settings, outputs, environment)
    observations = observe_code(PACKAGE / "cli" / name for name in ("execution.py", "kernel.py"))
    content = notebook.path.read_bytes()
    source = json.loads(content)
    prose = [cell.pop("source") for cell in source["cells"] if cell["cell_type"] == "markdown"]
    name = [notebook.path, values, replace(settings, export_directory="")]
    entry, exports = CacheEntry(name, [source, environment]), Path(settings.export_directory)
    if entry.restore_files(exports):
        executed = nbformat.v4.reads((exports / PAGE_NAME).read_bytes())
        cells = [cell for cell in executed.cells if cell.cell_type == "markdown"]
        for cell, lines in zip(cells, prose, strict=True):
            cell.source = "".join(lines)
        return executed

    with suppress(OSError):  # otherwise the kernel would create it, which counts as a changed input
        get_cache_directory().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as temporary:
        log = Path(temporary, "inputs.jsonl")
        executed = execute_notebook(notebook, values, settings, outputs, environment, str(log))
        observations += map(json.loads, log.read_bytes().splitlines())
    if notebook.path.read_bytes() == content:  # papermill read the file again
        (exports / PAGE_NAME).write_text(json.dumps(executed))
        entry.store_files(exports, observations)
    return executed


def execute_notebook(
    notebook: Notebook,
    values: dict[str, Any],
    settings: Settings,
    outputs: OutputDirectory,
    environment: dict[str, str] | None = None,
    input_log: str = "",
) -> nbformat.NotebookNode:
    """Execute `notebook` with the parameters `values`, and the extra variables `environment`.

    If a cell fails, publish the partly executed notebook as `NAME.failed.ipynb`, and raise `UserError`.
    """
    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # every failure is reported below
    kernel_options = {
        "settings": replace(settings, notebook=notebook.name),
        "notebook_directory": str(notebook.path.parent),
        "environment": environment or {},
        "input_log": input_log,
    }
    replies: list[dict[str, Any]] = []
    with outputs.create_staging_directory() as staging:
        path = staging / f"{notebook.name}.failed.ipynb"
        try:
            executed = papermill.execute_notebook(
                _escape_braces(notebook.path),
                _escape_braces(path),
                values,
                kernel_name="python3",
                kernel_manager_class=NotebookKernelManager,
                config=Config(NotebookKernelManager=kernel_options),
                on_cell_executed=lambda execute_reply, **_: replies.append(execute_reply["content"]),
                progress_bar={"desc": notebook.name, "leave": False, "disable": None},
                request_save_on_cell_execute=False,
            )
        except papermill.PapermillExecutionError as error:
            failure = error.exec_count, error.ename, error.evalue
        except DeadKernelError as error:
            raise UserError("The kernel died, perhaps out of memory. Finished jobs are saved.") from error
        else:
            if not replies or replies[-1]["status"] == "ok":
                return executed
            # Papermill stops at `sys.exit()`, but counts that as a success.
            failure = replies[-1]["execution_count"], "SystemExit", "the cell called exit()"
        outputs.publish_files(staging, remove_stale=False)
    cell_number, error_name, message = failure
    cause = message if error_name == "UserError" else f"{error_name}: {message}"
    raise UserError(f"Cell {cell_number} failed (see {outputs.path / path.name}). {cause}")


def _escape_braces(path: Path) -> str:
    """Escape `path` for papermill, which treats it as a format string."""
    return str(path).replace("{", "{{").replace("}", "}}")
