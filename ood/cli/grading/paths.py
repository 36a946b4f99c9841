"""Make nbgrader accept directory names that contain glob or URL metacharacters, such as `[2027] course`."""

import glob
import os
import re
from pathlib import Path
from types import SimpleNamespace

import nbgrader.apps.api
import nbgrader.converters.base
import nbgrader.utils
from nbgrader.coursedir import CourseDirectory
from sqlalchemy import URL
from traitlets.config import Config


def escape_course_paths(config: Config, config_file: str) -> None:
    """Quote the path of the gradebook beside `config_file`, and escape directories in nbgrader's globs."""
    gradebook = Path(config_file).absolute().with_name("gradebook.db")
    config.CourseDirectory.db_url = URL.create("sqlite", database=str(gradebook)).render_as_string()
    # nbgrader joins unescaped directory names into its glob patterns, and has no setting for that.
    for module in (nbgrader.apps.api, nbgrader.converters.base, nbgrader.utils):
        module.glob = SimpleNamespace(glob=find_matches)  # type: ignore[attr-defined]


def find_submission_directories(course: CourseDirectory, assignment: str) -> dict[str, str]:
    """Return the directory in which each selected student submitted `assignment`, unless it is empty."""
    pattern = course.format_path(course.submitted_directory, course.student_id, assignment)
    regex = course.format_path(course.submitted_directory, "(.*)", re.escape(assignment), escape=True)
    matches = [
        re.fullmatch(regex, path) for path in sorted(find_matches(pattern)) if any(Path(path).glob("*"))
    ]
    return {match[1]: match[0] for match in matches if match}


def get_graded_directory(course: CourseDirectory, assignment: str, student_id: str) -> Path:
    """Return the directory of the student's autograded copy of `assignment`."""
    return Path(course.format_path(course.autograded_directory, student_id, assignment))


def find_matches(pattern: str) -> list[str]:
    """Like `glob.glob`, but the longest prefix of `pattern` that is an existing directory is literal."""
    directory = pattern
    while directory and not Path(directory).is_dir():
        directory = os.path.dirname(directory)  # noqa: PTH120  (pathlib would drop the "/./" in nbgrader's paths)
    return glob.glob(glob.escape(directory) + pattern.removeprefix(directory))  # noqa: PTH207
