"""Collect a learning platform's download into `submitted/`, with nbgrader's `zip_collect` and two plugins.

`zip_collect` either stops at a student who has already submitted, or deletes that submission. So it runs in a
staging directory, whose result is then merged into the course.
"""

import json
import logging
import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from nbgrader.apps.zipcollectapp import ZipCollectApp
from nbgrader.coursedir import CourseDirectory
from nbgrader.plugins import ExtractorPlugin, FileNameCollectorPlugin

from ood.cli.grading.file_names import Attribution, attribute_files
from ood.cli.grading.submission import COLLECTION_RECORD, format_file_name, read_collection_record
from ood.errors import UserError
from ood.paths import hash_file, number_path

MAX_EXTRACTED_BYTES = 2 * 10**9
SYSTEM_FILE = re.compile(r"\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini")


class Extractor(ExtractorPlugin):
    """Extract the download and the students' own zip files. One that cannot be extracted stays as a file."""

    def extract(self, archive_path: str, extracted_path: str) -> None:
        shutil.copytree(archive_path, extracted_path, dirs_exist_ok=True)
        self.remaining_bytes = MAX_EXTRACTED_BYTES
        for _ in range(2):
            for path in list_files(Path(extracted_path)):
                if path.suffix.lower() == ".zip":
                    self.replace_archive(path)

    def replace_archive(self, path: Path) -> None:
        """Replace the zip file at `path` by a directory of the same name, if all of it can be extracted."""
        with TemporaryDirectory(dir=path.parent) as temporary:
            contents = Path(temporary, "contents")
            try:
                with zipfile.ZipFile(path) as archive:
                    size = sum(member.file_size for member in archive.infolist())
                    if size > self.remaining_bytes:
                        raise ValueError(f"the download would exceed {MAX_EXTRACTED_BYTES:,} bytes")
                    archive.extractall(contents)
                    file_count = sum(not member.is_dir() for member in archive.infolist())
                if not 0 < file_count == sum(each.is_file() for each in contents.rglob("*")):
                    raise ValueError("it is empty, or two of its files have the same name")
            except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
                logging.getLogger(__name__).warning("Cannot extract %s: %s.", path.name, error)
                return
            self.remaining_bytes -= size
            path.unlink()
            contents.rename(path)


