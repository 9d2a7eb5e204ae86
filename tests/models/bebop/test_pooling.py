"""Directions pooled over a cohort, and their test, against planted graphs and undirected nulls."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bids_app.models.bebop.delays import estimate_delays
from bids_app.models.bebop.dense_simulator import CohortConfig, CohortSimulator
from bids_app.models.bebop.moments import StandardizedRun, draw_surrogates
from bids_app.models.bebop.pooling import PooledDirections, pool_directions
from bids_app.models.bebop.signals import preprocess_run
from bids_app.models.scans import Run
from bids_app.models.validation import InvalidInputError
from bids_app.statistics.directions import estimate_sign_confidence, infer_directions
from tests.models.bebop.samples import CHAIN, compute_mixing, simulate_runs

PAIRED_SOURCES = np.repeat(np.eye(3), 2, axis=1)  # regions 2k and 2k + 1 record source k
IS_SECOND = np.arange(6) % 2


def infer_from_runs(runs, **options):
    pooled = pool_directions([[run] for run in runs])
    return infer_directions(pooled, list(range(len(pooled.direction))), **options)


def get_arrows(table):
    return set(map(tuple, table.loc[table["p_fwe"] <= 0.05, ["from", "to"]].to_numpy()))


def build_pooled(excess):
    """Return evidence for the pairs (0, 1), (0, 2) and so on, with no regional bias."""
    pair_count = excess.shape[1]
    direction = np.zeros((pair_count + 1,) * 2)
    direction[0, 1:] = excess.mean(axis=0)
    pairs = np.zeros(pair_count, int), np.arange(1, pair_count + 1)
    ones = np.ones(pair_count)
    own_moment = 5 * np.linalg.norm(excess.sum(axis=0)) * ones
    return PooledDirections(
        direction - direction.T,
        0 * direction,
        pairs,
        *[excess] * 3,
        own_moment,
        ones / 10,
        ones / 10,
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_infer_directions_chain_with_delayed_sources_names_its_arrows(sign):
    delays, noise = np.array([2.0, 1.0, 0.0, 0.0]), np.array([0.5, 0.2, 0.4, 0.2])
    runs = simulate_runs(compute_mixing(CHAIN), delays=delays, noise=noise, sign=sign)
    table = infer_from_runs(runs).regions
    assert get_arrows(table) == {(0, 1), (1, 2), (2, 3)}
    assert len(table) == 6
    np.testing.assert_allclose(table["excess"], table["direction"] - table["surrogate_direction"])
    assert table["surrogate_direction"].abs().max() < table["direction"][:3].min() / 10


def test_infer_directions_inhibitory_connection_points_from_its_source():
    runs = simulate_runs(compute_mixing(CHAIN * [1, 1, -1, 1]))
    assert get_arrows(infer_from_runs(runs).regions) == {(0, 1), (1, 2), (2, 3)}


@pytest.mark.parametrize(
    "difference", [{"delays": 2.0 * IS_SECOND}, {"noise": 0.2 + 0.8 * IS_SECOND}]
)
def test_infer_directions_delay_or_noise_alone_names_no_arrow(difference):
    result = infer_from_runs(simulate_runs(PAIRED_SOURCES, 60, **difference))
    assert result.connected_pair_count >= 3
    assert not get_arrows(result.regions)


def test_infer_directions_dense_reciprocal_cohort_names_correct_arrows():
    simulator = CohortSimulator(np.random.default_rng(0), CohortConfig(40, density=0.3))
    table = infer_from_runs(simulator.simulate_runs(60, 600)).regions
    asymmetry = simulator.weights - simulator.weights.T
    correct = [asymmetry[arrow] > 0 for arrow in get_arrows(table)]
    assert len(correct) >= 10
    assert np.mean(correct) >= 0.9


def test_infer_directions_networks_are_oriented_and_skip_unassigned_regions():
    order = [2, 0, 3, 1]  # the chain now runs 1, 3, 0, 2
    runs = simulate_runs(compute_mixing(CHAIN)[:, order])
    result = infer_from_runs(runs, networks=pd.Series(["late", "early", None, "early"]))
    assert get_arrows(result.networks) == {("early", "late")}
    assert len(result.networks) == 1


def test_infer_directions_null_scores_have_nominal_family_wise_error(monkeypatch):
    monkeypatch.setattr(  # which can only raise p-values
        "bids_app.statistics.directions.estimate_asymmetry_probability", lambda *_: np.ones(8)
    )
    rng = np.random.default_rng(0)
    results = (
        infer_directions(build_pooled(rng.normal(size=(20, 8))), [*range(9)], None, None, 199, seed)
        for seed in range(100)
    )
    smallest_p = [result.regions["p_fwe"].min() for result in results]
    assert stats.kstest(smallest_p, "uniform").pvalue > 0.01


def test_infer_directions_duplicates_in_one_family_add_no_evidence():
    excess = np.random.default_rng(0).normal(0.5, 1, (12, 3))
    expected = infer_directions(build_pooled(excess), [*range(4)]).regions
    repeated = build_pooled(np.repeat(excess, 3, axis=0))
    actual = infer_directions(repeated, [*range(4)], families=np.repeat(range(12), 3)).regions
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(("participant_count", "permutation_count"), [(5, 1000), (20, 0)])
def test_infer_directions_impossible_test_is_skipped(participant_count, permutation_count):
    pooled = build_pooled(np.ones((participant_count, 2)))
    result = infer_directions(pooled, [*range(3)], permutation_count=permutation_count)
    assert "requires at least" in result.skip_reason
    assert result.regions["p_fwe"].isna().all()


def test_infer_directions_independent_regions_have_no_connected_pair():
    result = infer_from_runs(simulate_runs(np.eye(3), 8), networks=pd.Series(list("abc")))
    assert result.connected_pair_count == 0
    assert (result.regions["p_fwe"] == 1).all() and result.networks.empty


def test_estimate_sign_confidence_is_calibrated():
    rng = np.random.default_rng(0)
    effects = rng.laplace(0, 1.5, 3000) * (rng.random(3000) < 0.5)
    z = effects + rng.normal(size=3000)
    confidence, correct = estimate_sign_confidence(z), (1 + np.sign(z * effects)) / 2
    for low, high in ((0.5, 0.6), (0.6, 0.9), (0.9, 1)):
        mask = (low <= confidence) & (confidence <= high)
        assert correct[mask].mean() == pytest.approx(confidence[mask].mean(), abs=0.03)


def test_pool_directions_missing_and_censored_data_keep_the_arrows():
    runs = simulate_runs(np.pad(compute_mixing(CHAIN), (0, 1), constant_values=1e-3), 40)
    for index, run in enumerate(runs):
        run.signals[:, 4] = 0
        run.signals[index : index + 10] = np.nan
        if index % 4 == 0:
            run.signals[:, 0] = np.nan
    table = infer_from_runs([*runs, Run(runs[1].signals[:5], 2.0)]).regions
    assert get_arrows(table) == {(0, 1), (1, 2), (2, 3)}
    assert len(table) == 6


def test_pool_directions_more_runs_of_a_participant_add_evidence():
    runs = simulate_runs(compute_mixing(CHAIN), 40)
    single, pooled = (
        pool_directions([runs[start : start + count] for start in range(0, 40, 4)])
        for count in (1, 4)
    )
    assert pooled.excess.shape == (10, 3)
    assert pooled.excess.mean() / single.excess.mean() == pytest.approx(2, rel=0.2)


def test_pool_directions_without_mappable_run_raises():
    with pytest.raises(InvalidInputError, match="no run with 2 valid regions"):
        pool_directions([[Run(np.eye(5), 2.0)]])


def test_estimate_delays_recovers_planted_delays():
    delays = np.array([0.0, 1.0, 3.0, 0.5])
    runs = simulate_runs(np.vstack([np.ones(4), np.eye(4)]), delays=delays)
    standardized = [StandardizedRun.from_preprocessed(preprocess_run(run)) for run in runs]
    np.testing.assert_allclose(estimate_delays(standardized), delays - delays.mean(), atol=0.2)


def test_draw_surrogates_keeps_lagged_covariance_and_removes_skewness():
    (run,) = simulate_runs(PAIRED_SOURCES, 1, delays=2.0 * IS_SECOND)
    run = StandardizedRun.from_preprocessed(preprocess_run(run))
    surrogates = [
        surrogate.values for surrogate in draw_surrogates(np.random.default_rng(0), run, 30)
    ]
    for lag in (0, 1):
        actual, expected = (
            np.roll(x, lag, axis=1) @ x.T / 150 for x in (surrogates[0], run.values)
        )
        np.testing.assert_allclose(actual, expected, atol=0.01)
    assert stats.skew(run.values, axis=1).mean() > 0.5
    assert abs(stats.skew(surrogates, axis=2).mean()) < 0.1
