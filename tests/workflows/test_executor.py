import os
import signal
from pathlib import Path

import psutil
import pytest

from bids_app.errors import UsageError, WorkerLostError
from bids_app.execution.executor import run_jobs
from bids_app.execution.workers import WorkerPool
from bids_app.settings import Settings


def build_settings(directory, plugin=None, **options):
    if plugin:
        (directory / "plugin.yml").write_text(plugin)
        options["use_plugin"] = directory / "plugin.yml"
    return Settings(bids_dir=directory, output_dir=directory, **options)


@pytest.mark.parametrize("options", [{"nprocs": 1}, {"nprocs": 2}, {"plugin": "plugin: Linear"}])
def test_run_jobs_failed_job_does_not_stop_others(tmp_path, options):
    jobs = {"bad": (int, ("x",)), "good": (Path.touch, (tmp_path / "done",))}
    errors = run_jobs(jobs, build_settings(tmp_path, **options), "Jobs", job_gb=0.1)
    assert (type(errors["bad"]), errors["good"]) == (ValueError, None)
    assert (tmp_path / "done").exists()


@pytest.mark.parametrize(
    "options", [{"nprocs": 1}, {"plugin": "plugin: MultiProc\nplugin_args: {n_procs: 2}"}]
)
def test_run_jobs_killed_worker_fails_only_its_job(tmp_path, options):
    jobs = {name: (Path.touch, (tmp_path / name,)) for name in "abcd"}
    jobs["b"] = (signal.raise_signal, (signal.SIGKILL,))
    errors = run_jobs(jobs, build_settings(tmp_path, **options), "Jobs", job_gb=0.1, isolate=True)
    assert isinstance(errors.pop("b"), WorkerLostError)
    assert errors == dict.fromkeys("acd")
    assert all((tmp_path / name).exists() for name in "acd")


def test_run_jobs_divides_threads_among_workers(tmp_path):
    jobs = {name: (os.system, (f"echo $OMP_NUM_THREADS > {tmp_path / name}",)) for name in "ab"}
    run_jobs(jobs, build_settings(tmp_path, nprocs=6), "Jobs", job_gb=0.1)
    assert [(tmp_path / name).read_text() for name in "ab"] == ["3\n", "3\n"]


@pytest.mark.parametrize(("has_gpu", "expected"), [(False, (12, 1)), (True, (3, 4))])
def test_run_jobs_gpu_limits_worker_count(tmp_path, monkeypatch, has_gpu, expected):
    allocations = []

    def record_allocation(jobs, _, pool):
        allocations.append((pool.worker_count, pool.thread_count))
        return ((name, None) for name in jobs)

    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    monkeypatch.setattr("bids_app.execution.executor._run_in_workers", record_allocation)
    jobs = dict.fromkeys(map(str, range(20)), (int, ()))
    run_jobs(jobs, build_settings(tmp_path, nprocs=12), "Jobs", job_gb=0.1)
    assert allocations == [expected]


def test_run_jobs_shared_pool_reuses_workers(tmp_path):
    settings, path = build_settings(tmp_path, nprocs=2), tmp_path / "pids"
    jobs = dict.fromkeys("abcd", (os.system, (f"echo $PPID >> {path}",)))
    with WorkerPool() as pool:
        for _ in range(3):
            run_jobs(jobs, settings, "Jobs", job_gb=0.1, pool=pool)
    pids = list(map(int, path.read_text().split()))
    assert (len(pids), len(set(pids))) == (12, 2)
    assert not any(map(psutil.pid_exists, pids))


def test_run_jobs_nonblocking_plugin_raises(tmp_path):
    with pytest.raises(UsageError, match="SLURM"):
        run_jobs({"a": (int, ())}, build_settings(tmp_path, "plugin: SLURMGraph"), "Jobs", job_gb=1)
