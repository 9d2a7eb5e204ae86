"""Evidence of direction pooled over a cohort, with its surrogates and its sensitivity to noise.

Delays, whitening and the probe are estimated from all runs together, which one run is too short
to do well. No phenotype and no pretrained weight is used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from bids_app.models.bebop.delays import advance_run, estimate_delays
from bids_app.models.bebop.moments import (
    SpatialModel,
    StandardizedRun,
    compute_moments,
    draw_surrogates,
    fit_probe,
    fit_spatial_model,
    whiten_run,
)
from bids_app.models.bebop.signals import MIN_SAMPLES, preprocess_run
from bids_app.models.scans import Run
from bids_app.models.validation import InvalidInputError
from bids_app.progress import iterate_with_progress

SURROGATE_COUNT = 16  # for each run; their mean adds 1/16 to the variance of the excess
MIN_CONNECTION_Z = 4.5  # of a pooled partial correlation, counting samples as independent
# Noise scales a region's own moment by a power of its signal amplitude, and its moments with other
# regions by a lower power. These bound the ratio of the exponents, which is 1/3 for a square probe.
SHARED_SOURCE_EXPONENT = 0.7
WEAK_COUPLING_EXPONENT = 0.4

MomentFunction = Callable[[StandardizedRun], np.ndarray]


@dataclass(frozen=True)
class PooledDirections:
    """The directions of a cohort, in units of a difference of two correlations.

    Attributes
    ----------
    direction, surrogate_direction : ndarray of shape (n_regions, n_regions)
        Weighted means over participants of the runs and of their phase-randomized surrogates.
        Antisymmetric, and positive where the row drives the column. NaN for a pair without data.
    pairs : tuple of two ndarrays of shape (n_pairs,)
        Row and column of each connected pair, with row < column.
    excess : ndarray of shape (n_participants, n_pairs)
        Each participant's direction minus that of the surrogates, times the square root of the
        participant's sample count. It is 0 where the pair is missing.
    lower_excess, upper_excess : ndarray of shape (n_participants, n_pairs)
        `excess` less the largest, and less the smallest, bias that unequal noise can cause.
    own_moment : ndarray of shape (n_pairs,)
        The mean of the two regions' moments with themselves, in the units of `excess.sum(axis=0)`.
    coupling, correlation : ndarray of shape (n_pairs,)
        The absolute partial correlation and correlation.
    """

    direction: np.ndarray
    surrogate_direction: np.ndarray
    pairs: tuple[np.ndarray, np.ndarray]
    excess: np.ndarray
    lower_excess: np.ndarray
    upper_excess: np.ndarray
    own_moment: np.ndarray
    coupling: np.ndarray
    correlation: np.ndarray


def pool_directions(participant_runs: Sequence[Sequence[Run]], seed: int = 0) -> PooledDirections:
    """Estimate the directions that the participants of a cohort share.

    Parameters
    ----------
    participant_runs : sequence of sequence of Run
        The runs of each participant, with the same regions. Runs that are too short are ignored.
    seed : int, default=0
        Seed of the surrogates.

    Returns
    -------
    PooledDirections
        The input of `bids_app.statistics.directions.infer_directions`.

    Raises
    ------
    InvalidInputError
        If no run can be mapped.
    """
    runs = standardize_runs(participant_runs)
    delays = estimate_delays(list(chain(*runs)))
    runs = [[advance_run(run, delays) for run in own_runs] for own_runs in runs]
    spatial_model = fit_spatial_model(chain(*runs))
    runs = [[whiten_run(run, spatial_model) for run in own_runs] for own_runs in runs]
    compute_run_moments = partial(compute_moments, probe=fit_probe(chain(*runs)))
    return pool_moments(runs, compute_run_moments, spatial_model, seed)


def pool_moments(
    participant_runs: Sequence[Sequence[StandardizedRun]],
    compute_run_moments: MomentFunction,
    spatial_model: SpatialModel,
    seed: int,
) -> PooledDirections:
    """Pool the moments, (n_regions, n_regions), of each run and of its surrogates."""
    rng, shape = np.random.default_rng(seed), spatial_model.correlation.shape
    rows, columns = find_connected_pairs(spatial_model)

    # The first axis of `totals` is real or surrogate; that of `pair_moments` is ij, ji, ii or jj.
    totals, total_weights = np.zeros((2, *shape)), np.zeros(shape)
    pair_moments = np.zeros((4, len(participant_runs), len(rows)), np.float32)
    for participant, own_runs in enumerate(
        iterate_with_progress(participant_runs, "BEBOP surrogates")
    ):
        if not own_runs:
            continue
        moments, weights = _sum_run_moments(rng, own_runs, compute_run_moments)
        totals, total_weights = totals + moments, total_weights + weights
        excess = moments[0] - moments[1]
        pair_moments[:, participant] = excess[
            [rows, columns, rows, columns], [columns, rows, rows, columns]
        ] * (weights[rows, columns] > 0)

    means = totals / np.where(total_weights > 0, total_weights, np.nan)
    probe_std = np.sqrt(np.abs(np.nanmean(means[0].diagonal())))
    signs = np.where(spatial_model.partial_correlation < 0, -1, 1)
    direction, surrogate_direction = signs * (means - means.swapaxes(1, 2)) / probe_std
    pair_moments[:2] *= signs[rows, columns]
    coupling = np.abs(spatial_model.partial_correlation[rows, columns])
    pair_moments /= probe_std
    return PooledDirections(
        direction,
        surrogate_direction,
        (rows, columns),
        *bound_excess(pair_moments, coupling),
        own_moment=pair_moments[2:].sum(axis=1, dtype=float).mean(axis=0),
        coupling=coupling,
        correlation=np.abs(spatial_model.correlation[rows, columns]),
    )


def find_connected_pairs(model: SpatialModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs whose partial correlation is clear, and has the sign of their correlation.

    Two causes of one effect have a partial correlation, but no correlation of that sign. The
    selection does not depend on the sign of any run, so it does not bias a sign-flip test.
    """
    threshold = MIN_CONNECTION_Z / np.sqrt(model.n_samples)
    marginal = model.correlation * np.sign(model.partial_correlation)
    weakest = np.minimum(np.abs(model.partial_correlation), marginal)
    rows, columns = np.nonzero(np.triu(weakest > threshold, 1))
    return rows, columns


