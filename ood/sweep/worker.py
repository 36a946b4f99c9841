"""Run one job. This is the code that a worker process or a cluster's worker executes."""

import inspect
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from threadpoolctl import threadpool_limits

from ood import storage
from ood.cache.fingerprint import hash_module_state, hash_named_files, select_unchanged_files
from ood.device import get_provenance, select_device
from ood.errors import UserError
from ood.paths import get_cache_directory
from ood.settings import Settings
from ood.sweep.jobs import Experiment, Job
from ood.sweep.keys import get_thread_count, hash_named_paths
from ood.sweep.tables import Tables, flatten_tables

_verified_states: list[dict[str, str]] = []  # each is checked once, as a job may change a module's variables


class JobResult(NamedTuple):
    tables: Tables
    metadata: dict[str, Any]  # provenance and duration
    input_digests: dict[str, str]  # of the paths that string parameters name, except those that the job wrote
    file_digests: dict[str, str] = {}  # noqa: RUF012  (the same, of files in the code or a nested parameter)

    def is_current(self, job: Job) -> bool:
        """Return False if a file that `job` names has changed since this result was computed."""
        if select_unchanged_files(self.file_digests) != self.file_digests:
            return False
        return not self.input_digests or self.input_digests.items() <= hash_named_paths(job).items()


class JobFailure(NamedTuple):
    message: str
    traceback: str


def run_job_if_state_matches(
    module_state: dict[str, str], experiment: Experiment, job_id: str, *arguments: Any
) -> tuple[str, JobResult | JobFailure | str]:
    """Call `run_job`, or else return `job_id` and the name in `module_state` that differs in this process.

    A worker imports modules afresh, so it does not see a variable that the notebook has reassigned in one.
    """
    if module_state and module_state not in _verified_states:
        for name, digest in hash_module_state(experiment).items():
            if module_state.get(name, digest) != digest:
                return job_id, name
        _verified_states.append(module_state)
    return run_job(experiment, job_id, *arguments)


def run_job(
    experiment: Experiment, job_id: str, job: Job, key: str | None, serial: bool, settings: Settings
) -> tuple[str, JobResult | JobFailure]:
    """Return `job_id` and the job's result or failure. An exception would make joblib drop the other jobs."""
    device, path_digests = select_device(settings.device), hash_named_paths(job)
    file_digests = hash_named_files([experiment, job]) if key else {}
    start = time.perf_counter()
    try:
        with (
            replace(settings, export_directory="").activate(),  # a job only returns its tables
            _limit_threads(get_thread_count(serial)),
            _open_checkpoint(key) as checkpoint,
        ):
            injected = {"device": str(device), "checkpoint": checkpoint}
            accepted = injected.keys() & inspect.signature(experiment).parameters
            tables = flatten_tables(experiment(**{name: injected[name] for name in accepted} | job))
    except (Exception, SystemExit) as error:
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        return job_id, JobFailure(message, traceback.format_exc())
    seconds = round(time.perf_counter() - start, 1)
    input_digests = dict(path_digests.items() & hash_named_paths(job).items())
    metadata = get_provenance(device) | {"seconds": seconds}
    return job_id, JobResult(tables, metadata, input_digests, select_unchanged_files(file_digests))


def get_job_directory(key: str) -> Path:
    """Return the directory of a job's checkpoint and result, in this machine's cache."""
    return get_cache_directory() / "jobs" / key


@contextmanager
def _open_checkpoint(key: str | None) -> Iterator[Path]:
    """Yield the path of the job's checkpoint, which is temporary if the job has no cache key."""
    if key:
        storage.check_writable(get_job_directory(key))
        yield get_job_directory(key) / "checkpoint.pt"
    else:
        with TemporaryDirectory() as temporary:
            yield Path(temporary, "checkpoint.pt")


@contextmanager
def _limit_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count):
            yield
    finally:
        torch.set_num_threads(previous_count)
