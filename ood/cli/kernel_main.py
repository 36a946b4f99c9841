"""The kernel's entry point: `python -m ood.cli.kernel_main SETTINGS_JSON NOTEBOOK_DIRECTORY INPUT_LOG OPTION...`."""

import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # the working directory, whose modules must not shadow those that the kernel needs

    import json
    from pathlib import Path
    from typing import Any

    from ipykernel.kernelapp import IPKernelApp

    from ood.cli.startup import speed_up_imports
    from ood.cli.tracing import InputTracer
    from ood.paths import get_cache_directory
    from ood.settings import Settings

    speed_up_imports()
    settings = Settings(**json.loads(sys.argv.pop(1)))
    notebook_directory, input_log = sys.argv.pop(1), sys.argv.pop(1)
    with settings.activate():
        application: Any = IPKernelApp.instance()
        application.initialize()
        sys.path.insert(0, notebook_directory)  # as in Jupyter, a notebook can import the modules beside it
        # IPython's own `exit` would stop the kernel, and not report an error in the cell that called it.
        application.shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)
        if input_log:
            cache = get_cache_directory().absolute()  # what an entry depends on is read to compute its key
            tracer = InputTracer(input_log, [settings.export_directory, cache / "jobs", cache / "steps"])
            startup_directory = Path(application.profile_dir.startup_dir)
            tracer.log_path("directory", startup_directory)
            for path in [*startup_directory.iterdir(), *application.loaded_config_files]:
                tracer.log_path("file", path)
            tracer.install_hooks()
        application.start()
