"""Write a command's output files without ever overwriting or deleting a user's work.

A manifest in the output directory lists the digest of each file that a command wrote there. A file is
replaced or removed only by the command that wrote it, and only while its digest is unchanged.
"""

__lazy_modules__ = ["filelock", "nbformat"]

import hashlib
import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import filelock
import nbformat

from ood.errors import UserError
from ood.paths import MANIFEST_NAME, Manifest, hash_file, number_path, read_manifest, write_atomically


@dataclass(frozen=True)
class OutputDirectory:
    """The files that the command `owner`, such as `ood run simulation`, writes under `path`.

    `is_legacy(name)` identifies output from before there were manifests. Whether such a file was edited is
    unknown, so it is moved to a `backup-N` subdirectory before it is replaced.
    """

    path: Path
    owner: str
    is_legacy: Callable[[str], bool] = lambda name: False

    @contextmanager
    def stage_files(self, names: Collection[str] = ()) -> Iterator[Path]:
        """Yield an empty staging directory, whose files are published if the block succeeds.

        `names` are the relative paths that the block may write; `figures/` stands for all files under it.
        If one of them cannot be replaced, `UserError` is raised before the block starts.
        """
        self.check_files(names)
        with self.create_staging_directory() as staging:
            yield staging
            self.publish_files(staging, names)

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield an empty temporary directory on the file system of `path`."""
        self.path.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.path, prefix=".ood-staging-") as temporary:
            yield Path(temporary).resolve()

    def check_files(self, names: Iterable[str]) -> None:
        """Raise `UserError` unless all of `names`, and all earlier output of `owner`, may be replaced."""
        manifest = read_manifest(self.path)
        paths = set(manifest.get(self.owner, {}))
        for name in names:
            paths |= {name + file for file in _list_files(self.path / name)} if name.endswith("/") else {name}
        conflicts = [
            (name, reason) for name in sorted(paths) if (reason := self._find_conflict(name, manifest))
        ]
        if conflicts:
            name, reason = conflicts[0]
            others = f" ({len(conflicts) - 1} more cannot be replaced either)" if conflicts[1:] else ""
            raise UserError(
                f"Refusing to overwrite {self.path / name}: it {reason}{others}. "
                "Move or delete it, or choose another --out."
            )

    def publish_files(self, staging: Path, names: Iterable[str] = (), *, remove_stale: bool = True) -> None:
        """Move the files of `staging` to `path`. With `remove_stale`, remove the other output of `owner`.

        Legacy output under `names` is backed up even if no new file replaces it.
        """
        digests = {name: [_compute_digest(staging / name)] for name in _list_files(staging)}
        with filelock.SoftFileLock(self.path / ".ood-outputs.lock", timeout=60):
            try:
                self.check_files(digests)  # a file may have changed while the command ran
            except UserError as error:
                kept = staging.rename(number_path(self.path / "unpublished"))
                raise UserError(f"{error} The new output is in {kept}.") from None
            manifest = read_manifest(self.path)
            previous = manifest.get(self.owner, {})
            self._back_up_files(
                [name for name in {*digests, *names} - previous.keys() if self.is_legacy(name)]
            )
            # List both versions first, so that an interruption leaves no file that looks edited.
            both = {name: previous.get(name, []) + digests.get(name, []) for name in previous | digests}
            self._write_manifest(manifest | {self.owner: both})
            for name in digests:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(self.path / name)
            if remove_stale:
                self._remove_files(previous.keys() - digests.keys())
            self._write_manifest(manifest | {self.owner: digests if remove_stale else previous | digests})

    def add_missing_files(self, staging: Path) -> None:
        """Publish those files of `staging` that do not exist under `path`. No existing file is changed."""
        for name in _list_files(staging):
            if not (self.path / name).exists(follow_symlinks=False):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(self.path / name)

    def _find_conflict(self, name: str, manifest: Manifest) -> str | None:
        """Return why the file `name` must not be replaced, or None if it may be."""
        root = self.path.resolve()
        path = root / name
        if path.resolve() != path or not path.is_relative_to(root):
            return "is a symbolic link, or is reached through one"
        if any(parent.is_file() for parent in path.parents):
            return "needs a directory where there is a file"
        if not path.exists():
            return None
        if not path.is_file():
            return "is not a regular file"
        if digests := manifest.get(self.owner, {}).get(name):
            return None if _compute_digest(path) in digests else "was changed after it was written"
        if other_owners := [owner for owner, files in manifest.items() if name in files]:
            return f"is the output of `{other_owners[0]}`"
        return None if self.is_legacy(name) else f"was not written by `{self.owner}`"

    def _back_up_files(self, names: list[str]) -> None:
        backup = number_path(self.path / "backup")
        for name in names:
            if (self.path / name).is_file():
                (backup / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).rename(backup / name)
        if backup.exists():
            logging.getLogger(__name__).warning("Moved the output of an earlier version to %s.", backup)

    def _remove_files(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
            with suppress(OSError):  # the first directory that is not empty ends the loop
                for parent in Path(name).parents[:-1]:
                    (self.path / parent).rmdir()

    def _write_manifest(self, manifest: Manifest) -> None:
        with write_atomically(self.path / MANIFEST_NAME) as temporary:
            temporary.write_text(json.dumps(manifest, indent=1, sort_keys=True), encoding="utf-8")


@contextmanager
def stage_file(path: Path, command: str) -> Iterator[Path]:
    """Like `OutputDirectory.stage_files`, for a command whose whole output is the one file `path`."""
    if path.is_dir():
        raise UserError(f"{path} is a directory; expected the path of a file.")
    with OutputDirectory(path.parent, f"{command} --out {path.name}").stage_files([path.name]) as staging:
        yield staging / path.name


def _list_files(directory: Path) -> list[str]:
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def _compute_digest(path: Path) -> str:
    """Return a digest of the file, which opening and saving a notebook does not change."""
    if path.suffix == ".ipynb":
        with suppress(ValueError, AttributeError, KeyError, TypeError):  # a damaged notebook is only bytes
            return hashlib.sha256(_serialise_cells(path).encode()).hexdigest()
    return hash_file(path)


def _serialise_cells(path: Path) -> str:
    """Return a notebook's content, without the layout and metadata that Jupyter rewrites on every save."""
    # JavaScript saves 1.0 as 1.
    notebook = nbformat.v4.reads(path.read_text(encoding="utf-8"), parse_int=float)
    cells = []
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        # Jupyter merges adjacent streams, and collapses the progress bars on stderr.
        stdout = "".join(output.text for output in outputs if output.get("name") == "stdout")
        data = [output.get("data", output.get("evalue")) for output in outputs if "text" not in output]
        tags, attachments = cell.metadata.get("tags") or None, cell.get("attachments") or None
        cells.append([cell.cell_type, cell.source, tags, attachments, stdout, data])
    return json.dumps(cells, sort_keys=True)
