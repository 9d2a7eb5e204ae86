from dataclasses import replace

import numpy as np
import pytest
from torch.overrides import TorchFunctionMode

from bids_app.models.baselines.neural import ARCHITECTURE_NAMES
from bids_app.models.ensemble import run_members
from bids_app.models.ensemble_training import TRAINING_CONFIGS, complete_fits
from bids_app.models.registry import REFERENCES, build_model
from bids_app.models.serialization import deserialize_model, serialize_model
from bids_app.models.training import Schedule
from tests.models.cohorts import make_classification, make_regression, predict_task

LINEAR = [
    *((name, task) for task in REFERENCES for name in (*REFERENCES[task], "dsbgm")),
    ("mksvm-absolute", "classification"),
    ("tbne-absolute", "classification"),
]
NETWORKS = [
    *(("dsbgm-network", task, preset) for task in REFERENCES for preset in TRAINING_CONFIGS),
    *((f"{name}-positive", "classification", "default") for name in ARCHITECTURE_NAMES),
    ("vgae-absolute", "reconstruction", "paper"),
]
TRANSFERS = {
    "item",
    "tolist",
    "cpu",
    "numpy",
    "nonzero",
    "__bool__",
    "__int__",
    "__float__",
    "tensor",
    "new_tensor",
    "as_tensor",
}


@pytest.fixture
def cuda(gpu, request, monkeypatch):
    """Extend the simulated GPU to `vmap`.

    It cannot track tensors within `vmap`, so the networks have tests on the `meta` device too.
    """

    def run_on_device(network, weights, *inputs):
        (device,) = {tensor.device for tensor in (*weights.values(), *inputs)}
        results = run_members(network, weights, *inputs)
        return {name: result.to(device) for name, result in results.items()}

    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr("bids_app.models.ensemble.run_members", run_on_device)


def use_short_training(monkeypatch, preset, batch_size=32):
    config = replace(
        TRAINING_CONFIGS[preset],
        schedule=Schedule(1, 1e-2, 1),
        batch_size=batch_size,
        min_steps_per_epoch=1,
    )
    monkeypatch.setitem(TRAINING_CONFIGS, preset, config)


def make_cohort(task):
    """Return scans with a covariate, of which one lacks a region, and their target."""
    scans, y = make_classification(16) if task == "classification" else make_regression(16)
    scans[0].fc[0] = scans[0].fc[:, 0] = np.nan
    return [replace(scan, covariates=np.array([index % 3])) for index, scan in enumerate(scans)], y


@pytest.mark.parametrize(("name", "task"), LINEAR)
def test_fit_linear_model_on_gpu_matches_cpu(cuda, name, task):
    scans, y = make_cohort(task)
    on_cpu, on_gpu = (
        build_model(name, task, device=device).fit(scans, y) for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(predict_task(on_gpu, scans), predict_task(on_cpu, scans), 0.05, 0.05)


@pytest.mark.parametrize(("name", "task", "preset"), NETWORKS)
def test_predict_network_trained_on_gpu_matches_on_both_devices(
    cuda, monkeypatch, name, task, preset
):
    use_short_training(monkeypatch, preset)
    scans, y = make_cohort(task)
    model = build_model(name, task, preset=preset, device="cuda").fit(scans, y)
    for device in ("cpu", "cuda"):
        loaded = deserialize_model(*serialize_model(model), device)
        np.testing.assert_allclose(
            predict_task(loaded, scans), predict_task(model, scans), 0.01, 0.01
        )


@pytest.mark.parametrize("task", REFERENCES)
def test_complete_fits_on_gpu_matches_single_fits_on_cpu(cuda, monkeypatch, task):
    use_short_training(monkeypatch, "default")
    scans, y = make_cohort(task)
    folds = [(scans[start:], y[start:]) for start in (0, 2)]
    models = [build_model("dsbgm-network", task, device="cuda") for _ in folds]
    complete_fits([model.prepare_fit(*fold) for model, fold in zip(models, folds, strict=True)])
    for model, fold in zip(models, folds, strict=True):
        on_cpu = build_model("dsbgm-network", task).fit(*fold)
        assert model.history_ == [pytest.approx(on_cpu.history_[0], rel=0.02)]
        np.testing.assert_allclose(
            predict_task(model, scans), predict_task(on_cpu, scans), 0.05, 0.05
        )


class TransferCounter(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in TRANSFERS
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("name", "task", "preset"), NETWORKS)
def test_fit_smaller_batches_adds_no_device_transfers(monkeypatch, name, task, preset):
    counts = []
    for batch_size in (16, 8):
        use_short_training(monkeypatch, preset, batch_size)
        with TransferCounter() as transfers:
            build_model(name, task, preset=preset).fit(*make_cohort(task))
        counts.append(transfers.count)
    assert counts[0] == counts[1]
