"""The probability of a connection in a whole-brain atlas."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

from bids_app.models.bebop.dense_simulator import CohortConfig, CohortSimulator
from bids_app.models.bebop.direction import DirectionNetwork
from bids_app.models.bebop.estimator import (
    BEBOP,
    DENSE_COEFFICIENTS,
    PRETRAINED_WEIGHTS,
    scale_min_max,
)
from bids_app.models.bebop.link_pretraining import pretrain_link_network
from bids_app.models.bebop.links import MIN_REGIONS, compute_link_features
from bids_app.models.bebop.signals import preprocess_run
from bids_app.models.scans import Run

PAIRS = np.triu_indices(MIN_REGIONS, 1)


@pytest.fixture(scope="module")
def simulation():
    simulator = CohortSimulator(np.random.default_rng(0), CohortConfig(MIN_REGIONS))
    return next(simulator.simulate_runs(1, 600)), simulator.weights[PAIRS] > 0


def compute_strength(run):
    return next(BEBOP().fit([]).map_runs([run])).strength


def test_map_runs_large_atlas_detects_connections_better_than_correlation(simulation):
    run, link_mask = simulation
    strength = compute_strength(run)
    expected_minimum = roc_auc_score(link_mask, np.corrcoef(run.signals.T)[PAIRS])
    assert roc_auc_score(link_mask, (strength + strength.T)[PAIRS]) > expected_minimum


def test_map_runs_large_atlas_ignores_order_and_gain_of_regions(simulation):
    run, rng = simulation[0], np.random.default_rng(0)
    order = rng.permutation(MIN_REGIONS)
    changed = Run(run.signals[:, order] * rng.uniform(0.1, 100, MIN_REGIONS) + 50, 2.0)
    expected = compute_strength(run)[np.ix_(order, order)]
    np.testing.assert_allclose(compute_strength(changed), expected, atol=1e-3)


@pytest.mark.parametrize("valid_count", [2, MIN_REGIONS - 1])
def test_map_runs_large_atlas_with_missing_data_maps_the_valid_regions(simulation, valid_count):
    signals = simulation[0].signals.copy()
    signals[:, valid_count:] = signals[20:50] = np.nan
    valid_mask = np.arange(MIN_REGIONS) < valid_count
    actual = np.isfinite(compute_strength(Run(signals, 2.0)))
    np.testing.assert_array_equal(actual, np.outer(valid_mask, valid_mask))


@torch.no_grad()
def test_map_runs_model_without_link_network_uses_its_direction_network(simulation):
    run, model, network = simulation[0], BEBOP().fit([]), DirectionNetwork()
    model.weights_ = load_file(PRETRAINED_WEIGHTS) | load_file(DENSE_COEFFICIENTS)
    network.load_state_dict(load_file(PRETRAINED_WEIGHTS))
    (maps,) = model.map_runs([run])
    link_logits, _ = network(*(tensor[None] for tensor in preprocess_run(run).to_tensors("cpu")))
    expected = scale_min_max(link_logits[0].sigmoid() * torch.from_numpy(1 + maps.direction))
    np.testing.assert_allclose(maps.strength, expected, atol=1e-5)


def test_pretrain_link_network_few_runs_detects_connections(simulation, monkeypatch):
    for name in ("MAX_DENSE_REGIONS", "MAX_SPARSE_REGIONS"):
        monkeypatch.setattr(f"bids_app.models.bebop.link_pretraining.{name}", MIN_REGIONS)
    network = pretrain_link_network(np.random.default_rng(0), 5, 60)
    run, link_mask = simulation
    logits = network(compute_link_features(*preprocess_run(run).to_tensors("cpu")[:2]))
    assert roc_auc_score(link_mask, logits.detach().numpy()[PAIRS]) > 0.65
