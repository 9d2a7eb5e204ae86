from pathlib import Path

import joblib
import pytest

from bids_app.resources import allocate_workers, get_cpu_limit, get_memory_limit_mb
from bids_app.settings import Settings


@pytest.fixture
def slurm_allocation(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 128)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "250")


def test_resource_limits_default_to_slurm_allocation(slurm_allocation):
    assert (get_cpu_limit(), get_memory_limit_mb()) == (4, 1000)


@pytest.mark.parametrize(
    ("options", "jobs", "expected"),
    [
        ({"mem": 64000}, 100, (4, 1)),
        ({"mem": 64000}, 1, (1, 4)),
        ({"mem": 7000}, 100, (2, 2)),
        ({}, 100, (1, 4)),
        ({"mem": 64000, "nprocs": 8, "omp_nthreads": 3}, 100, (2, 3)),
        ({"mem": 64000, "nprocs": 2, "omp_nthreads": 8}, 100, (1, 2)),
    ],
)
def test_allocate_workers_respects_cpu_and_memory_limits(slurm_allocation, options, jobs, expected):
    settings = Settings(bids_dir=Path(), output_dir=Path(), **options)
    assert allocate_workers(settings, jobs, job_gb=3) == expected


def test_allocate_workers_excludes_reserved_memory(slurm_allocation):
    settings = Settings(bids_dir=Path(), output_dir=Path(), mem=7000)
    assert allocate_workers(settings, 100, job_gb=3, reserved_mb=2000) == (1, 4)
