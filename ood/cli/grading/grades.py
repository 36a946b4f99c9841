"""`ood grade`: collect a download, autograde what is new, and write the grades with the reasons to review them."""

from pathlib import Path
from typing import Any

import click
import pandas as pd
from nbgrader.api import Gradebook, MissingEntry
from nbgrader.coursedir import CourseDirectory
from nbgrader.utils import rmtree
from traitlets.config import Application

from ood.cli.course import run_nbgrader
from ood.cli.grading.collection import collect_download, get_unattributed_directory, list_files
from ood.cli.grading.paths import find_submission_directories, get_graded_directory
from ood.cli.grading.review import get_grading_status, read_review_notes
from ood.cli.grading.submission import format_file_name
from ood.errors import UserError, make_unknown_name_error
from ood.runs.outputs import stage_file
from ood.table_formats import escape_formulas

COLUMNS = ["student_id", "score", "max_score", "code_score", "unmarked_questions", "review"]


def grade_assignment(
    course_directory: Path, assignment: str, download: Path | None, output_path: Path
) -> pd.DataFrame:
    """Write to `output_path`, and return, a row for each submission and for each file that names no student."""
    course = open_course(course_directory, assignment)
    with stage_file(output_path, "ood grade") as staged_path:
        if download:
            collect_download(course, download)
        directories = find_submission_directories(course, assignment)
        pending_students = [
            each for each in directories if get_grading_status(course, assignment, each) != "graded"
        ]
        for student_id in pending_students:  # nbgrader skips a submission whose output directory exists
            graded = get_graded_directory(course, assignment, student_id)
            if graded.exists():
                rmtree(str(graded))
        if pending_students:  # a submission on which it fails is reported below
            click.echo(f"Submissions to autograde: {len(pending_students)}", err=True)
            run_nbgrader(course_directory, "autograde", assignment, capture_output=True)

        with Gradebook(course.db_url, course.course_id) as gradebook:
            rows = [_read_grade(course, gradebook, student_id) for student_id in directories]
        for path in list_files(get_unattributed_directory(course)):
            name = format_file_name(path.relative_to(course.root).as_posix())
            rows.append(
                {"student_id": "", "review": f"The file {name} names no student, and was not graded."}
            )
        if not rows:
            raise UserError(
                f"{course_directory} has no submission of {assignment}. Pass the platform's download."
            )
        table = pd.DataFrame(rows, columns=COLUMNS).astype({"unmarked_questions": "Int64"})
        # Excel needs the byte order mark to read a name as UTF-8.
        escape_formulas(table).to_csv(staged_path, index=False, encoding="utf-8-sig")
    return table


def open_course(course_directory: Path, assignment: str) -> CourseDirectory:
    """Return nbgrader's view of the course, with its settings applied and `assignment` selected."""
    if not (course_directory / "nbgrader_config.json").exists():
        raise UserError(f"{course_directory} has no nbgrader_config.json. Run `ood course` on it first.")
    root = str(course_directory.resolve())
    application = Application()
    application.load_config_file("nbgrader_config", path=root)
    course = CourseDirectory(config=application.config, root=root, assignment_id=assignment)
    with Gradebook(course.db_url, course.course_id) as gradebook:
        names = [each.name for each in gradebook.assignments]
    if assignment not in names:
        raise make_unknown_name_error("assignment", assignment, names)
    return course


def _read_grade(course: CourseDirectory, gradebook: Gradebook, student_id: str) -> dict[str, Any]:
    """Return the student's row. A submission that was not graded has no score, rather than a score of 0."""
    assignment = course.assignment_id
    if get_grading_status(course, assignment, student_id) == "ungraded":
        command = f"nbgrader autograde {assignment}"
        return {"student_id": student_id, "review": f"It was not graded. `{command}` shows why."}
    try:
        submission = gradebook.find_submission(assignment, student_id)
    except MissingEntry:
        return {"student_id": student_id, "review": "It is missing from the gradebook."}
    graded = get_graded_directory(course, assignment, student_id)
    notes, unmarked_count = [], 0
    for notebook in submission.notebooks:
        if notebook.flagged:
            notes += read_review_notes(graded / f"{notebook.name}.ipynb") or [
                "It is flagged in the formgrader."
            ]
        questions = {cell.name for cell in notebook.notebook.task_cells}
        unmarked_count += sum(
            grade.name in questions and grade.manual_score is None for grade in notebook.grades
        )
    if not submission.score:
        notes.append("It has no points.")
    return {
        "student_id": student_id,
        "score": max(0.0, submission.score - submission.late_submission_penalty),
        "max_score": submission.max_score,
        "code_score": submission.code_score,
        "unmarked_questions": unmarked_count,
        "review": " ".join(notes),
    }
