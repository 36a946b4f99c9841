"""The package's directories, file digests and atomic writes, and the manifest of an output directory."""

import hashlib
import itertools
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).resolve().parent
# The notebooks and the book sit inside the package in a wheel, and beside it in a checkout.
CONTENT = PACKAGE / "content" if (PACKAGE / "content").is_dir() else PACKAGE.parent
NOTEBOOKS = CONTENT / "notebooks"
BOOK = CONTENT / "book"
STANDARD_LIBRARY = tuple(
    f"{path.parent}{os.sep}" for path in (Path(os.__file__), Path(os.__file__).resolve())
)
MANIFEST_NAME = ".ood-outputs.json"
# owner -> relative path -> digests. A path has two digests only while it is being replaced.
type Manifest = dict[str, dict[str, list[str]]]


def data_folder() -> Path:
    """Return the directory of the named data sets: `OOD_DATA`, or else the platform's default."""
    return Path(os.environ.get("OOD_DATA") or platformdirs.user_data_dir("ood-book")).expanduser()


def get_cache_directory() -> Path:
    """Return the cache directory: `OOD_CACHE`, or else the platform's default."""
    return Path(os.environ.get("OOD_CACHE") or platformdirs.user_cache_dir("ood-book")).expanduser()


def is_library_path(path: str | Path) -> bool:
    """Return whether the absolute `path` is in Python's standard library, or in an installed package but `ood`."""
    text = f"{path}{os.sep}"
    is_installed = any(f"{os.sep}{name}-packages{os.sep}" in text for name in ("site", "dist"))
    return (is_installed or text.startswith(STANDARD_LIBRARY)) and not text.startswith(f"{PACKAGE}{os.sep}")


def read_manifest(directory: Path) -> Manifest:
    """Return the files that commands wrote under `directory`. A missing or damaged manifest lists none."""
    try:
        return dict(json.loads((directory / MANIFEST_NAME).read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}


def hash_file(path: Path) -> str:
    """Return the SHA-256 digest of the file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def number_path(path: Path, omit_first: bool = False) -> Path:
    """Return the first unused of `STEM-1`, `STEM-2` and so on. With `omit_first`, `path` replaces `STEM-1`."""
    paths = (
        path if omit_first and number == 1 else path.with_stem(f"{path.stem}-{number}")
        for number in itertools.count(1)
    )
    return next(each for each in paths if not each.exists(follow_symlinks=False))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which is renamed to `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
