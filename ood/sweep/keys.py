"""A job's cache key: a digest of everything that its result depends on."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import joblib

from ood import data
from ood.cache.fingerprint import UncacheableError, find_existing_path, hash_code, hash_value
from ood.device import get_precision_settings, get_provenance, select_device
from ood.sweep.jobs import Experiment, Job, compute_job_digest


def hash_inputs(
    experiment: Experiment | None, jobs: dict[str, Job], datasets: Sequence[str], reads: Callable[[Job], Any]
) -> dict[str, str]:
    """Return a digest of each job's code, parameters and data. Jobs that cannot be cached are left out."""
    names = [datasets] if isinstance(datasets, str) else datasets
    try:
        shared = [
            experiment and hash_code(experiment),
            hash_value([data.get_dataset_files(name) for name in names]),
        ]
    except UncacheableError as error:
        warnings.warn(str(error), stacklevel=2)
        return {}
    digests = {}
    for job_id, job in jobs.items():
        try:
            digests[job_id] = hash_value([shared, compute_job_digest(job), sorted(job.items()), reads(job)])
        except UncacheableError as error:
            warnings.warn(str(error), stacklevel=2)
    return digests


def hash_named_paths(job: Job) -> dict[str, str]:
    """Return a digest of each existing file or directory that a string parameter of `job` names."""
    digests = {}
    for name, value in job.items():
        if isinstance(value, str) and (path := find_existing_path(value)):
            with suppress(UncacheableError):
                digests[name] = hash_value(path)
    return digests


def hash_machine(device_name: str, serial: bool) -> str:
    """Return a digest of what decides rounding here: hardware, precision, libraries and thread count."""
    device = select_device(device_name)
    return hash_value([get_provenance(device), get_precision_settings(device), get_thread_count(serial)])


def get_thread_count(serial: bool) -> int:
    """Return the number of threads of each job."""
    if not serial:
        return 1
    return int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or joblib.cpu_count(True))
