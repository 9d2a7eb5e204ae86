import numpy as np
import pytest
import torch

from bids_app.device import compute_batch_size


@pytest.mark.parametrize("free_gb", [1, 80])
def test_compute_batch_size_gpu_scales_with_free_memory(monkeypatch, free_gb):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (free_gb * 2**30, 80 * 2**30))
    gigabytes = compute_batch_size(1000, "cuda") * 1000 * 4 / 2**30
    assert free_gb / 100 < gigabytes < free_gb / 50


def test_compute_batch_size_oversized_item_returns_one():
    assert compute_batch_size(10**9, "cpu") == 1


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    "operation",
    [
        lambda values: values.sum(0).numpy(),
        lambda values: np.ones((2, 2)) * np.asarray(values),
        lambda values: values + torch.ones(2),
        lambda values: torch.ones(2, 2)[values > 0],
        lambda values: values.long() @ values.long(),
    ],
    ids=["numpy", "array", "mixed", "index", "integer product"],
)
def test_simulated_gpu_invalid_cuda_operation_raises(operation):
    with pytest.raises((TypeError, RuntimeError)):
        operation(torch.ones(2, 2, device="cuda"))
