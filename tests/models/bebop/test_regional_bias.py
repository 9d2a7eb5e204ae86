"""Directions that a difference between regions explains are withheld."""

import numpy as np
import pandas as pd
import pytest

from bids_app.models.bebop.dense_simulator import CohortConfig, CohortSimulator
from bids_app.models.bebop.pooling import PooledDirections, pool_directions
from bids_app.statistics.directions import infer_directions
from bids_app.statistics.regional_bias import estimate_asymmetry_probability

REGION_COUNT, BLOCK_COUNT = 12, 40
PAIRS = np.triu_indices(REGION_COUNT, 1)
PAIR_COUNT = len(PAIRS[0])


def build_pooled(asymmetry, own_moment=150.0):
    """Return evidence in which a relative `asymmetry` of 1 has a z-score of 15."""
    noise = np.random.default_rng(1).normal(size=(BLOCK_COUNT, PAIR_COUNT)) / np.sqrt(BLOCK_COUNT)
    excess, ones = 15 * asymmetry / BLOCK_COUNT + noise, np.ones(PAIR_COUNT)
    direction = np.zeros((REGION_COUNT, REGION_COUNT))
    direction[PAIRS] = excess.mean(axis=0)
    means = direction - direction.T, 0 * direction
    return PooledDirections(*means, PAIRS, *[excess] * 3, own_moment * ones, ones / 10, ones / 5)


def compute_probability(pooled):
    return estimate_asymmetry_probability(pooled, pooled.excess, np.zeros((PAIR_COUNT, 0)))


def test_infer_directions_gradient_names_no_arrow_between_regions_or_networks():
    factors = np.linspace(-0.4, 0.4, REGION_COUNT)
    pooled = build_pooled(factors[PAIRS[0]] - factors[PAIRS[1]])
    assert np.abs(pooled.excess.sum(axis=0)).max() > 10
    networks = pd.Series(np.repeat(["weak", "strong"], REGION_COUNT // 2))
    result = infer_directions(pooled, [*range(REGION_COUNT)], networks)
    table = pd.concat([result.regions, result.networks])
    assert (table["p_fwe"] == 1).all()
    assert table["confidence"].max() < 0.55


def test_estimate_asymmetry_probability_cycle_within_gradient_is_singled_out():
    factors = np.linspace(-0.2, 0.2, REGION_COUNT)
    weights = np.zeros((REGION_COUNT, REGION_COUNT))
    weights[[4, 5, 6, 7], [5, 6, 7, 4]] = 1
    cycle = (weights - weights.T)[PAIRS]
    probability = compute_probability(build_pooled(cycle + factors[PAIRS[0]] - factors[PAIRS[1]]))
    np.testing.assert_array_equal(probability > 0.8, cycle != 0)


@pytest.mark.parametrize(("own_moment", "expected"), [(150.0, 1), (-150.0, 0)])
def test_estimate_asymmetry_probability_opposite_skewness_gives_no_support(own_moment, expected):
    asymmetry = np.random.default_rng(0).choice([-0.9, 0.9], PAIR_COUNT)
    probability = compute_probability(build_pooled(asymmetry, own_moment))
    assert np.mean(probability > 0.8) == pytest.approx(expected, abs=0.05)


def test_infer_directions_unequal_inputs_with_symmetric_weights_name_no_arrow(monkeypatch):
    config = CohortConfig(30, density=0.3, asymmetry=0, input_sigma=0.3)
    runs = CohortSimulator(np.random.default_rng(0), config).simulate_runs(60, 600)
    pooled = pool_directions([[run] for run in runs])
    assert infer_directions(pooled, [*range(30)]).regions["p_fwe"].min() > 0.05
    monkeypatch.setattr("bids_app.statistics.directions.MIN_ASYMMETRY_PROBABILITY", 0)
    assert (infer_directions(pooled, [*range(30)]).regions["p_fwe"] <= 0.05).sum() >= 3
