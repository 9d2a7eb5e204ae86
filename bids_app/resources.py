"""The CPU and memory allocation of this job, which may be a small part of the machine."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import joblib
import psutil
from threadpoolctl import threadpool_limits

from bids_app.settings import Settings

CPU_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def get_cpu_limit() -> int:
    """Return the smallest CPU limit of the affinity mask, the cgroups and the scheduler."""
    quotas = (text.split() for text in _read_cgroup_limits("", "cpu.max"))
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    limits += filter(None, map(_read_integer, CPU_VARIABLES))
    return min([joblib.cpu_count(), *limits])


def get_memory_limit_mb(requested_mb: int | None = None) -> int:
    """Return `requested_mb`, or else the smallest limit of the machine, the cgroups and Slurm."""
    if requested_mb:
        return requested_mb
    cgroup_limits = _read_cgroup_limits("", "memory.max")
    cgroup_limits += _read_cgroup_limits("memory", "memory.limit_in_bytes")
    limits_bytes = [psutil.virtual_memory().total]
    limits_bytes += [int(text) for text in cgroup_limits if text.isdigit()]
    gpu_ids = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS", "")
    gpu_count = _read_integer("SLURM_GPUS_ON_NODE") or len(gpu_ids.split(","))
    slurm_limits_mb = [
        _read_integer("SLURM_MEM_PER_NODE"),
        _read_integer("SLURM_MEM_PER_CPU") * get_cpu_limit(),
        _read_integer("SLURM_MEM_PER_GPU") * gpu_count,
    ]
    return min([min(limits_bytes) // 2**20, *filter(None, slurm_limits_mb)])


def allocate_workers(
    settings: Settings, jobs: int, job_gb: float, reserved_mb: float = 0
) -> tuple[int, int]:
    """Divide the CPUs among as many concurrent workers as fit in memory.

    Parameters
    ----------
    settings : Settings
        Provides `nprocs`, `omp_nthreads` and `mem`.
    jobs : int
        Number of jobs.
    job_gb : float
        Peak memory of one job, in GB.
    reserved_mb : float
        Memory in MB that is unavailable to workers.

    Returns
    -------
    worker_count, threads_per_worker : int
    """
    cpu_count = settings.nprocs or get_cpu_limit()
    max_workers = int((get_memory_limit_mb(settings.mem) - reserved_mb) / (1024 * job_gb))
    worker_count = max(1, min(jobs, max_workers, cpu_count // (settings.omp_nthreads or 1)))
    return worker_count, min(settings.omp_nthreads or cpu_count, cpu_count // worker_count)


def get_single_process_threads(settings: Settings) -> int:
    """Return the thread count of a process that uses the whole allocation."""
    return allocate_workers(settings, jobs=1, job_gb=1)[1]


def limit_threads(threads: int) -> None:
    """Limit the thread count of numerical libraries, whether or not they are imported yet."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
    # Registration amplifies rounding errors, so products must not depend on the thread count.
    os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
    threadpool_limits(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


@contextmanager
def preserve_thread_limits() -> Iterator[None]:
    """Restore the thread limits on exit. Libraries loaded in the block get their default limit."""
    default_threads = _read_integer("OMP_NUM_THREADS") or joblib.cpu_count()
    torch = sys.modules.get("torch")
    torch_threads = torch.get_num_threads() if torch else default_threads
    with threadpool_limits():
        try:
            yield
        finally:
            threadpool_limits(default_threads)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(torch_threads)


def _read_cgroup_limits(controller: str, filename: str) -> list[str]:
    """Read `filename` in this process's cgroup and in its ancestors, whose limits apply too.

    `controller` names a hierarchy of cgroup v1, and is empty for cgroup v2.
    """
    cgroup = Path()
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controller in controllers.split(","):
                cgroup = Path(name.lstrip("/"))
    limits = []
    for directory in (cgroup, *cgroup.parents):
        with suppress(OSError):
            limits.append((CGROUP_ROOT / controller / directory / filename).read_text().strip())
    return limits


def _read_integer(variable: str) -> int:
    """Return the integer that an environment variable starts with, or 0."""
    match = re.match(r"\d+", os.environ.get(variable, ""))
    return int(match[0]) if match else 0
