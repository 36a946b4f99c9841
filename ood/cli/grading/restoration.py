"""Rebuild a submission so that it contains each of the assignment's cells exactly once."""

import os
import re
from copy import deepcopy
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from nbconvert.exporters import NotebookExporter
from nbformat import NotebookNode
from nbformat.v4 import new_notebook
from nbgrader.api import Gradebook, Notebook
from nbgrader.preprocessors import ClearHiddenTests, ClearMarkScheme
from nbgrader.utils import compute_checksum, is_grade, is_solution

from ood.cli.grading.paths import find_submission_directories
from ood.cli.grading.review import add_review_note
from ood.cli.grading.submission import SubmittedCell, read_submission

TOP_LEVEL_FUNCTION = re.compile(r"^def\s+(\w+)", re.MULTILINE)


class SubmissionExporter(NotebookExporter):
    """An `Autograde.exporter_class` that restores a submission before any preprocessor validates it."""

    def __init__(self, **options: Any) -> None:
        """Add each submission's missing notebooks to the converter's list, so that misnamed ones are graded.

        The converter creates its exporter between listing the notebooks and grading them, and has no hook there.
        """
        super().__init__(**options)
        converter: Any = self.parent
        course = converter.coursedir
        with Gradebook(course.db_url, course.course_id) as gradebook:
            for assignment in gradebook.assignments:
                names = [
                    each.name for each in assignment.notebooks if fnmatchcase(each.name, course.notebook_id)
                ]
                if names and fnmatchcase(assignment.name, course.assignment_id):
                    for directory in find_submission_directories(course, assignment.name).values():
                        converter.assignments[directory] = [
                            f"{directory}{os.sep}{name}.ipynb" for name in names
                        ]

    def from_filename(self, filename: str, resources: Any = None, **options: Any) -> Any:
        names, course = resources["nbgrader"], self.parent.coursedir  # type: ignore[union-attr]
        submitted = course.format_path(course.submitted_directory, names["student"], names["assignment"])
        if Path(filename).parent != Path(submitted):  # the second pass, which executes the restored copy
            return super().from_filename(filename, resources, **options)
        with Gradebook(names["db_url"], course.course_id) as gradebook:
            stored = gradebook.find_notebook(names["notebook"], names["assignment"])
            templates = read_template_cells(stored)
            notebook_names = [each.name for each in stored.assignment.notebooks]
        grade_ids = {template.metadata.nbgrader.grade_id for template in templates}
        cells, notes = read_submission(Path(filename), grade_ids, notebook_names)
        notebook = restore_notebook(cells, templates)
        for note in notes:
            add_review_note(notebook, note)
        return self.from_notebook_node(notebook, resources, **options)


def read_template_cells(notebook: Notebook) -> list[NotebookNode]:
    """Return the answer stubs and the locked cells, with hidden tests, as the gradebook stores them."""
    points = {cell.name: cell.max_score for cell in [*notebook.grade_cells, *notebook.task_cells]}
    templates = []
    for stored in notebook.source_cells:
        template = SubmittedCell(stored.cell_type, stored.source).to_node()
        template.metadata["nbgrader"] = {
            "schema_version": 3,
            "grade_id": stored.name,
            "cell_type": stored.cell_type,
            "checksum": stored.checksum,
            "locked": stored.locked,
            "grade": any(cell.name == stored.name for cell in notebook.grade_cells),
            "solution": any(cell.name == stored.name for cell in notebook.solution_cells),
            "task": any(cell.name == stored.name for cell in notebook.task_cells),
        } | ({"points": points[stored.name]} if stored.name in points else {})
        templates.append(template)
    return templates


def restore_notebook(cells: list[SubmittedCell], templates: list[NotebookNode]) -> NotebookNode:
    """Return a notebook with each of `templates` once, all of the student's work, and a note per repair."""
    restoration = Restoration(cells)
    for template in deepcopy(templates):
        if is_solution(template):
            restoration.restore_answer(template)
        else:
            restoration.restore_locked_cell(template)
    notebook = new_notebook(cells=[restoration.nodes[cell] for cell in restoration.cells])
    notes = restoration.notes if cells else ["The file is not a notebook, or has no cells."]
    for note in notes:
        add_review_note(notebook, note)
    return notebook


