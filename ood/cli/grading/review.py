"""Tell the teacher which submissions need a manual review, and why."""

from pathlib import Path
from typing import Any, Literal

from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell
from nbgrader.api import Gradebook, SubmittedNotebook
from nbgrader.coursedir import CourseDirectory
from nbgrader.plugins import CsvExportPlugin
from nbgrader.preprocessors import NbGraderPreprocessor

from ood.cli.grading.paths import find_submission_directories, get_graded_directory
from ood.cli.grading.submission import read_submitted_cells

NOTES_HEADING = "**Notes from the autograder**\n"
STATUS_WARNINGS = {
    "ungraded": "Submitted but not graded",
    "changed": "Changed since it was graded (use autograde --force)",
}


def add_review_note(notebook: NotebookNode, note: str) -> None:
    """Store `note` once in the notebook's metadata, where `FlagForReview` reads it."""
    notes = notebook.metadata.setdefault("review_notes", [])
    if note not in notes:
        notes.append(note)


def read_review_notes(graded_path: Path) -> list[str]:
    """Return the notes that `FlagForReview` appended to the graded notebook at `graded_path`."""
    for cell in read_submitted_cells(graded_path)[-1:]:
        heading, *notes = cell.source.split("\n- ")
        if heading == NOTES_HEADING:
            return notes
    return []


def get_grading_status(
    course: CourseDirectory, assignment: str, student: str
) -> Literal["ungraded", "changed", "graded"]:
    """Compare the modification times of the student's submission and of its graded copy."""
    submitted = Path(course.format_path(course.submitted_directory, student, assignment))
    graded = get_graded_directory(course, assignment, student)
    grading_time = max((path.stat().st_mtime for path in graded.glob("*.ipynb")), default=None)
    if grading_time is None:
        return "ungraded"
    # A file that is moved into the directory keeps its own modification time, but changes the directory's.
    paths = [submitted, *submitted.glob("[!.]*")]
    return "changed" if any(path.lstat().st_mtime > grading_time for path in paths) else "graded"


class FlagForReview(NbGraderPreprocessor):
    """Log a submission's review notes, append them as a cell, and flag it in the gradebook."""

    def preprocess(self, nb: NotebookNode, resources: Any) -> Any:
        names = resources["nbgrader"]
        if notes := nb.metadata.pop("review_notes", []):
            self.log.warning("Review %s of %s: %s", names["notebook"], names["student"], " ".join(notes))
            nb.cells.append(new_markdown_cell("\n- ".join([NOTES_HEADING, *notes])))
            with Gradebook(names["db_url"]) as gradebook:
                keys = names["notebook"], names["assignment"], names["student"]
                gradebook.find_submission_notebook(*keys).flagged = True
                gradebook.db.commit()
        return nb, resources


class ExportWithFlags(CsvExportPlugin):
    """nbgrader's CSV export, followed by a warning for each submission that is still flagged, or not graded."""

    def export(self, gradebook: Gradebook) -> None:
        super().export(gradebook)
        for submission in gradebook.db.query(SubmittedNotebook).filter_by(flagged=True):
            self.log.warning("Flagged for review: %s of %s", submission.name, submission.student.id)
        course = self.parent.coursedir  # type: ignore[union-attr]
        for name in (assignment.name for assignment in gradebook.assignments):
            for student in find_submission_directories(course, name):
                if warning := STATUS_WARNINGS.get(get_grading_status(course, name, student)):
                    self.log.warning("%s: %s of %s", warning, name, student)
