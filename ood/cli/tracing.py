"""Log what a kernel reads from the file system, so that its page is reused only while all of that is unchanged.

A probe is a function from a path to a JSON value. An observation is a probe's name, a path and that value.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from ood.paths import PACKAGE, is_library_path

type Observation = tuple[str, str, Any]

MODULE_SUFFIXES = (".py", ".so", ".pyd", ".pth", ".dist-info", ".egg-info")
PATH_FUNCTIONS = ("exists", "isdir", "isfile", "realpath")  # of `os.path`, which pathlib calls too
MAX_PATH_LENGTH = 2**15  # on any system
UNTRACEABLE: Observation = ("untraceable", "", True)  # no probe confirms it


def stat_file(path: str) -> list[int]:
    """Return values that every write changes. The change time does so even if the modification time is reset."""
    status = os.stat(path)  # noqa: PTH116 (pathlib would triple the time of checking a page)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def list_directory(path: str) -> list[str]:
    return sorted(os.listdir(path))  # noqa: PTH208 (`InputTracer` recognises this caller)


def list_modules(path: str) -> list[str]:
    """Return the entries that matter to `import`. They include each installed distribution's name and version."""
    return [
        name
        for name in list_directory(path)
        if name.endswith(MODULE_SUFFIXES) or os.access(f"{path}/{name}/__init__.py", os.F_OK)
    ]


PROBES: dict[str, Callable[[str], Any]] = {
    "file": stat_file,
    "directory": list_directory,
    "modules": list_modules,
    "untraceable": lambda path: False,
} | {name: getattr(os.path, name) for name in PATH_FUNCTIONS}


def observe_path(probe: str, path: str | Path) -> Observation:
    """Apply `probe` to `path`. The value is None if the path cannot be read."""
    try:
        return probe, str(path), PROBES[probe](str(path))
    except (OSError, ValueError):
        return probe, str(path), None


def find_changed_path(observations: Iterable[Observation]) -> str | None:
    """Return the path of the first observation that no longer holds, or None if all of them do."""
    return next((path for probe, path, value in observations if observe_path(probe, path)[2] != value), None)


class InputTracer:
    """Appends to `log_path` an observation of each path that this process uses, from before its first use.

    A file that the process writes and keeps therefore counts as changed, unless it is in `ignored_directories`.
    Network access and the user's own code, whose inputs are unknown, are logged as `UNTRACEABLE`.
    """

    def __init__(self, log_path: str, ignored_directories: Iterable[str | Path]) -> None:
        self._log = Path(log_path).open("a", buffering=1, encoding="utf-8")  # noqa: SIM115 (open until exit)
        self._seen: set[tuple[str, str]] = set()
        directories = [*ignored_directories, "/proc", "/sys", "/dev"]
        self._ignored_prefixes = tuple(f"{directory}{os.sep}" for directory in directories)
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._handle_open,
            "os.listdir": self._handle_listing,
            "os.scandir": self._handle_listing,
            "os.mkdir": self._handle_mkdir,
            "exec": self._handle_exec,
            "socket.connect": self._log_untraceable,
            "socket.getaddrinfo": self._log_untraceable,
        }

    def install_hooks(self) -> None:
        """Start tracing, for the rest of this process. What has been imported so far counts as read."""
        import safetensors

        for module in list(sys.modules.values()):
            self.log_path("file", getattr(module, "__dict__", {}).get("__file__"))
        for directory in sys.path:
            self.log_path("modules", directory)
        # These raise no audit event.
        for name in PATH_FUNCTIONS:
            setattr(os.path, name, self._wrap_function(name, PROBES[name]))
        safetensors.safe_open = self._wrap_function("file", safetensors.safe_open)  # type: ignore[misc,assignment]
        handlers = self._handlers
        sys.addaudithook(lambda event, arguments: event in handlers and handlers[event](*arguments))

    def log_path(self, probe: str, path: Any) -> None:
        """Log an observation of `path`, unless that is ignored, or is no path, such as a file descriptor."""
        if not isinstance(path, str | bytes | os.PathLike):
            return
        path = os.path.join(os.getcwd(), os.fsdecode(path))  # noqa: PTH109, PTH118
        if len(path) > MAX_PATH_LENGTH:
            return  # IPython tests whether each text that it displays is a file's name
        if probe not in ("file", "modules") and is_library_path(path):
            return  # `inspect` probes every module's path, and these two probes already cover a library
        if (probe, path) not in self._seen and not f"{path}{os.sep}".startswith(self._ignored_prefixes):
            self._seen.add((probe, path))
            self._log.write(f"{json.dumps(observe_path(probe, path))}\n")

    def _wrap_function(self, probe: str, function: Callable) -> Callable:
        @wraps(function, updated=())
        def call_function(*arguments: Any, **options: Any) -> Any:
            for path in arguments[:1] or options.values():
                self.log_path(probe, path)
            return function(*arguments, **options)

        return call_function

    def _handle_open(self, path: Any, *_: Any) -> None:
        with suppress(TypeError, ValueError):
            path = source_from_cache(path)  # an import opens only the bytecode, if that is current
        if not isinstance(path, int) and not PROBES["isdir"](path):
            self.log_path("file", path)

    def _handle_listing(self, path: Any) -> None:
        caller = sys._getframe(2).f_code
        if caller is not list_directory.__code__:  # a probe's own listing is no input
            probe = "modules" if "importlib" in caller.co_filename else "directory"
            self.log_path(probe, "." if path is None else path)

    def _handle_mkdir(self, path: Any, *_: Any) -> None:
        """Ignore what is in a temporary directory. If the directory outlives the process, it counts as changed."""
        if not PROBES["exists"](path) and Path(os.fsdecode(path)).name != "__pycache__":
            self.log_path("exists", path)
            self._ignored_prefixes += (f"{os.fsdecode(path)}{os.sep}",)

    def _handle_exec(self, code: Any) -> None:
        name = getattr(code, "co_filename", "")
        if (
            not is_library_path(name)
            and PROBES["isfile"](name)
            and not Path(name).resolve().is_relative_to(PACKAGE)
        ):
            self._log_untraceable()

    def _log_untraceable(self, *_: Any) -> None:
        self._log.write(f"{json.dumps(UNTRACEABLE)}\n")
