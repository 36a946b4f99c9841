"""Collecting a learning platform's download. The names follow Canvas's and Moodle's source code."""

import io
import shutil
import zipfile
from pathlib import Path

import pytest
from nbgrader.coursedir import CourseDirectory

from ood.cli.grading import collection
from ood.cli.grading.collection import collect_download, list_files
from ood.cli.grading.file_names import attribute_files
from ood.cli.grading.submission import read_collection_record
from ood.errors import UserError

NAME = "ood2_dimensions"
NOTEBOOK = f"{NAME}.ipynb"
STUDENT_IDS = {  # by platform and path; None if the path names no student
    "plain": {
        f"ada_{NAME} (1).ipynb": "ada",
        f"ada_lovelace_{NOTEBOOK}": "ada_lovelace",
        f"Zoe\u0308 O'Neil - {NOTEBOOK.capitalize()}": "zoë-o-neil",
        f"Copy of bob_{NOTEBOOK}": "bob",
        f"=1+1,[a]*_{NOTEBOOK}": "1-1-a",
        f"cy_{NAME}.zip/answers/final_1_2_{NOTEBOOK}": "cy",
        f"dee_{NAME}.pdf": "dee",
        f"Copy of {NOTEBOOK}": None,
        f".._{NOTEBOOK}": None,
        NOTEBOOK: None,
        "Untitled.ipynb": None,
        "eve_ood1_metrics.ipynb": None,
    },
    "directories": {
        f"ada/{NAME}/{NOTEBOOK}": "ada",
        f"bob/bob_{NOTEBOOK}": "bob",
        f"cy/final_{NOTEBOOK}": "cy-final",
        f"dee/final_{NOTEBOOK}": "dee-final",
        "eve/run_1_2_final.ipynb": "eve",
    },
    "canvas": {
        f"smithann_101_9001_{NAME}-1.ipynb": "smithann_101",
        f"smithann_102_9002_{NOTEBOOK}": "smithann_102",
        "smithann_LATE_103_9003_draft_1_2_x.ipynb": "smithann_103",
        f"lee_104_9004_work.zip/smithann_101_9001_{NOTEBOOK}": "lee_104",
        "kim_105_text.html": "kim_105",
        f"LATE_anon_aB3dE_9005_{NOTEBOOK}": "anon_ab3de",
        f"anon_12345_9006_{NOTEBOOK}": "anon_12345",
    },
    "moodle": {
        f"Ann Smith_11_assignsubmission_file/{NOTEBOOK}": "ann-smith_11",
        f"Ann Smith_12_assignsubmission_file_/bob_{NOTEBOOK}": "ann-smith_12",
        f"李明_13_assignsubmission_file_{NAME} (2).ipynb": "李明_13",
        "李明_13_assignsubmission_onlinetext/onlinetext.html": "李明_13",
        f"Bo_14_assignsubmission_file/a.zip/Ann Smith_11_assignsubmission_file/{NOTEBOOK}": "bo_14",
    },
}


def make_archive(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def collect_files(files, as_directory=False):
    """Collect a download of `files` into `course/`, and return all its files' contents by path."""
    download = Path("OOD101-ood2_dimensions-55.zip")
    download.write_bytes(make_archive(files))
    if as_directory:
        shutil.unpack_archive(download, download := Path("download_2027_01_15"))
    collect_download(CourseDirectory(root=str(Path("course").absolute()), assignment_id=NAME), download)
    return {path.relative_to("course").as_posix(): path.read_text() for path in list_files(Path("course"))}


def read_notes(student_id):
    return " ".join(read_collection_record(Path("course/submitted", student_id, NAME))["notes"])


@pytest.mark.parametrize("root", ["", f"class_{NAME}.zip/download_2027_01_15.v2"])
@pytest.mark.parametrize("platform", STUDENT_IDS)
def test_path_gives_student_id(platform, root):
    expected = {Path(root, name): student_id for name, student_id in STUDENT_IDS[platform].items()}
    attributions = attribute_files(expected, NAME)
    assert (
        dict.fromkeys(expected) | {path: each.student_id for path, each in attributions.items()} == expected
    )


@pytest.mark.parametrize("as_directory", [False, True])
def test_each_file_is_kept_and_the_latest_version_is_selected(as_directory):
    files = collect_files(
        {
            f"ada_{NAME} (1).ipynb": "ada",
            f"bob_{NOTEBOOK}": "bob 0",
            f"bob_{NAME} (10).ipynb": "bob 10",
            f"bob_{NAME} (9).ipynb": "bob 9",
            "cy_LATE_3_30_work.zip": make_archive({f"w/{NOTEBOOK}": "cy", "w/timestamp.txt": "cy's text"}),
            "dee_4_40_work.zip": "damaged",
            NOTEBOOK: "anonymous",
            f"__MACOSX/._ada_{NAME} (1).ipynb": "system file",
            f".ipynb_checkpoints/ada_{NAME}-checkpoint.ipynb": "system file",
        },
        as_directory,
    )
    owners = {content: path.split("/")[1] for path, content in files.items()}
    assert len(files) == 8 and owners == {
        "ada": "ada",
        **dict.fromkeys(["bob 0", "bob 9", "bob 10"], "bob"),
        **dict.fromkeys(["cy", "cy's text"], "cy_3"),
        "damaged": "dee_4",
        "anonymous": NAME,  # under unattributed/
    }
    assert [files[f"submitted/{each}/{NAME}/{NOTEBOOK}"] for each in ("ada", "bob", "cy_3")] == [
        "ada",
        "bob 10",
        "cy",
    ]
    assert read_notes("ada") == "" and f"`bob_{NAME} (10).ipynb` was taken" in read_notes("bob")
    assert "late" in read_notes("cy_3") and "`timestamp.txt`" in read_notes("cy_3")


def test_later_download_keeps_earlier_submissions_and_repeating_one_changes_nothing():
    first = {f"ada_{NOTEBOOK}": "ada 1", f"bob_{NOTEBOOK}": "bob", NOTEBOOK: "anonymous 1"}
    collect_files(first)
    Path("course/submitted/bob", NAME, NOTEBOOK).write_text("bob, repaired by the teacher")
    files = collect_files(first | {f"ada_{NOTEBOOK}": "ada 2", NOTEBOOK: "anonymous 2"})
    assert files[f"submitted/ada/{NAME}/{NOTEBOOK}"] == "ada 2" and "It replaces" in read_notes("ada")
    assert files[f"superseded/ada/{NAME}-1/{NOTEBOOK}"] == "ada 1"
    assert {"anonymous 1", "anonymous 2", "bob, repaired by the teacher"} < set(files.values())
    assert collect_files(first) == files


def test_unusable_download_is_refused_before_any_change(monkeypatch, caplog):
    with pytest.raises(UserError, match=r"contains no \.ipynb file"):
        collect_files({"grades.csv": ""})
    with pytest.raises(UserError, match="contains the course"):
        collect_download(CourseDirectory(root=str(Path("course").absolute()), assignment_id=NAME), Path())
    with pytest.raises(UserError, match=r"contains no \.ipynb file"):
        collect_files({f"ada_{NOTEBOOK}": "ada", f"./ada_{NOTEBOOK}": "another Ada"})
    monkeypatch.setattr(collection, "MAX_EXTRACTED_BYTES", 10)
    with pytest.raises(UserError, match=r"contains no \.ipynb file"):
        collect_files({f"ada_{NOTEBOOK}": "x" * 11})
    assert "same name" in caplog.text and "exceed 10 bytes" in caplog.text and not Path("course").exists()
