import numpy as np
import torch
from scipy.integrate import solve_ivp

from bids_app.models.bebop import pretraining
from bids_app.models.bebop.direction import DirectionNetwork
from bids_app.models.bebop.dynamics import (
    STEP_SECONDS,
    integrate_balloon_model,
    integrate_neural_activity,
    simulate_switching,
)
from bids_app.models.bebop.simulator import draw_activity, draw_filter, draw_graph, simulate_run


def test_integrate_neural_activity_linear_network_reaches_fixed_point():
    weights = np.array([[0, 0.5, 0], [0, 0, -0.4], [0.3, 0, 0]])
    sources, targets = (indices.copy() for indices in np.nonzero(weights))
    inputs, couplings = (
        np.tile([1.0, 0, 0.7], (200, 1)),
        np.tile(weights[sources, targets], (200, 1)),
    )
    activity = integrate_neural_activity(
        inputs, sources, targets, couplings, np.full(3, 0.5), 0.0, 0.0
    )
    np.testing.assert_allclose(activity[-1], np.linalg.solve(np.eye(3) - weights.T, inputs[0]))


def test_integrate_balloon_model_matches_solve_ivp():
    def compute_derivatives(seconds, state):
        s, f, v, q = state
        extraction = (1 - 0.66 ** (1 / f)) / 0.34
        return [
            0.5 * (seconds < 2) - 0.65 * s - 0.41 * (f - 1),
            s,
            f - v**3,
            f * extraction - q * v**2,
        ]

    seconds = np.arange(1, 101) * STEP_SECONDS
    _, _, v, q = solve_ivp(
        compute_derivatives, (0, 25), [0, 1, 1, 1], t_eval=seconds, max_step=0.05
    ).y
    expected = 2.38 * (1 - q) + 2 * (1 - q / v) + 0.48 * (1 - v)
    actual = integrate_balloon_model(
        0.5 * (seconds <= 2)[:, None], np.array([0.65]), np.array([0.41]), np.ones(1)
    )
    # The scheme runs one step ahead, in every region alike.
    np.testing.assert_allclose(actual[:-1, 0], expected[1:], atol=0.05 * expected.max())


def test_simulate_switching_mean_equals_on_fraction():
    states = simulate_switching(np.random.default_rng(0).random((5000, 20)), 0.2, 2.5)
    assert abs(states.mean() - 0.2) < 0.02


def test_draw_activity_weights_are_from_row_to_column():
    """A target's variance includes that of its source."""
    rng, chain = np.random.default_rng(0), np.array([[0, 2.0], [0, 0]])
    stds = np.array([draw_activity(rng, chain, "gaussian", 800).std(axis=0) for _ in range(30)])
    assert np.median(stds[:, 1] / stds[:, 0]) > 1.3


def test_simulate_run_is_stable_and_finite_outside_censored_volumes():
    rng = np.random.default_rng(0)
    for regions in (2, 3, 5, 10, 40) * 8:
        assert np.abs(np.linalg.eigvals(draw_graph(rng, regions))).max() < 1
        signals = simulate_run(rng, regions, 100).run.signals
        assert (np.isfinite(signals).all(axis=1) | np.isnan(signals).all(axis=1)).all()


def test_draw_filter_is_zero_phase_or_causal():
    rng, impulse = np.random.default_rng(0), np.eye(2001)[:, [1000]]
    responses = np.array([draw_filter(rng, impulse, 2.0)[:, 0] for _ in range(60)])
    before, after = responses[:, 999::-1], responses[:, 1001:]
    symmetric = np.abs(before - after).max(axis=1) < 1e-3
    assert 0.5 < symmetric.mean() < 0.9
    assert np.abs(before[~symmetric, 100:]).max() < 1e-4  # a low-pass may reach back a little


def test_direction_network_on_meta_device_stays_there():
    batch = pretraining.Batch(
        *(tensor.to("meta") for tensor in pretraining.SimulationDataset(0, 120)[0])
    )
    assert pretraining.compute_batch_loss(DirectionNetwork().to("meta"), batch).is_meta


def test_pretrain_network_reduces_held_out_loss(monkeypatch):
    for name, value in {
        "REGION_COUNT_WEIGHTS": {5: 1},
        "SAMPLE_COUNT_WEIGHTS": {75: 1},
        "WARMUP_STEPS": 1,
    }.items():
        monkeypatch.setattr(pretraining, name, value)
    training, held_out = (
        pretraining.SimulationDataset(0, 60),
        pretraining.SimulationDataset(1, 200)[0],
    )

    def compute_loss_after(steps):
        batches = pretraining.replay_batches((training[index] for index in range(steps)), 3)
        network = pretraining.pretrain_network(batches, steps, torch.device("cpu"))
        return pretraining.compute_batch_loss(network, held_out).item()

    assert compute_loss_after(30) < 0.9 * compute_loss_after(1)
