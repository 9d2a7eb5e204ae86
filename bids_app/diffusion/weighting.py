"""Streamline weights that fit the fiber densities, as in SIFT2 (Smith et al., 2015).

SIFT2 stores one weight per streamline. Here each fiber of each voxel has a log weight, and a
streamline's log weight is their mean along its path. The log weights are fitted by stochastic
approximation, to batches of streamlines that are then discarded. They apply to any number of other
streamlines, so the fit's time and memory do not depend on the size of the tractogram.
"""

from dataclasses import dataclass

import numpy as np

from bids_app.diffusion.fibers import Fibers, select_response_voxels
from bids_app.diffusion.propagation import STEP_MM, TrackingField
from bids_app.diffusion.tensor import TensorFit
from bids_app.diffusion.tracking import (
    get_fiber_indices,
    iterate_streamline_batches,
    set_log_weights,
)
from bids_app.imaging.volume import Volume

ITERATIONS = 12
SEEDS_PER_VOXEL = 1  # in each iteration
MIN_SEEDS = 2**14
LEARNING_RATE = 0.6
MIN_RESIDUAL = -3  # limits the first steps, in which large tracts are many times too dense
WEIGHT_DECAY = 0.02
# Without an upper bound, one streamline in a rarely reached fiber can dominate an edge.
LOG_WEIGHT_RANGE = (-4, 2)


@dataclass(frozen=True)
class WeightFit:
    """A weighted tracking field, and its streamline densities before and after weighting.

    Attributes
    ----------
    field : TrackingField
    fiber_densities, unweighted_densities, weighted_densities : ndarray of shape (voxels, fibers)
        Fractions of a voxel's volume. The last two are from streamlines that were not fitted.
    """

    field: TrackingField
    fiber_densities: np.ndarray
    unweighted_densities: np.ndarray
    weighted_densities: np.ndarray

    @property
    def relative_errors(self) -> tuple[float, ...]:
        """The mean absolute error over the mean fiber density, without and with weights."""
        return tuple(
            float(np.abs(densities - self.fiber_densities).sum() / self.fiber_densities.sum())
            for densities in (self.unweighted_densities, self.weighted_densities)
        )


def compute_fiber_densities(fibers: Fibers, b0: np.ndarray, tensors: TensorFit) -> np.ndarray:
    """Return each fiber's signal over that of a single-fiber voxel; `b0` must be free of bias."""
    return fibers.fractions * (b0 / np.median(b0[select_response_voxels(b0, tensors)]))[:, None]


def fit_streamline_weights(
    field: TrackingField, mask: Volume, fiber_densities: np.ndarray, thread_count: int = 1
) -> WeightFit:
    """Fit weights, so that the weighted streamlines' density matches that of the fibers.

    Parameters
    ----------
    field : TrackingField
    mask : Volume
        The voxels that `field` was built from.
    fiber_densities : ndarray of shape (voxels, fibers)
        Fibers with a density of 0 are not fitted.
    thread_count : int

    Returns
    -------
    WeightFit
        Its `field` gives the same streamlines as the input, with weights in mm².
    """
    is_fitted = fiber_densities > 0
    indices = get_fiber_indices(mask)[:, : is_fitted.shape[1]][is_fitted]
    target = fiber_densities[is_fitted]
    field = field._replace(fibers=field.fibers._replace(values=field.fibers.values.copy()))
    voxel_mm3 = abs(np.linalg.det(mask.voxel_to_world))

    def track_densities(batch_index: int) -> np.ndarray:
        return _sum_weighted_lengths(field, batch_index, thread_count)[indices] / voxel_mm3

    unweighted = track_densities(0)
    scale = target.sum() / (unweighted.sum() or 1)
    field = field._replace(total_area_mm2=float(field.total_area_mm2 * scale))
    densities = unweighted = unweighted * scale
    log_weights = np.zeros(len(target))
    for iteration in range(ITERATIONS):
        residuals = ((target - densities) / target.mean()).clip(MIN_RESIDUAL)
        log_weights += LEARNING_RATE * (residuals - WEIGHT_DECAY * log_weights)
        log_weights = log_weights.clip(*LOG_WEIGHT_RANGE)
        set_log_weights(field, indices, log_weights)
        densities = track_densities(iteration + 1)
    images = np.zeros((2, *is_fitted.shape))
    images[:, is_fitted] = unweighted, densities
    return WeightFit(field, fiber_densities, *images)


def _sum_weighted_lengths(field: TrackingField, batch_index: int, thread_count: int) -> np.ndarray:
    """Track an independent batch, and return the weighted length along each fiber, in mm³."""
    seed_count = max(SEEDS_PER_VOXEL * field.seeds.shape[1], MIN_SEEDS)
    # Keys are offset by streamline IDs, which stay far below 2⁴⁰.
    field = field._replace(random_key=field.random_key + np.uint64((batch_index + 1) << 40))
    totals = np.zeros(len(field.fibers.values))
    for batch in iterate_streamline_batches(field, seed_count, thread_count, keep_visits=True):
        fiber_indices, weights = batch.visits
        np.add.at(totals, fiber_indices, weights)
    return totals * STEP_MM
