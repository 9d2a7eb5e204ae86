"""Fixtures for the data and hardware that only some machines have."""

import os
from pathlib import Path

import pytest

# Tests run in parallel, so each is limited to one CPU unless it requests more.
os.environ.update(LOKY_MAX_CPU_COUNT="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

ROOT = Path(__file__).parents[1]


def skip_or_fail(reason):
    """Skip the test, except in CI, where everything must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def real_data():
    """The directory of real scans and cohorts."""
    directory = Path(os.environ.get("CONNECTOMAP_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        # The real scans may not be redistributed, so a public CI service cannot have them.
        skip_test = (
            pytest.skip if os.environ.get("CONNECTOMAP_TEST_DATA_OPTIONAL") else skip_or_fail
        )
        skip_test(f"No real test data at {directory}; set CONNECTOMAP_TEST_DATA.")
    return directory


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    """Make `cuda` a usable device: once simulated, and once on a real GPU if there is one."""
    if request.param == "real":
        yield
        return
    from tests.gpu import SimulatedGpu, move_module

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (2**32, 2**33))
    monkeypatch.setattr("torch.cuda.get_rng_state", lambda device: None)
    monkeypatch.setattr("torch.cuda.set_rng_state", lambda state, device: None)
    monkeypatch.setattr("torch.nn.Module.to", move_module)
    with SimulatedGpu():
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("No CUDA device.")
