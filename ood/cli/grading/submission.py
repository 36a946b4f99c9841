"""Find a submitted file, whatever its name, and parse it, whatever it contains, into valid notebook cells."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_raw_cell

COLLECTION_RECORD = ".collection.json"  # in a submission's directory


@dataclass(eq=False)
class SubmittedCell:
    """The parts of a submitted cell that grading uses. Its outputs, tags and other metadata are discarded."""

    cell_type: str
    source: str
    grade_id: str = ""
    checksum: str = ""
    attachments: Any = None

    def to_node(self) -> NotebookNode:
        """Return a valid cell without metadata."""
        if self.cell_type == "code":
            return new_code_cell(self.source)
        if self.cell_type == "raw":
            return new_raw_cell(self.source)
        try:
            return new_markdown_cell(self.source, attachments=nbformat.from_dict(self.attachments))
        except nbformat.ValidationError:
            return new_markdown_cell(self.source)


def read_submission(
    expected: Path, grade_ids: set[str], notebook_names: Collection[str]
) -> tuple[list[SubmittedCell], list[str]]:
    """Return the cells of the student's version of the notebook `expected`, and notes for the teacher.

    If `expected` is missing or is not a notebook, it is the file below its directory that has the most of
    `grade_ids`, and among equals the newest. The assignment's other notebooks, `notebook_names`, are left out.
    """
    directory = expected.parent
    other_paths = [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file()
        and path not in [directory / f"{name}.ipynb" for name in notebook_names]
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]
    notebooks = {path: cells for path in [expected, *other_paths] if (cells := read_submitted_cells(path))}
    notes = read_collection_record(directory)["notes"]
    if not notebooks:
        return [], notes
    id_counts = {
        path: len(grade_ids & {cell.grade_id for cell in cells}) for path, cells in notebooks.items()
    }
    selected = max(notebooks, key=lambda path: (path == expected, id_counts[path], path.stat().st_mtime))
    for path in notebooks:
        name = format_file_name(path.relative_to(directory).as_posix())
        if path == selected != expected:
            notes.append(f"The file {name} was graded as `{expected.name}`.")
        elif path != selected and id_counts[path]:
            notes.append(f"The file {name} is another version, and was not graded.")
    return notebooks[selected], notes


def read_collection_record(directory: Path) -> dict[str, list]:
    """Return the file digests of each upload that was collected into `directory`, and the last one's notes."""
    path = directory / COLLECTION_RECORD
    return json.loads(path.read_bytes()) if path.exists() else {"uploads": [], "notes": []}


def format_file_name(name: str) -> str:
    """Return `name` as a Markdown code span on one line."""
    return f"`{''.join(each if each.isprintable() and each != '`' else '?' for each in name)}`"


def read_submitted_cells(path: Path) -> list[SubmittedCell]:
    """Return the cells of the notebook at `path`, or an empty list if it is not a notebook."""
    try:
        notebook = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return []
    cells = _get_field(notebook, list, "cells")
    return [_parse_cell(cell) for cell in cells if isinstance(cell, dict)]


def _parse_cell(cell: dict[str, Any]) -> SubmittedCell:
    source = _get_field(cell, str, "source") or "".join(map(str, _get_field(cell, list, "source")))
    return SubmittedCell(
        cell_type=_get_field(cell, str, "cell_type"),
        source=source.encode(errors="replace").decode(),  # a lone surrogate is valid JSON but not UTF-8
        grade_id=_get_field(cell, str, "metadata", "nbgrader", "grade_id"),
        checksum=_get_field(cell, str, "metadata", "nbgrader", "checksum"),
        attachments=cell.get("attachments"),
    )


def _get_field[T](value: Any, expected_type: type[T], *keys: str) -> T:
    """Return `value[keys[0]][keys[1]]...`, or an empty `expected_type` if it is missing or of another type."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, expected_type) else expected_type()
