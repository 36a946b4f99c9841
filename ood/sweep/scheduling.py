"""Take each job's result from the cache, or compute it in a worker process or on a cluster."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from typing import Any

import joblib
from joblib.externals.loky import get_reusable_executor
from tqdm import tqdm

from ood import storage
from ood.cache.fingerprint import hash_module_state, hash_value
from ood.device import count_workers, select_device
from ood.errors import UserError
from ood.settings import Settings
from ood.sweep.cluster import connect_to_cluster
from ood.sweep.jobs import Experiment, Job, check_arguments
from ood.sweep.keys import hash_inputs, hash_machine
from ood.sweep.worker import JobFailure, JobResult, get_job_directory, run_job, run_job_if_state_matches


def compute_jobs(
    experiment: Experiment,
    jobs: dict[str, Job],
    datasets: Sequence[str],
    reads: Callable[[Job], Any],
    serial: bool,
    settings: Settings,
) -> Iterator[tuple[str, JobResult]]:
    """Yield each job's id and result as it arrives. If jobs fail, raise once all the others have finished."""
    check_arguments(experiment, jobs.values())
    digests = hash_inputs(experiment, jobs, datasets, reads)
    with ExitStack() as stack:
        if settings.scheduler:
            run_on_workers = stack.enter_context(connect_to_cluster(settings.scheduler))
            _check_workers(run_on_workers, experiment, jobs, datasets, reads)
            machines = sorted(set(run_on_workers(hash_machine, settings.device, serial).values()))
        else:
            machines = [hash_machine(settings.device, serial)]
        keys = {job_id: hash_value([digest, machines]) for job_id, digest in digests.items()}

        calls = {}
        for job_id, job in jobs.items():
            key = keys.get(job_id)
            cached = storage.load_object(get_job_directory(key) / "result") if key else None
            if cached and cached.is_current(job):
                yield job_id, cached
            else:
                calls[job_id] = experiment, job_id, job, key, serial, settings

        failures = {}
        for job_id, outcome in _run_in_parallel(experiment, calls, len(jobs), serial, settings):
            if isinstance(outcome, JobFailure):
                failures[job_id] = outcome
                continue
            if (key := keys.get(job_id)) and outcome.is_current(jobs[job_id]):
                storage.save_object(get_job_directory(key) / "result", outcome)
                (get_job_directory(key) / "checkpoint.pt").unlink(missing_ok=True)
            yield job_id, outcome
    if failures:
        raise _make_failure_error(jobs, failures)


def _check_workers(
    run_on_workers: Callable[..., dict[str, Any]], experiment: Experiment, *inputs: Any
) -> None:
    """Raise `UserError` if a worker's code or data differs from this machine's."""
    is_from_notebook = getattr(experiment, "__module__", None) == "__main__"  # then its code is sent with it
    arguments: list[Any] = [None if is_from_notebook else experiment, *inputs]
    expected = hash_inputs(*arguments)
    for address, digests in run_on_workers(hash_inputs, *arguments).items():
        if digests != expected:
            raise UserError(f"The worker {address} has other code or data than this machine.")


def _run_in_parallel(
    experiment: Experiment, calls: dict[str, tuple], job_count: int, serial: bool, settings: Settings
) -> Iterator[tuple[str, JobResult | JobFailure]]:
    worker_count = -1 if settings.scheduler else _choose_worker_count(len(calls), serial, settings)
    parallel = joblib.Parallel(worker_count, return_as="generator_unordered", batch_size=1)
    # Under `ood run`, the kernel's own stderr is the terminal, so the bar stays out of the notebook.
    terminal = sys.__stderr__ if settings.notebook else None
    cached_count = job_count - len(calls)
    module_state = {} if worker_count == 1 else hash_module_state(experiment)
    try:
        outcomes = parallel(
            joblib.delayed(run_job_if_state_matches)(module_state, *arguments) for arguments in calls.values()
        )
        for job_id, outcome in tqdm(
            outcomes, "jobs", job_count, initial=cached_count, file=terminal, dynamic_ncols=True
        ):
            if isinstance(outcome, str):
                _report_module_mismatch(outcome, settings)
                _, outcome = run_job(*calls[job_id])
            yield job_id, outcome
    except BrokenExecutor as error:
        raise UserError(
            f"One of the {worker_count} workers died, perhaps out of memory. Finished jobs are saved. "
            "Run again with a lower --jobs."
        ) from error
    if worker_count > 1:
        get_reusable_executor(reuse=True).shutdown()  # idle workers would each hold a copy of PyTorch


def _report_module_mismatch(name: str, settings: Settings) -> None:
    cause = f"{name} differs between this process and a worker, which imports modules afresh."
    advice = "Pass a reassigned variable as a parameter"
    if settings.scheduler:
        raise UserError(f"{cause} {advice}, and install the same code on every worker.")
    warnings.warn(f"{cause} The jobs run here, one at a time. {advice}.", stacklevel=1)


def _choose_worker_count(job_count: int, serial: bool, settings: Settings) -> int:
    if serial:
        return 1
    is_gpu = select_device(settings.device).type == "cuda"
    default = 1 if is_gpu else count_workers()
    return max(1, min(settings.jobs or default, job_count))


def _make_failure_error(jobs: dict[str, Job], failures: dict[str, JobFailure]) -> UserError:
    """Return a one-line error about the first failed job, with each distinct traceback as a note."""
    first_id = next(job_id for job_id in jobs if job_id in failures)
    error = UserError(
        f"{len(failures)} of {len(jobs)} jobs failed; the others are saved. "
        f"The first was {jobs[first_id]}: {failures[first_id].message}"
    )
    for traceback, job_id in {failure.traceback: job_id for job_id, failure in failures.items()}.items():
        error.add_note(f"\nIn the job {jobs[job_id]}:\n{traceback}")
    return error
