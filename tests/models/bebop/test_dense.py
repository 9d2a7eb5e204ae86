"""The direction map of one run with many coupled regions."""

import numpy as np
import pytest
from safetensors.torch import load_file

from bids_app.models.bebop import dense
from bids_app.models.bebop.calibration import fit_dense_coefficients
from bids_app.models.bebop.dense_simulator import CohortConfig, CohortSimulator
from bids_app.models.bebop.estimator import BEBOP, DENSE_COEFFICIENTS, PRETRAINED_WEIGHTS
from bids_app.models.scans import Run


def compute_directions(model, runs):
    return np.array([maps.direction for maps in model.map_runs(runs)])


def test_map_runs_dense_gaussian_runs_do_not_restate_covariance():
    rng = np.random.default_rng(0)
    mixing = np.vstack(
        [np.eye(70), rng.lognormal(-0.5, 0.7, (5, 70)) * (rng.random((5, 70)) < 0.5)]
    )
    runs = [Run(rng.normal(size=(120, 75)) @ mixing, 2.0) for _ in range(16)]
    model, network_only = BEBOP().fit([]), BEBOP().fit([])
    network_only.weights_ = load_file(PRETRAINED_WEIGHTS)

    def compute_split_half_r(estimator):
        means = compute_directions(estimator, runs).reshape(2, 8, -1).mean(axis=1)
        return np.corrcoef(means)[0, 1]

    assert compute_split_half_r(network_only) > 0.5
    assert abs(compute_split_half_r(model)) < 0.1


def test_map_runs_dense_run_recovers_strong_asymmetries_in_any_region_order():
    rng = np.random.default_rng(0)
    simulator = CohortSimulator(rng, CohortConfig(70))
    runs, order = list(simulator.simulate_runs(8, 900)), rng.permutation(70)
    model = BEBOP().fit([])
    directions = compute_directions(model, runs)
    assert np.mean(directions[:, simulator.weights - simulator.weights.T > 0.15] > 0) > 0.7

    changed = Run(runs[0].signals[:, order] * rng.uniform(0.1, 100, 70) + 50, 2.0)
    (actual,) = compute_directions(model, [changed])
    np.testing.assert_allclose(actual, directions[0][np.ix_(order, order)], atol=1e-3)


def test_fit_dense_coefficients_small_sample_approximates_packaged_file(monkeypatch):
    monkeypatch.setattr("bids_app.models.bebop.calibration.DENSE_REGION_RANGE", (30, 60))
    actual = fit_dense_coefficients(np.random.default_rng(1), 40)
    expected = load_file(DENSE_COEFFICIENTS)
    assert actual[dense.DIRECTION_KEY][0] == pytest.approx(
        expected[dense.DIRECTION_KEY][0].item(), rel=0.7
    )
    assert actual[dense.GATE_KEY].shape == expected[dense.GATE_KEY].shape
    assert actual[dense.GATE_KEY][1] > 0
