"""Build the site: papermill executes every page, then Jupyter Book compiles them, strictly."""

__lazy_modules__ = ["ood.cli.kernel"]

import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
import yaml

from ood.cli.added_runs import read_added_runs
from ood.cli.course import ASSIGNMENTS, create_course
from ood.cli.execution import execute_notebook, load_or_execute_notebook
from ood.cli.generated_pages import write_generated_pages
from ood.cli.generated_pages.assets import write_download_scripts
from ood.cli.html_export import add_download_links, remove_widgets
from ood.cli.kernel import terminate_kernels
from ood.cli.legacy_outputs import is_legacy_book_file
from ood.cli.page_cache import CacheEntry, list_library_files, observe_code
from ood.cli.sphinx_build import run_jupyter_book
from ood.cli.tracing import observe_path
from ood.device import count_workers
from ood.paths import BOOK, CONTENT
from ood.runs.notebook import Notebook, list_chapters, open_notebook
from ood.runs.outputs import OutputDirectory
from ood.settings import Settings

DOWNLOADS_DIRECTORY = "downloads"
KERNEL_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}  # for chapters that run side by side


def build_book(
    output_directory: Path, profile: str | None = None, run_directories: Sequence[Path] = ()
) -> Path:
    """Write the site to `output_directory/html`, and return the path of its front page.

    The results are read from the `study` records or, given a `profile`, computed with an empty cache. Each of
    `run_directories`, which `ood run` wrote, is added as a page.
    """
    settings = Settings(profile=profile or "study", mode="compute" if profile else "read", is_book=True)
    toc = yaml.safe_load((CONTENT / "_toc.yml").read_bytes())
    parts = {
        part["caption"]: [
            open_notebook(page["file"]) for page in part["chapters"] if page["file"] in list_chapters()
        ]
        for part in toc["parts"]
    }
    notebooks = [
        (notebook, notebook.values(settings.profile)) for part in parts.values() for notebook in part
    ]
    notebooks += [(open_notebook(str(path)), {}) for path in sorted(BOOK.glob("*.ipynb"))]
    runs = {f"your_run_{number}": run for number, run in enumerate(read_added_runs(run_directories), 1)}
    if runs:
        toc["parts"].append({"caption": "Your runs", "chapters": [{"file": name} for name in runs]})

    outputs = OutputDirectory(output_directory, "ood book", partial(is_legacy_book_file, output_directory))
    pages = [toc["root"], *(page["file"] for part in toc["parts"] for page in part["chapters"])]
    names = ["html/.buildinfo", *(f"html/{page}.html" for page in pages)]
    names += [f"{notebook.name}.failed.ipynb" for notebook, _ in notebooks]
    old_runs = output_directory.glob("html/**/your_run_[0-9]*")  # these must not stay in a legacy site
    names += [path.relative_to(output_directory).as_posix() for path in old_runs]
    cache = output_directory.resolve() / ".ood-book-cache"  # starts empty; only an unfinished build leaves it
    with outputs.stage_files(names) as staging, TemporaryDirectory(prefix="ood-book-") as temporary:
        source = Path(temporary).resolve() / "source"
        shutil.copytree(BOOK, source, ignore=shutil.ignore_patterns("results", "published", ".*"))
        shutil.copyfile(CONTENT / "_config.yml", source / "_config.yml")
        (source / "_toc.yml").write_text(yaml.safe_dump(toc), encoding="utf-8")
        exports = source.with_name("exports")  # a subdirectory for each page
        for (name, run), directory in zip(runs.items(), run_directories, strict=True):
            nbformat.write(run, source / f"{name}.ipynb")
            _copy_downloads(run, directory, exports / name)

        def write_page(notebook: Notebook, values: dict[str, Any]) -> None:
            (exports / notebook.name).mkdir(parents=True)
            arguments = notebook, values, replace(settings, export_directory=str(exports / notebook.name))
            if profile:
                executed = execute_notebook(*arguments, outputs, {"OOD_CACHE": str(cache)})
            else:
                executed = load_or_execute_notebook(*arguments, outputs, KERNEL_ENVIRONMENT)
            nbformat.write(executed, source / notebook.path.name)

        tasks = [*(partial(write_page, *each) for each in notebooks), partial(_write_assignments, source)]
        _run_concurrently(tasks, 1 if profile else count_workers())  # a sweep uses every core by itself
        for path in source.glob("*.ipynb"):
            _prepare_for_sphinx(path)
        write_generated_pages(parts, source)
        run_jupyter_book(source)
        # A download has the quick defaults, and not the study's hours of work.
        for notebook, _ in notebooks:
            shutil.copyfile(notebook.path, source / "_build/html/_sources" / notebook.path.name)
        for path in source.glob("*.ipynb"):
            destination = source / "_build/html" / DOWNLOADS_DIRECTORY / path.stem
            _copy_downloads(nbformat.read(path, as_version=4), exports / path.stem, destination)
        write_download_scripts(source / "_build/html")
        shutil.move(source / "_build/html", staging / "html")
    shutil.rmtree(cache, ignore_errors=True)
    return output_directory / "html/index.html"


def _run_concurrently(tasks: Sequence[Callable[[], None]], worker_count: int) -> None:
    """Call `tasks` in threads, each of which waits for a process. An error or an interrupt stops the others."""
    with ThreadPoolExecutor(worker_count) as pool:
        futures = [pool.submit(task) for task in tasks]
        try:
            for future in as_completed(futures):
                future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            while not all(future.done() for future in futures):
                terminate_kernels()  # repeatedly, as one may be about to start
                time.sleep(0.1)


def _write_assignments(source: Path) -> None:
    """Write the students' copies to `source`."""
    entry, directory = CacheEntry("assignments"), source.with_name("assignments")
    directory.mkdir()
    if not entry.restore_files(directory):
        observations = observe_code([*ASSIGNMENTS.glob("*.*"), *list_library_files()])
        observations.append(observe_path("directory", ASSIGNMENTS))
        for student_copy in create_course(source.with_name("course")):
            shutil.copy(student_copy, directory)
        entry.store_files(directory, observations)
    shutil.copytree(directory, source, dirs_exist_ok=True)


def _prepare_for_sphinx(path: Path) -> None:
    """Link the exported files, fold the injected parameters, and move alt texts to where MyST-NB reads them."""
    notebook = nbformat.read(path, as_version=4)
    remove_widgets(notebook)
    add_download_links(notebook, f"{DOWNLOADS_DIRECTORY}/{path.stem}/")
    for cell in notebook.cells:
        options = cell.metadata.setdefault("mystnb", {})
        if "injected-parameters" in cell.metadata.get("tags", []):
            cell.metadata.tags.append("hide-cell")
            options["code_prompt_show"] = "Show the values used for this page"
        for output in cell.get("outputs", []):
            if alt := output.get("metadata", {}).get("image/png", {}).get("alt"):
                options["image"] = {"alt": alt}
    nbformat.write(notebook, path)


def _copy_downloads(notebook: nbformat.NotebookNode, directory: Path, destination: Path) -> None:
    """Copy the figures and tables that the executed `notebook` exported, and no other file of `directory`."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    names = {
        name for output in outputs for name in output.get("metadata", {}).get("ood", {}).get("files", [])
    }
    for path in [*directory.glob("figures/*"), *directory.glob("tables/*")]:
        if (name := path.relative_to(directory).as_posix()) in names:
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination / name)
