"""Find the image files below a directory, and read them as arrays."""

import math
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, UnidentifiedImageError

from ood.data.image_decoding import (
    BINARY_RANGE,
    PageHeader,
    ValueRange,
    compute_value_range,
    decode_pages,
    describe_error,
    has_only_binary_pixels,
    list_formats,
    read_headers,
    read_samples,
)
from ood.device import check_memory
from ood.errors import UserError
from ood.paths import read_manifest

MAX_SIZE = 16_384  # pixels per side of an image in an array
SYSTEM_NAMES = {  # in lower case: what operating systems and NAS devices add to a directory
    *("__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "lost+found", "icon\r"),
}
TEXT_SUFFIXES = {  # notes, labels and sidecar files, whose presence is not an error
    *(".aae", ".csv", ".html", ".ini", ".ipynb", ".json", ".log", ".md", ".py", ".toml", ".tsv", ".txt"),
    *(".xml", ".xmp", ".yaml", ".yml"),
}


@dataclass(frozen=True)
class SkippedFile:
    """A file or directory that was not read. `is_error` is False for system, text and output files."""

    name: str
    reason: str
    is_error: bool = True


class SkippedFilesWarning(UserWarning):
    """Some files could not be read as images."""


def warn_about_skipped_files(skipped: list[SkippedFile]) -> None:
    if errors := [f"{file.name} ({file.reason})" for file in skipped if file.is_error]:
        warnings.warn(
            f"Skipped {len(errors):,} files: {', '.join(errors)}", SkippedFilesWarning, stacklevel=3
        )


@dataclass
class FileScan:
    """Every entry below some paths, as either image pages or a skipped file."""

    pages: list[tuple[Path, PageHeader]] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)

    def compute_value_range(self) -> ValueRange | None:
        """Return one range for all high-depth pages, or for a set of 8-bit pages that contain only 0 and 1."""
        if has_only_binary_pixels(group_pages((path, header.index) for path, header in self.pages)):
            return BINARY_RANGE
        pages = [(path, header.index) for path, header in self.pages if header.is_high_depth]
        return compute_value_range(chain.from_iterable(read_samples(*file) for file in group_pages(pages)))


def group_pages(pages: Iterable[tuple[Path, int]]) -> Iterator[tuple[Path, list[int]]]:
    """Join consecutive pages of one file in ascending order, so that it is opened once for all of them."""
    for path, group in groupby(pages, key=lambda page: page[0]):
        indices: list[int] = []
        for _, index in group:
            if indices and index <= indices[-1]:
                yield path, indices
                indices = []
            indices.append(index)
        yield path, indices


def is_system_entry(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in SYSTEM_NAMES


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories in name order, without hidden and system ones."""
    return sorted(path for path in directory.iterdir() if path.is_dir() and not is_system_entry(path))


def scan_files(paths: Iterable[Path]) -> FileScan:
    """Read the headers of the files in `paths` and below its directories, in name order."""
    scan = FileScan()
    output_paths: set[Path] = set()

    def visit_path(path: Path, ancestors: tuple[Path, ...]) -> None:
        try:
            if ancestors and is_system_entry(path):
                scan.skipped.append(SkippedFile(str(path), "a hidden or system entry", is_error=False))
            elif path in output_paths or (ancestors and path.suffix == ".ood" and path.is_file()):
                scan.skipped.append(SkippedFile(str(path), "output of ood", is_error=False))
            elif not path.is_dir():
                for header in read_headers(path):
                    scan.pages.append((path, header))
            elif path.resolve() not in ancestors:  # a link to an ancestor would recurse without end
                output_paths.update(path / name for name in chain(*read_manifest(path).values()))
                for child in sorted(path.iterdir(), key=lambda child: child.name):
                    visit_path(child, (*ancestors, path.resolve()))
        except Exception as error:  # Pillow's plugins raise many types on damaged input
            if isinstance(error, UnidentifiedImageError) and path.suffix.lower() in TEXT_SUFFIXES:
                scan.skipped.append(SkippedFile(str(path), "a text file", is_error=False))
                return
            is_partial = bool(scan.pages) and scan.pages[-1][0] == path
            prefix = f"after page {scan.pages[-1][1].index + 1}: " if is_partial else ""
            scan.skipped.append(SkippedFile(str(path), prefix + describe_error(error)))

    for path in paths:
        visit_path(path, ())
    return scan


@dataclass
class ImageFiles:
    """A lazy uint8 N x size x size x 3 array, whose images are decoded only by `np.asarray`."""

    paths: list[Path]  # a multi-page file appears once per page
    size: int
    page_indices: list[int] = field(default_factory=list)  # the default is the first page of each path
    value_range: ValueRange | None = None  # for high-depth images; the default is that of `paths`

    def __post_init__(self) -> None:
        check_count("size", self.size, MAX_SIZE)
        if self.paths and not self.page_indices:
            self.page_indices = [0] * len(self.paths)
            self.value_range = self.value_range or scan_files(self.paths).compute_value_range()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of the array."""
        return len(self), self.size, self.size, 3

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any) -> Self:
        """Select images as NumPy does: by a slice, a sequence of indices or a boolean mask."""
        if isinstance(rows, slice):
            return replace(self, paths=self.paths[rows], page_indices=self.page_indices[rows])
        indices = np.arange(len(self))[rows].tolist()
        return replace(
            self, paths=[self.paths[i] for i in indices], page_indices=[self.page_indices[i] for i in indices]
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        check_image_memory(self.shape)
        files = group_pages(zip(self.paths, self.page_indices, strict=True))
        with ThreadPoolExecutor(4) as pool:  # Pillow releases the GIL while it decodes
            images = chain.from_iterable(pool.map(lambda file: list(self._read_file(*file)), files))
            return np.fromiter(images, (dtype or np.uint8, self.shape[1:]), len(self))

    def _read_file(self, path: Path, indices: list[int]) -> Iterator[np.ndarray]:
        for image in decode_pages(path, indices, self.value_range, 4 * self.size):
            if isinstance(image, UserError):
                raise UserError(f"Cannot read {path}: {image}. Repair it, or move it out of the directory.")
            yield np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC))


