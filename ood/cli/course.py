"""Create an nbgrader course directory from the assignments."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from ood.cli.course_variants import create_variant
from ood.errors import UserError
from ood.paths import NOTEBOOKS
from ood.runs.outputs import OutputDirectory

ASSIGNMENTS = NOTEBOOKS / "assignments"
ASSIGNMENT_PATTERN = "ood[1-5]_*"  # excludes a teacher's own drafts
SEED_FILE = "seed.txt"  # not under source/, whose files nbgrader copies to the students
BOOK_LINK = re.compile(r"\]\((\w+)\.(?:md|ipynb)")


def create_course(course_directory: Path, seed: int | None = None, book_url: str = "") -> list[Path]:
    """Add the files that `course_directory` lacks, and return the students' copies. No file is replaced.

    `seed` selects the variant of each assignment, and defaults to that of an existing course.
    With `book_url`, the assignments' links lead to the book at that address.
    """
    if book_url and not re.fullmatch(r"(https?|file)://[^\s()<>]+", book_url):
        raise UserError(f"--book-url must be a URL such as https://example.edu/ood; got {book_url!r}.")
    seed = _resolve_seed(course_directory, seed)
    outputs = OutputDirectory(course_directory, "ood course")
    with outputs.create_staging_directory() as staging:
        for config in ASSIGNMENTS.glob("nbgrader_config.*"):
            shutil.copyfile(config, staging / config.name)
        if seed is not None:
            (staging / SEED_FILE).write_text(f"{seed}\n", encoding="utf-8")
        for path in sorted(ASSIGNMENTS.glob("*.ipynb")):
            source = Path("source", path.stem)
            if not any((course_directory / source).glob("*.ipynb")):  # a teacher may have renamed it
                notebook = create_variant(path, seed)
                if book_url:
                    _link_to_book(notebook, book_url)
                (staging / source).mkdir(parents=True)
                nbformat.write(notebook, staging / source / path.name)
            with suppress(OSError):  # nbgrader skips an assignment whose release directory exists, even empty
                (course_directory / "release" / path.stem).rmdir()
        outputs.add_missing_files(staging)
    (course_directory / "submitted").mkdir(exist_ok=True)

    process = run_nbgrader(course_directory, "generate_assignment", ASSIGNMENT_PATTERN, capture_output=True)
    if process.returncode:
        raise UserError(f"nbgrader generate_assignment failed in {course_directory}:\n{process.stderr}")
    return sorted(course_directory.glob(f"release/{ASSIGNMENT_PATTERN}/*.ipynb"))


def run_nbgrader(course_directory: Path, *arguments: str, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run the `nbgrader` command in `course_directory`. `options` go to `subprocess.run`."""
    # nbgrader looks `alembic` up on PATH, and this virtual environment may not be activated.
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    command = [sys.executable, "-P", "-m", "nbgrader", *arguments]
    return subprocess.run(
        command, cwd=course_directory, env=os.environ | {"PATH": search_path}, text=True, **options
    )


def _resolve_seed(course_directory: Path, seed: int | None) -> int | None:
    """Return the course's seed. Raise `UserError` if its assignments were created with another than `seed`."""
    path, stored_seed = course_directory / SEED_FILE, None
    if path.exists():
        try:
            stored_seed = int(path.read_bytes())
        except ValueError:
            raise UserError(f"{path} must contain only the course's seed, an integer.") from None
    elif not any(course_directory.glob(f"source/{ASSIGNMENT_PATTERN}/*.ipynb")):
        return seed
    if seed not in (None, stored_seed):
        origin = "without a seed" if stored_seed is None else f"with --seed {stored_seed}"
        raise UserError(f"{course_directory} was created {origin}. Use a new directory for --seed {seed}.")
    return stored_seed


def _link_to_book(notebook: NotebookNode, book_url: str) -> None:
    base_url = book_url.removesuffix("index.html").rstrip("/")
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = BOOK_LINK.sub(lambda match: f"]({base_url}/{match[1]}.html", cell.source)
