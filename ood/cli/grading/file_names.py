"""Attribute each file of a learning platform's download to a student, from its path alone."""

import os
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

# Ada Lovelace_123_assignsubmission_file/NAME, or the same with `_` in place of `/`.
MOODLE_NAME = re.compile(r"(?P<student>.+?)_assignsubmission_[a-z]+_?(?P<file_name>.*)")
# lovelaceada_LATE_123_456_NAME, where 123 is the user's id and 456 the upload's. Anonymous grading has no name.
CANVAS_NAME = re.compile(
    r"(?:(?P<name>[^_]*)_)??(?P<late>LATE_)?(?P<id>(?<=_)\d+|anon_[^_]+)_"
    r"(?:(?P<upload>\d+)_(?P<file_name>.+\.\w+)|(?:text|link)\.html)"
)


@dataclass(frozen=True)
class Attribution:
    student_id: str
    file_name: str  # without the platform's prefix
    upload_id: int = 0  # larger for a later upload
    note: str = ""  # why the teacher should check it


def attribute_files(paths: Collection[Path], assignment: str) -> dict[Path, Attribution]:
    """Return the attribution of each of the relative `paths` that names a student."""
    # The directory that holds all notebooks is named after the download, not after a student.
    root = Path(os.path.commonpath([path.parent for path in paths if path.suffix == ".ipynb"] or [Path()]))
    attributions = {}
    for path in paths:
        parts = path.relative_to(os.path.commonpath([root, path.parent])).parts
        attribution = _parse_moodle_path(path.parts) or _parse_canvas_path(parts)
        attribution = attribution or _parse_plain_path(parts, assignment)
        if attribution.student_id:
            attributions[path] = attribution
    return attributions


def _parse_moodle_path(parts: tuple[str, ...]) -> Attribution | None:
    for part in parts:  # the outermost match is the platform's; a student chose the names inside it
        if match := MOODLE_NAME.fullmatch(part):
            file_name = match["file_name"] if part == parts[-1] else parts[-1]
            return Attribution(_make_student_id(match["student"]), file_name)
    return None


def _parse_canvas_path(parts: tuple[str, ...]) -> Attribution | None:
    if not (match := CANVAS_NAME.fullmatch(parts[0])):  # any further parts are inside a student's zip file
        return None
    return Attribution(
        _make_student_id(f"{match['name'] or ''}_{match['id']}"),
        parts[-1] if parts[1:] else match["file_name"] or "",
        int(match["upload"] or 0),
        "Canvas marks it as late." if match["late"] else "",
    )


def _parse_plain_path(parts: tuple[str, ...], assignment: str) -> Attribution:
    """Parse `ada_ASSIGNMENT.ipynb`, `ada_ASSIGNMENT.zip/FILE` or `ada/FILE`.

    In `a/b_ASSIGNMENT.ipynb` either name may be the student's, so the id has both and merges no two students.
    """
    names = []
    for depth, part in enumerate(parts, 1):
        prefix, *suffix = re.split(re.escape(assignment), part.removeprefix("Copy of "), flags=re.IGNORECASE)
        if suffix or depth < len(parts):
            names.append(prefix.removesuffix(".zip"))
        if prefix and suffix and part.endswith(".zip"):
            break
    names = list(dict.fromkeys(filter(None, map(_make_student_id, names))))
    note = "Its path has several names, which the student id joins." if len(names) > 1 else ""
    return Attribution("-".join(names), parts[-1], note=note)


def _make_student_id(name: str) -> str:
    """Return `name` without the characters that are special in a glob, a path or a CSV file."""
    characters = unicodedata.normalize("NFC", name).lower()
    kept = (each if each in "_.@" or unicodedata.category(each)[0] in "LMN" else " " for each in characters)
    return "-".join("".join(kept).split()).strip("-_.@")
