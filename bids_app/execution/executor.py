"""Run independent jobs: in this process, in workers, or on a cluster."""

import time
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor, as_completed

import psutil

from bids_app.errors import WorkerLostError
from bids_app.execution.jobs import Job, JobResults, run_job
from bids_app.execution.plugins import read_plugin, resolve_local_plugin
from bids_app.execution.remaining_time import RemainingTimeEstimator
from bids_app.execution.workers import WorkerPool
from bids_app.progress import report_progress
from bids_app.resources import allocate_workers, limit_threads
from bids_app.settings import Settings

# Each worker has a separate CUDA context, and its batches take a quarter of the free memory.
MAX_GPU_WORKERS = 3


def run_jobs(
    jobs: dict[str, Job],
    settings: Settings,
    task: str,
    job_gb: float,
    isolate: bool = False,
    categories: Sequence[str] | None = None,
    pool: WorkerPool | None = None,
) -> dict[str, BaseException | None]:
    """Run independent jobs, as many concurrently as the CPU and memory limits allow.

    Parameters
    ----------
    jobs : dict of str to (callable, tuple)
        A module-level function and its arguments, by job name. Jobs write their own outputs.
    settings : Settings
        Provides the resource limits and `use_plugin`.
    task : str
        Label for progress messages.
    job_gb : float
        Peak memory of one job, in GB.
    isolate : bool
        Use a worker process even for sequential jobs, so that a killed process fails only one job.
    categories : sequence of str, optional
        One for each job, equal for jobs of similar cost. By default all jobs are similar.
    pool : WorkerPool, optional
        Workers to reuse. By default they are started for this call.

    Returns
    -------
    dict of str to (BaseException or None)
        The exception that each job raised, in the order of `jobs`.
    """
    if pool is None:
        with WorkerPool() as pool:
            return run_jobs(jobs, settings, task, job_gb, isolate, categories, pool)
    settings = resolve_local_plugin(settings)
    if settings.use_plugin and jobs:
        from bids_app.execution.cluster import run_with_plugin  # nipype is slow to import

        results, worker_count = run_with_plugin(jobs, settings, read_plugin(settings.use_plugin)), 0
    else:
        worker_count, thread_count = _allocate_resources(settings, len(jobs), job_gb)
        pool.set_allocation(worker_count, thread_count)
        if worker_count > 1 or (isolate and len(jobs) > 1):
            results = _run_in_workers(jobs, settings, pool)
        else:
            limit_threads(thread_count)
            results = ((name, run_job(job)) for name, job in jobs.items())

    start_time = time.monotonic()
    estimator = RemainingTimeEstimator(categories or [task] * len(jobs), worker_count)
    job_indices = {name: index for index, name in enumerate(jobs)}
    errors = {}
    for name, error in results:
        errors[name] = error
        remaining_seconds = None  # on a cluster, it depends on the scheduler's queue
        if not settings.use_plugin:
            estimator.record_completion(job_indices[name], time.monotonic() - start_time)
            remaining_seconds = estimator.estimate_seconds()
        report_progress(task, len(errors), len(jobs), remaining_seconds)
    return {name: errors[name] for name in jobs}


def _allocate_resources(settings: Settings, job_count: int, job_gb: float) -> tuple[int, int]:
    """Return the number of local workers, and of threads in each."""
    reserved_mb = psutil.Process().memory_info().rss / 2**20  # at the group level, the whole cohort
    worker_count, thread_count = allocate_workers(settings, job_count, job_gb, reserved_mb)
    if worker_count > MAX_GPU_WORKERS and _uses_gpu(settings):
        return allocate_workers(settings, MAX_GPU_WORKERS, job_gb, reserved_mb)
    return worker_count, thread_count


def _uses_gpu(settings: Settings) -> bool:
    from bids_app.device import select_device  # torch is slow to import

    return select_device(settings.device).type == "cuda"


def _run_in_workers(jobs: dict[str, Job], settings: Settings, pool: WorkerPool) -> JobResults:
    def run_in_worker(name: str) -> tuple[str, BaseException | None]:
        function, arguments = jobs[name]
        try:
            with pool.acquire_worker(settings) as worker:
                worker.submit(function, *arguments).result()
        except BrokenExecutor:
            return name, WorkerLostError.from_job_name(name)
        except Exception as error:
            return name, error
        return name, None

    dispatcher = ThreadPoolExecutor(pool.worker_count)
    try:
        futures = [dispatcher.submit(run_in_worker, name) for name in jobs]
        yield from (future.result() for future in as_completed(futures))
    finally:
        dispatcher.shutdown(wait=False, cancel_futures=True)