class Restoration:
    """Assigns templates, in the assignment's order, to submitted cells. Other cells stay ungraded."""

    def __init__(self, cells: list[SubmittedCell]) -> None:
        self.cells = list(cells)
        self.nodes = {cell: cell.to_node() for cell in cells}
        self.notes: list[str] = []
        self.previous_index = -1  # of the cell that received the previous template
        self.answer: SubmittedCell | None = None  # the most recent one, to which the next test applies
        self.answer_versions: list[SubmittedCell] = []

    def restore_answer(self, template: NotebookNode) -> None:
        """Find the answer by its id or by the functions that it defines, and list its other versions."""
        grade_id = template.metadata.nbgrader.grade_id
        functions = set(TOP_LEVEL_FUNCTION.findall(template.source))

        def defines_functions(cell: SubmittedCell) -> bool:
            return bool(functions) and functions <= set(TOP_LEVEL_FUNCTION.findall(cell.source))

        matches = [
            cell
            for cell in self.cells
            if cell.grade_id == grade_id or (cell.cell_type == "code" and defines_functions(cell))
        ]
        stubs = [cell for cell in matches if cell.source.strip() == template.source.strip()]
        versions = [cell for cell in matches if cell not in stubs]
        candidates = [  # a cell that belongs to another template can only be a version to retry
            cell
            for cell in matches
            if cell.grade_id in ("", grade_id) and "nbgrader" not in self.nodes[cell].metadata
        ]
        answer = max(
            [cell for cell in candidates if cell in versions] or candidates,
            key=lambda cell: (defines_functions(cell), cell.grade_id == grade_id, cell.cell_type == "code"),
            default=None,
        )
        self._note_damage(template, answer, matches)
        for stub in stubs:
            # A spare stub would replace the student's function by the unimplemented one.
            if stub is not answer and "nbgrader" not in self.nodes[stub].metadata:
                self.cells.remove(stub)
        for cell in filter(defines_functions, versions):
            if cell is not answer and cell.grade_id == grade_id:
                self.nodes[cell] = SubmittedCell("code", cell.source).to_node()
                self.nodes[cell].metadata["ood"] = {"retry_only": True}
        if answer:
            restored = SubmittedCell(template.cell_type, answer.source, attachments=answer.attachments)
            template.update(restored.to_node() | {"metadata": template.metadata})
        self._assign_template(template, answer)
        self.answer = answer
        self.answer_versions = [cell for cell in versions if cell is answer or defines_functions(cell)]

    def restore_locked_cell(self, template: NotebookNode) -> None:
        """Restore a test, a question or given code. An edited copy is kept above it, as ungraded work."""
        grade_id, released_source = template.metadata.nbgrader.grade_id, _remove_hidden_regions(template)
        matches = [cell for cell in self.cells if cell.grade_id == grade_id] or [
            cell for cell in self.cells if not cell.grade_id and cell.source.strip() == released_source
        ]
        later_matches = [cell for cell in matches if self.cells.index(cell) > self.previous_index]
        match = next(iter(later_matches or matches), None)
        self._note_damage(template, match, matches)
        if match and not _is_unedited(match, template, released_source):
            self.notes.append(f"The locked cell `{grade_id}` was edited. The original follows it.")
            self._insert_template(template, self.cells.index(match) + 1)
        else:
            if match and grade_id == "parameters" and match.source.strip() != released_source:
                self.notes.append("It has the parameters of another course, and was graded with this one's.")
            self._assign_template(template, match)

        versions = self.answer_versions
        if is_grade(template) and any(
            cell is not self.answer or self.cells.index(cell) > self.previous_index for cell in versions
        ):
            template.metadata["ood"] = {"retry_with": [self.nodes[cell].id for cell in versions]}

    def _assign_template(self, template: NotebookNode, cell: SubmittedCell | None) -> None:
        """Replace `cell`, or, if it is missing, insert after the code that follows the previous template."""
        if cell:
            template.id = self.nodes[cell].id  # an earlier test's `retry_with` may refer to it
            self.nodes[cell], self.previous_index = template, self.cells.index(cell)
            return
        index = self.previous_index + 1
        while 0 < index < len(self.cells) and self.cells[index].cell_type == "code":
            if self.cells[index].grade_id not in ("", self.cells[self.previous_index].grade_id):
                break
            index += 1
        self._insert_template(template, index)

    def _insert_template(self, template: NotebookNode, index: int) -> None:
        cell = SubmittedCell(template.cell_type, template.source, template.metadata.nbgrader.grade_id)
        self.cells.insert(index, cell)
        self.nodes[cell], self.previous_index = template, index

    def _note_damage(
        self, template: NotebookNode, cell: SubmittedCell | None, matches: list[SubmittedCell]
    ) -> None:
        grade_id = template.metadata.nbgrader.grade_id
        if cell is None:
            self.notes.append(f"The cell `{grade_id}` was missing, and has been restored.")
        elif len(matches) > 1:
            self.notes.append(f"The cell `{grade_id}` has {len(matches)} versions.")
        elif (cell.grade_id, cell.cell_type) != (grade_id, template.cell_type):
            self.notes.append(f"The cell `{grade_id}` was retyped, or its type or metadata was changed.")


def _remove_hidden_regions(template: NotebookNode) -> str:
    """Return the source of `template` as students receive it."""
    cell = deepcopy(template)
    for preprocessor in (ClearHiddenTests, ClearMarkScheme):
        preprocessor(enforce_metadata=False).preprocess_cell(cell, {}, 0)  # type: ignore[arg-type]
    return cell.source.strip()


def _is_unedited(cell: SubmittedCell, template: NotebookNode, released_source: str) -> bool:
    """The cell's own checksum also accepts a version that was released before the teacher's latest edit."""
    checksum = compute_checksum(NotebookNode(template | {"source": cell.source}))
    return cell.source.strip() == released_source or checksum == cell.checksum