def bound_excess(
    pair_moments: np.ndarray, coupling: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the excess, and its lower and upper bound under unequal regional noise.

    Noise dilutes a region's skewness, so that it seems to be driven by a less noisy partner. The
    bias is proportional to the difference of the two regions' own moments. Its coefficient is
    taken to lie between 0 and those of two undirected models: one source that both regions record,
    and weak symmetric coupling, of which whitening removes half of the partial correlation.

    `pair_moments` is (4, n_participants, n_pairs), with the moments ij, ji, ii and jj, and
    `coupling` is (n_pairs,), the absolute partial correlations.
    """
    forward, backward, source, target = pair_moments
    excess, own_difference = forward - backward, source - target
    own_total = np.abs(source.sum(axis=0)) + np.abs(target.sum(axis=0))
    shared_fraction = ((forward + backward).sum(axis=0) / (own_total + 1e-12)).clip(-1, 1)
    coefficients = np.array(
        [
            np.zeros_like(coupling),
            SHARED_SOURCE_EXPONENT * shared_fraction,
            WEAK_COUPLING_EXPONENT * shared_fraction - (1 - WEAK_COUPLING_EXPONENT) * coupling / 2,
        ]
    )
    biases = coefficients * own_difference.sum(axis=0)
    lower, upper = (
        excess - np.choose(index, coefficients) * own_difference
        for index in (biases.argmax(axis=0), biases.argmin(axis=0))
    )
    return excess, lower, upper


def standardize_runs(participant_runs: Sequence[Sequence[Run]]) -> list[list[StandardizedRun]]:
    """Return those runs of each participant that can be mapped."""
    runs = [
        [
            StandardizedRun.from_preprocessed(run)
            for run in map(preprocess_run, own_runs)
            if run.is_mappable
        ]
        for own_runs in participant_runs
    ]
    if not any(runs):
        raise InvalidInputError(
            f"participant_runs has no run with 2 valid regions and {MIN_SAMPLES} samples."
        )
    return runs


def _sum_run_moments(
    rng: np.random.Generator, runs: Sequence[StandardizedRun], compute_run_moments: MomentFunction
) -> tuple[np.ndarray, np.ndarray]:
    """Return one participant's weighted real and surrogate moments, and each pair's weight.

    Runs count by their length. The weight is the square root of the pair's sample count, which
    gives every participant the same variance under the null hypothesis.
    """
    sums, counts = np.zeros((), np.float32), np.zeros((), np.float32)
    for run in runs:
        surrogates = draw_surrogates(rng, run, SURROGATE_COUNT)
        surrogate_sum = sum(map(compute_run_moments, surrogates))
        moments = np.array([compute_run_moments(run), surrogate_sum / SURROGATE_COUNT])
        run_counts = np.outer(run.region_mask, run.region_mask) * np.float32(
            run.observed_mask.sum()
        )
        sums, counts = sums + moments * run_counts, counts + run_counts
    weights = np.sqrt(counts)
    return sums / np.maximum(weights, 1), weights
