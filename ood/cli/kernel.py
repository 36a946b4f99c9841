"""Start and stop the Jupyter kernel that papermill executes a notebook in."""

import asyncio
import json
import os
import signal
import sys
from dataclasses import asdict
from tempfile import TemporaryDirectory, gettempdir
from typing import Any
from weakref import WeakSet

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from traitlets import Dict, Instance, Unicode

from ood.settings import Settings

MAX_SOCKET_DIRECTORY_BYTES = 60  # a Unix socket's whole path must fit in about 100 bytes
_managers: "WeakSet[NotebookKernelManager]" = WeakSet()


class NotebookKernelManager(AsyncKernelManager):
    """Runs this Python interpreter, whichever kernels are registered, on private sockets where there are any."""

    settings = Instance(Settings, config=True)
    notebook_directory = Unicode(config=True)
    environment = Dict(config=True)  # variables that are set for the kernel alone
    input_log = Unicode(config=True)  # if given, the kernel logs its inputs to this file

    def __init__(self, **options: Any) -> None:
        if os.name == "posix":
            is_short = len(os.fsencode(gettempdir())) <= MAX_SOCKET_DIRECTORY_BYTES
            self._socket_directory = TemporaryDirectory(dir=None if is_short else "/tmp")
            options |= {"transport": "ipc", "ip": f"{self._socket_directory.name}/kernel"}
        # The kernel and joblib's resource tracker wait for each other to exit, hence the short timeout.
        super().__init__(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), shutdown_wait_time=1, **options
        )
        _managers.add(self)

    def format_kernel_cmd(self, extra_arguments: list[str] | None = None) -> list[str]:
        return [
            *(sys.executable, "-m", "ood.cli.kernel_main"),
            *(json.dumps(asdict(self.settings)), self.notebook_directory, self.input_log),
            *("-f", os.path.realpath(self.connection_file)),
            "--IPKernelApp.capture_fd_output=False",  # lets the sweep's progress bar reach the terminal
            "--log-level=CRITICAL",  # a busy kernel logs the interrupt that precedes its shutdown
            *(extra_arguments or []),
        ]

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        # The resource tracker would also warn about each temporary directory that it removes.
        filters = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"]))
        await super().start_kernel(**options, env=os.environ | self.environment | {"PYTHONWARNINGS": filters})

    async def shutdown_kernel(self, now: bool = False, restart: bool = False) -> None:  # type: ignore[override]
        if isinstance(sys.exception(), KeyboardInterrupt) and os.name == "posix":
            await self.signal_kernel(signal.SIGTERM)  # a graceful shutdown during a cell prints tracebacks
        await super().shutdown_kernel(now, restart)


def terminate_kernels() -> None:
    """Stop the kernels of every thread. Each thread then reports that its kernel died."""
    for manager in _managers.copy():
        if manager.provisioner:
            asyncio.run(manager.provisioner.terminate())  # signals the process group, with a sweep's workers
