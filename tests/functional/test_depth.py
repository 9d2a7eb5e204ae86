"""Depths and the trimmed mean, against scikit-fda."""

from typing import get_args, get_type_hints

import numpy as np
import pytest
from skfda import FDataGrid
from skfda.exploratory import depth as fda
from skfda.exploratory.depth.multivariate import ProjectionDepth
from skfda.exploratory.stats import trim_mean

from bids_app.functional.depth import DEPTH_FUNCTIONS, compute_depth, compute_trimming_weights
from bids_app.settings import ParticipantSettings

REFERENCES = {
    "modified-band": fda.ModifiedBandDepth(),
    "band": fda.BandDepth(),
    "fraiman-muniz": fda.IntegratedDepth(),
    "projection": fda.IntegratedDepth(multivariate_depth=ProjectionDepth()),
    "distance": fda.DistanceBasedDepth(),
}


def make_noisy_curves(time_count, curve_count, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(time_count, curve_count)) + 2 * rng.normal(size=curve_count)).astype(
        np.float32
    )


def to_fdatagrid(curves):
    return FDataGrid(curves.T.astype(float))


def compute_trimmed_mean(curves, trim, measure="modified-band"):
    return curves @ compute_trimming_weights(compute_depth(curves, measure), trim)


def test_depth_functions_keys_match_depth_option():
    assert set(get_args(get_type_hints(ParticipantSettings)["depth"])) == set(DEPTH_FUNCTIONS)


@pytest.mark.parametrize("measure", DEPTH_FUNCTIONS)
@pytest.mark.parametrize("time_count", [9, 12])
@pytest.mark.parametrize("tied", [False, True])
def test_compute_depth_each_measure_matches_scikit_fda(measure, time_count, tied):
    curves = make_noisy_curves(time_count, 21)
    curves = curves.round() if tied else curves  # rounding also gives both 0 and -0
    expected = REFERENCES[measure](to_fdatagrid(curves))
    np.testing.assert_allclose(compute_depth(curves, measure), expected, atol=1e-6)


@pytest.mark.parametrize(("time_count", "curve_count"), [(150, 1200), (31, 7), (40, 3)])
@pytest.mark.parametrize("trim", [0, 0.2, 0.45])
def test_compute_trimming_weights_any_fraction_matches_scikit_fda(time_count, curve_count, trim):
    curves = make_noisy_curves(time_count, curve_count)
    expected = trim_mean(to_fdatagrid(curves), trim).data_matrix.ravel()
    np.testing.assert_allclose(compute_trimmed_mean(curves, trim), expected, atol=1e-9)


@pytest.mark.parametrize("measure", DEPTH_FUNCTIONS)
def test_compute_trimming_weights_ties_are_order_invariant(measure):
    half = make_noisy_curves(20, 8).round()
    curves = np.hstack([half, -half])  # each curve ties with its negative; three are trimmed
    order = np.random.default_rng(1).permutation(16)
    np.testing.assert_allclose(
        compute_trimmed_mean(curves[:, order], 0.2, measure),
        compute_trimmed_mean(curves, 0.2, measure),
        atol=1e-9,
    )


def test_compute_trimming_weights_ties_get_equal_weights():
    weights = compute_trimming_weights(np.array([0.9, 0.5, 0.5, 0.7, 0.1]), 0.4)
    np.testing.assert_allclose(weights, np.array([1, 0.5, 0.5, 1, 0]) / 3)


@pytest.mark.parametrize("measure", DEPTH_FUNCTIONS)
@pytest.mark.parametrize("curve_count", [1, 2])
def test_compute_trimming_weights_one_or_two_curves_give_mean(measure, curve_count):
    curves = make_noisy_curves(20, curve_count)
    np.testing.assert_allclose(
        compute_trimmed_mean(curves, 0.2, measure), curves.mean(1), atol=1e-6
    )


def test_compute_trimming_weights_corrupted_curves_halve_error_of_mean():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(200, 1))
    curves = signal + rng.normal(size=(200, 300))
    curves[:, :30] += 5 * rng.normal(size=(200, 1))
    error = np.std(compute_trimmed_mean(curves, 0.2) - signal[:, 0])
    assert error < 0.5 * np.std(curves.mean(1) - signal[:, 0])
