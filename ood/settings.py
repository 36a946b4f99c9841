"""The settings of a run. The command line passes them to the kernel, and a sweep to its workers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

_active_settings: list[Settings] = []


@dataclass(frozen=True)
class Settings:
    notebook: str = ""
    profile: str = ""  # empty when the parameters are the user's own
    mode: Literal["compute", "record", "read"] = "compute"  # `read` takes results from the records
    device: str = "auto"
    jobs: int | None = None  # parallel jobs: by default one per core, or one on a GPU
    scheduler: str = ""  # the address of a Dask scheduler, whose workers then run the jobs
    commit: str = ""  # the commit that new records name: by default the checkout's HEAD
    export_directory: str = ""  # collects the tables, scores and figures that the run writes
    is_book: bool = False  # the page is for `ood book`, where each figure has a variant for narrow screens

    @classmethod
    def current(cls) -> Settings:
        """Return the settings of this run. In JupyterLab and under plain papermill, the defaults apply."""
        return _active_settings[-1] if _active_settings else cls()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make `Settings.current()` return these settings inside the `with` block."""
        _active_settings.append(self)
        try:
            yield
        finally:
            _active_settings.pop()
