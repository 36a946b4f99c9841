"""Read and write cache files. A file that is incomplete or corrupt is treated as absent."""

__lazy_modules__ = ["torch"]

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch

from ood.errors import UserError
from ood.paths import write_atomically

CHECKSUM_LENGTH = 32


@contextmanager
def report_cache_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError`, such as that of a full or read-only disk, to a `UserError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot use the cache at {path}: {error.strerror or error}. "
            "Free some space, correct the permissions, or set OOD_CACHE to another directory."
        ) from error


def check_writable(directory: Path) -> None:
    """Create `directory`, and raise `UserError` unless a file can be written in it."""
    with report_cache_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=directory) as file:
            file.write(b"\0")


def save_object(path: Path, value: Any) -> None:
    """Write `value` atomically, preceded by its checksum."""
    content = BytesIO()
    torch.save(value, content, pickle_protocol=5)  # the default makes six copies of an array, as text
    with report_cache_errors(path), write_atomically(path) as temporary, temporary.open("wb") as file:
        file.writelines([hashlib.sha256(content.getbuffer()).digest(), content.getbuffer()])


def load_object(path: Path, map_location: str | None = "cpu") -> Any | None:
    """Return what `save_object` wrote, or None if the file is missing or corrupt.

    With `map_location=None`, tensors return to the devices that they were saved from.
    This unpickles, so it is only for files in the user's own cache.
    """
    with report_cache_errors(path):
        stored = path.read_bytes() if path.is_file() else b""
    checksum, content = stored[:CHECKSUM_LENGTH], memoryview(stored)[CHECKSUM_LENGTH:]
    if hashlib.sha256(content).digest() != checksum:
        return None
    return torch.load(BytesIO(content), map_location=map_location, weights_only=False)