class Collector(FileNameCollectorPlugin):
    """Give each student's latest notebook the assignment's name, and keep all other files under `other/`."""

    @cached_property
    def directory(self) -> Path:
        return Path(self.parent.coursedir.root, "extracted")  # type: ignore[union-attr]

    @cached_property
    def assignment(self) -> str:
        return self.parent.coursedir.assignment_id  # type: ignore[union-attr]

    @cached_property
    def attributions(self) -> dict[Path, Attribution]:
        """By the path relative to `directory`."""
        paths = [path.relative_to(self.directory) for path in list_files(self.directory)]
        return attribute_files(paths, self.assignment)

    @cached_property
    def paths_by_student(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path, attribution in self.attributions.items():
            paths[attribution.student_id].append(path)
        return paths

    def collect(self, submitted_file: str) -> dict[str, str] | None:
        path = Path(submitted_file).relative_to(self.directory)
        if path not in self.attributions:
            return None
        student_id = self.attributions[path].student_id
        is_latest = path in self.list_versions(student_id)[-1:]
        file_id = f"{self.assignment}.ipynb" if is_latest else f"other/{path}"
        return {"student_id": student_id, "file_id": file_id}

    def list_versions(self, student_id: str) -> list[Path]:
        """Return the student's notebooks, oldest first. Among several, only those named like the assignment."""
        notebooks = [path for path in self.paths_by_student[student_id] if path.suffix == ".ipynb"]
        sort_keys = {}
        for path in notebooks:
            attribution = self.attributions[path]
            _, name, suffix = attribution.file_name.lower().partition(self.assignment.lower())
            if name or len(notebooks) == 1:
                copy_numbers = re.findall(r"\d+", suffix)  # as in "NAME (2)" and "NAME-2"
                sort_keys[path] = attribution.upload_id, list(map(int, copy_numbers)), -len(suffix)
        return sorted(sort_keys, key=sort_keys.__getitem__)

    def list_notes(self, student_id: str) -> list[str]:
        """Return the reasons to review the student's upload that its notebook does not show."""
        paths, versions = self.paths_by_student[student_id], self.list_versions(student_id)
        notes = sorted({self.attributions[path].note for path in paths} - {""})
        if len(versions) > 1:
            notes.append(f"The file {format_file_name(versions[-1].name)} was taken as the latest version.")
        if others := [format_file_name(path.name) for path in paths if path not in versions]:
            notes.append(f"The upload includes {', '.join(others[:5])}{', ...' if others[5:] else ''}.")
        return notes


def collect_download(course: CourseDirectory, download: Path) -> None:
    """Add the submissions of `download`, a file or a directory, to the assignment that `course` selects."""
    if Path(course.root).resolve().is_relative_to(download.resolve()):
        raise UserError(f"{download} contains the course. Pass the platform's download alone.")
    with TemporaryDirectory(prefix="ood-collect-") as temporary:
        staging = Path(temporary)
        collector = _run_zip_collect(staging, course.assignment_id, download)
        extracted_paths = list_files(collector.directory)
        if not any(path.suffix == ".ipynb" for path in extracted_paths):
            raise UserError(f"{download} contains no .ipynb file. Expected a zip file or a directory.")
        for student_id in collector.paths_by_student:
            upload = staging / "submitted" / student_id / course.assignment_id
            _merge_upload(course, student_id, upload, collector.list_notes(student_id))
        for path in extracted_paths:
            relative_path = path.relative_to(collector.directory)
            if relative_path not in collector.attributions:
                # The digest separates different files of one name, from different downloads.
                destination = get_unattributed_directory(course) / hash_file(path)[:8] / relative_path
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, destination)


def get_unattributed_directory(course: CourseDirectory) -> Path:
    """Return where the assignment's files that name no student are kept."""
    return Path(course.root, "unattributed", course.assignment_id)


def list_files(directory: Path) -> list[Path]:
    """Return the files below `directory`, except hidden and system files."""
    return [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file() and not any(map(SYSTEM_FILE.fullmatch, path.relative_to(directory).parts))
    ]


def _run_zip_collect(staging: Path, assignment: str, download: Path) -> Collector:
    """Collect `download` into `staging/submitted`."""
    if download.is_dir():
        shutil.copytree(download, staging / "archive", copy_function=shutil.copyfile)
    else:
        (staging / "archive").mkdir()
        shutil.copyfile(download, staging / "archive" / download.name)
    application = ZipCollectApp(
        coursedir=CourseDirectory(root=str(staging), assignment_id=assignment),
        collect_directory_structure="{collect_step}",
        extractor_plugin=Extractor,
        collector_plugin=Collector,
        log_level="ERROR",  # it warns about each directory that it creates
    )
    application.init_plugins()
    application.extract_archive_files()
    application.process_extracted_files()
    return application.collector_plugin_inst


def _merge_upload(course: CourseDirectory, student_id: str, upload: Path, notes: list[str]) -> None:
    """Make `upload` the student's submission, unless it was collected before. An earlier one is kept."""
    destination = Path(course.format_path(course.submitted_directory, student_id, course.assignment_id))
    digests = sorted(map(hash_file, list_files(upload)))
    earlier_uploads = read_collection_record(destination)["uploads"]
    if digests in earlier_uploads:
        return
    if destination.exists():
        backup = number_path(Path(course.root, "superseded", student_id, course.assignment_id))
        shutil.move(destination, backup)
        backup_name = format_file_name(backup.relative_to(course.root).as_posix())
        notes = [*notes, f"It replaces the submission in {backup_name}, whose manual marks still apply."]
    record = {"uploads": [*earlier_uploads, digests], "notes": notes}
    (upload / COLLECTION_RECORD).write_text(json.dumps(record), encoding="utf-8")
    shutil.move(upload, destination)