def check_count(name: str, value: int, maximum: int, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not minimum <= value <= maximum:
        raise UserError(f"{name} must be an integer in [{minimum}, {maximum:,}]; got {name}={value!r}.")


def check_image_memory(shape: tuple[int, ...], bytes_per_sample: int = 1) -> None:
    """Raise `UserError` if an N x H x W x C array exceeds the available memory."""
    description = f"{shape[0]:,} images of {shape[1]} x {shape[2]} pixels"
    check_memory(bytes_per_sample * math.prod(shape), description, "Use fewer images, or smaller ones.")


def open_directories(directories: Iterable[str | Path], size: int) -> ImageFiles:
    """Return every image page below `directories`, for callers that need a complete array.

    A damaged file with an image suffix raises `UserError` when it is read. Files in other formats are named
    in a warning.
    """
    check_count("size", size, MAX_SIZE)
    scan = FileScan()
    for directory in (Path(each).expanduser() for each in directories):
        if not directory.is_dir():
            raise UserError(f"{directory} is not a directory.")
        found = scan_files([directory])
        errors = [file for file in found.skipped if file.is_error]
        damaged = [file for file in errors if _has_image_suffix(Path(file.name))]
        if not found.pages and not damaged:
            example = "".join(f" {file.name}: {file.reason}." for file in errors[:1])
            raise UserError(f"{directory} contains no images.{example}")
        warn_about_skipped_files([file for file in errors if file not in damaged])
        # A placeholder for the first unreadable page defers the error until that file is read.
        placeholders = [
            (path, PageHeader(sum(path == other for other, _ in found.pages), (0, 0), "", False))
            for path in (Path(file.name) for file in damaged)
        ]
        scan.pages += sorted(found.pages + placeholders, key=lambda page: page[0].parts)
    paths, page_indices = [path for path, _ in scan.pages], [header.index for _, header in scan.pages]
    return ImageFiles(paths, size, page_indices, scan.compute_value_range())


def _has_image_suffix(path: Path) -> bool:
    formats = list_formats()
    return Image.registered_extensions().get(path.suffix.lower()) in formats


def stream_images(
    folder: str | Path, size: int = 224, batch_size: int = 64
) -> Iterator[tuple[np.ndarray, list[Path]]]:
    """Yield batches of (uint8 N x size x size x 3, paths). Each image is upright and resized, never cropped."""
    check_count("batch_size", batch_size, 2**31)
    files = open_directories([folder], size)
    for start in range(0, len(files), batch_size):
        batch = files[start : start + batch_size]
        yield np.asarray(batch), batch.paths


def read_images(folder: str | Path, size: int = 224) -> tuple[np.ndarray, list[Path]]:
    """Return all that `stream_images` yields, as one array and one list."""
    files = open_directories([folder], size)
    return np.asarray(files), files.paths
