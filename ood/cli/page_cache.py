"""Keep what a slow step of a command wrote, such as an executed page, with the inputs that it observed."""

import hashlib
import json
import logging
import os
import platform
import re
import sys
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import psutil

from ood.cli.tracing import Observation, find_changed_path, observe_path
from ood.paths import PACKAGE, get_cache_directory, write_atomically

INPUTS_NAME = ".inputs.json"
# These differ between two terminals, and no page depends on them. Every other variable is part of a key.
SESSION_VARIABLES = re.compile(
    r"_|OLDPWD|SHLVL|COLUMNS|LINES|STY|WINDOWID|GPG_TTY|(SSH|TMUX|TERM|VSCODE|GNOME_TERMINAL).*|.*_SESSION.*"
)


class CacheEntry:
    """A directory's files, stored for `key` in one archive. A new entry of the same `name` replaces it.

    `name` and `key` are any values with a stable `repr`. The machine and the environment are added to `key`.
    """

    def __init__(self, name: Any, key: Any = None) -> None:
        self.path = get_cache_directory() / "pages" / f"{_hash_repr([name, PACKAGE])}.zip"
        self.key = _hash_repr([key, _describe_environment()])

    def restore_files(self, directory: Path) -> bool:
        """Copy the stored files to `directory` and return True, if the key and every observation still hold."""
        try:
            archive = zipfile.ZipFile(BytesIO(self.path.read_bytes()))
            key, observations = json.loads(archive.read(INPUTS_NAME))
            if key != self.key or _has_changed(observations) or archive.testzip():
                return False
        except (OSError, KeyError, ValueError, zipfile.BadZipFile):  # missing or damaged
            return False
        archive.extractall(directory, set(archive.namelist()) - {INPUTS_NAME})
        return True

    def store_files(self, directory: Path, observations: list[Observation]) -> None:
        """Store the files of `directory`, unless an input has changed already or the cache cannot be written."""
        if _has_changed(observations):
            return
        with (
            suppress(OSError),
            write_atomically(self.path) as path,
            zipfile.ZipFile(path, "w", strict_timestamps=False) as archive,
        ):
            archive.writestr(INPUTS_NAME, json.dumps([self.key, observations]))
            for file in directory.rglob("*"):
                archive.write(file, file.relative_to(directory))


def observe_code(paths: Iterable[Path]) -> list[Observation]:
    """Return the observations of a step that is not traced: the installed libraries, and the files `paths`."""
    return [
        *(observe_path("modules", Path(directory).absolute()) for directory in sys.path),
        *(observe_path("file", path) for path in paths),
    ]


def list_library_files() -> list[Path]:
    """Return the package's modules, without `ood.chapters`, which only the chapters' kernels import."""
    return [path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "chapters")]


def _has_changed(observations: list[Observation]) -> bool:
    if (path := find_changed_path(observations)) is not None:
        logging.getLogger(__name__).debug("The input %r has changed or cannot be traced.", path)
    return path is not None


def _describe_environment() -> list[Any]:
    """Identify the hardware without importing PyTorch: it changes only with the host, a boot or a container."""
    variables = {name: value for name, value in os.environ.items() if not SESSION_VARIABLES.fullmatch(name)}
    machine = [platform.node(), round(psutil.boot_time()), sorted(Path("/dev").glob("nvidia[0-9]*"))]
    return [sys.executable, sys.version, Path.cwd(), sorted(variables.items()), machine]


def _hash_repr(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
