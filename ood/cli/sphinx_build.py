"""Run Jupyter Book strictly, and parse only the pages that changed since the last build without warnings.

Every page is written each time. That resolves every reference again, so a warning cannot go unreported.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from ood.cli.page_cache import CacheEntry, list_library_files, observe_code
from ood.errors import UserError
from ood.paths import hash_file
from ood.storage import check_writable

DIGESTS_NAME = "source-digests.json"
SCRIPT = """
from ood.cli.startup import speed_up_imports
speed_up_imports()
from jupyter_book.cli.main import main
main()
"""
# With -P, a module in the working directory cannot shadow a library, or the `ood` that the cache observes.
COMMAND = [sys.executable, "-P", "-c", SCRIPT, "build", "-W", "--keep-going", "-n", "-q"]


def run_jupyter_book(source: Path) -> None:
    """Build the pages of `source` into `source/_build/html`. Raise `UserError` if there is any warning."""
    digests = {
        path.relative_to(source).as_posix(): hash_file(path)
        for path in sorted(source.rglob("*"))
        if path.is_file()
    }
    shared_digests = {name: digest for name, digest in digests.items() if name.endswith((".yml", ".bib"))}
    entry = CacheEntry("sphinx", [list(digests), shared_digests])
    observations = observe_code(list_library_files())  # which autodoc and the extension import
    directory = entry.path.with_suffix("").resolve()  # Sphinx reuses parsed pages only at the same path
    check_writable(directory.parent)
    with FileLock(directory.with_suffix(".lock")):
        shutil.rmtree(directory, ignore_errors=True)
        try:
            shutil.copytree(source, directory)
            if entry.restore_files(directory / "_build"):
                _set_modification_times(directory, digests)
            process = subprocess.run([*COMMAND, str(directory)], capture_output=True, text=True)
            if process.returncode:
                raise UserError(f"Jupyter Book failed:\n{process.stdout}{process.stderr}")
            shutil.move(directory / "_build/html", source / "_build/html")
            (directory / "_build" / DIGESTS_NAME).write_text(json.dumps(digests))
            entry.store_files(directory / "_build", observations)
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def _set_modification_times(directory: Path, digests: dict[str, str]) -> None:
    """Date the changed files after the restored build, and all others before it. Sphinx compares these times."""
    previous_digests = json.loads((directory / "_build" / DIGESTS_NAME).read_bytes())
    for path in directory.rglob("*"):
        name = path.relative_to(directory).as_posix()
        seconds = 1 if digests.get(name) == previous_digests.get(name) else 2**32
        os.utime(path, (seconds, seconds))
