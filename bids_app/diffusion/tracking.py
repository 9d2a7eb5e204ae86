"""Probabilistic tractography along fitted fibers, in multithreaded batches."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field

import numpy as np

from bids_app.diffusion.fibers import Fibers
from bids_app.diffusion.propagation import (
    FA,
    LOG_WEIGHT,
    LOG_WEIGHT_SCALE,
    MAX_STEPS,
    MIN_STEPS,
    QUANTIZATION_SCALE,
    STEP_MM,
    FlatImage,
    TrackingField,
    propagate_streamlines,
)
from bids_app.imaging.grids import get_mask_coordinates
from bids_app.imaging.volume import Volume

DISPERSION_SCALE = 1.6  # non-negative deconvolution underestimates the width of lobes
OUTPUT_STEP_INTERVAL = 2  # steps between stored points; smooths most of the scatter


@dataclass(frozen=True)
class Streamlines:
    """The accepted streamlines of a batch.

    Attributes
    ----------
    ends : ndarray of shape (streamlines, 2, 3)
        Endpoints in world space, in mm.
    steps : ndarray of shape (streamlines,)
        Length, in steps of `STEP_MM`.
    mean_fa : ndarray of shape (streamlines,)
    weights : ndarray of shape (streamlines,)
        The fiber cross-section in mm² that each represents, after `fit_streamline_weights`.
    points : ndarray of shape (points, 3), optional
        All streamlines, each terminated by a row of NaN.
    visits : tuple of ndarray, optional
        For each step along a fiber, the fiber's flat index and the streamline's weight, which is 0
        if it was rejected.
    """

    ends: np.ndarray
    steps: np.ndarray
    mean_fa: np.ndarray
    weights: np.ndarray
    points: np.ndarray = dataclass_field(default_factory=lambda: np.empty((0, 3)))
    visits: tuple[np.ndarray, ...] = ()


def build_tracking_field(
    mask: Volume,
    fibers: Fibers,
    seed_mask: np.ndarray,
    stopping_map: Volume,
    random_seed: int,
    fa: np.ndarray | float = 0.0,
) -> TrackingField:
    """Pack fibers, seeds and the stopping criterion for the tracking kernel.

    Parameters
    ----------
    mask : Volume
        The voxels of `fibers`.
    fibers : Fibers
    seed_mask : ndarray of bool, shape (voxels,)
    stopping_map : Volume
        Labels of `TrackingTissue`, on any grid in the same world space.
    random_seed : int
    fa : ndarray of shape (voxels,), optional
        Averaged along each streamline.

    Returns
    -------
    TrackingField
    """
    # A uniform distribution's width is sqrt(12) times its standard deviation.
    widths = np.sqrt(12) * DISPERSION_SCALE * STEP_MM * fibers.dispersions
    levels = np.dstack([fibers.axes + 1, fibers.fractions, widths]) / QUANTIZATION_SCALE
    packed = np.zeros((len(seed_mask), 3, 8), np.uint8)
    packed[:, : levels.shape[1], :5] = levels.clip(0, 255)
    packed[:, 0, FA // 8] = np.rint(255 * fa)
    image = np.zeros((*mask.data.shape, 3), np.uint64)
    image[mask.data] = packed.view("<u8")[..., 0]
    return TrackingField(
        fibers=_flatten_image(mask.with_data(image)),
        stopping_map=_flatten_image(stopping_map.with_data(stopping_map.data.astype(np.uint8))),
        seeds=get_mask_coordinates(mask).numpy()[seed_mask].T.copy(),
        voxel_edges=_get_affine_rows(mask.voxel_to_world * [1, 1, 1, 0]),
        random_key=np.random.default_rng(random_seed).integers(2**63, dtype=np.uint64),
    )


def get_fiber_indices(mask: Volume) -> np.ndarray:
    """Return the (voxels, 3) flat indices in `TrackingField.fibers` of the fibers of `mask`."""
    return 3 * np.flatnonzero(np.pad(mask.data, 1))[:, None] + np.arange(3)


def set_log_weights(field: TrackingField, indices: np.ndarray, log_weights: np.ndarray) -> None:
    """Store the log weights of the fibers at flat `indices` in `field`."""
    levels = np.rint(log_weights / LOG_WEIGHT_SCALE).clip(-(2**15), 2**15 - 1)
    field.fibers.values.view("<i2").reshape(-1, 4)[indices, LOG_WEIGHT // 16] = levels


def _flatten_image(image: Volume) -> FlatImage:
    padded = np.pad(image.data, [(1, 1)] * 3 + [(0, 0)] * (image.data.ndim - 3))
    world_to_voxel = np.linalg.inv(image.voxel_to_world)
    world_to_voxel[:3, 3] += 1
    return FlatImage(padded.ravel(), padded.shape[:3], _get_affine_rows(world_to_voxel))


def _get_affine_rows(matrix: np.ndarray) -> tuple[tuple[np.float32, ...], ...]:
    return tuple(map(tuple, matrix[:3].astype(np.float32)))


def track_streamlines(
    field: TrackingField,
    streamline_ids: np.ndarray,
    seed_count: int,
    keep_points: bool = False,
    keep_visits: bool = False,
) -> Streamlines:
    """Track `streamline_ids`, out of `seed_count` that are distributed evenly over seed voxels."""
    half_count = 2 * len(streamline_ids)
    ends, steps = np.empty((3, half_count), np.float32), np.empty(half_count, np.int64)
    paths = np.empty((half_count * keep_points, 3, MAX_STEPS + 1), np.float32)
    sums = np.empty((2, half_count), np.float32)
    visits = np.empty((2, (half_count * (MAX_STEPS + 1) + 1) * keep_visits), np.int32)
    visit_count = propagate_streamlines(
        field, streamline_ids, seed_count, ends, steps, sums, paths, visits
    )
    lengths = steps[0::2] + steps[1::2]
    accepted = np.flatnonzero((lengths >= MIN_STEPS) & (lengths <= MAX_STEPS))
    fa, log_weights = ((sums[:, 0::2] + sums[:, 1::2]) / lengths).take(accepted, axis=1)
    weights = np.exp(log_weights * LOG_WEIGHT_SCALE) * (field.total_area_mm2 / seed_count)
    streamlines = Streamlines(
        ends.T.reshape(-1, 2, 3)[accepted], lengths[accepted], fa / 255, weights
    )
    if keep_points:
        points = _join_halves(streamlines, paths, 2 * accepted, steps[2 * accepted])
        streamlines = replace(streamlines, points=points)
    if keep_visits:
        all_weights = np.bincount(accepted, weights, len(streamline_ids))
        streamline_indices, fiber_indices = visits[:, :visit_count]
        streamlines = replace(
            streamlines, visits=(fiber_indices, all_weights.take(streamline_indices))
        )
    return streamlines


def _join_halves(
    streamlines: Streamlines, paths: np.ndarray, first_halves: np.ndarray, first_steps: np.ndarray
) -> np.ndarray:
    """Concatenate the reversed first half and the second half of each streamline."""
    counts = (
        streamlines.steps - 1
    ) // OUTPUT_STEP_INTERVAL + 3  # with the last point and the NaN row
    stops = np.cumsum(counts)
    starts, streamline_indices = stops - counts, np.repeat(np.arange(len(counts)), counts)
    offsets = (
        np.arange(len(streamline_indices)) - starts[streamline_indices]
    ) * OUTPUT_STEP_INTERVAL - first_steps[streamline_indices]
    points = paths[
        first_halves[streamline_indices] + (offsets > 0), :, np.abs(offsets).clip(0, MAX_STEPS)
    ]
    points[starts], points[stops - 2] = streamlines.ends[:, 0], streamlines.ends[:, 1]
    points[stops - 1] = np.nan
    return points


def iterate_streamline_batches(
    field: TrackingField,
    seed_count: int,
    thread_count: int,
    keep_points: bool = False,
    keep_visits: bool = False,
) -> Iterator[Streamlines]:
    """Track streamlines in batches, with bounded memory and in a deterministic order.

    Parameters
    ----------
    field : TrackingField
    seed_count : int
        Number of streamlines to start; rejected ones are not replaced.
    thread_count : int
    keep_points, keep_visits : bool
        Whether to return these optional attributes of `Streamlines`.

    Yields
    ------
    Streamlines
    """
    batch_size = 2**12 if keep_points or keep_visits else 2**15
    pending: deque[Future[Streamlines]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, seed_count, batch_size):
            streamline_ids = np.arange(start, min(start + batch_size, seed_count))
            pending.append(
                pool.submit(
                    track_streamlines, field, streamline_ids, seed_count, keep_points, keep_visits
                )
            )
            if len(pending) > thread_count:
                yield pending.popleft().result()
        yield from (batch.result() for batch in pending)


def sample_streamlines(
    field: TrackingField, seed_count: int, count: int, point_count: int
) -> np.ndarray:
    """Return up to `count` evenly spaced streamlines, as (streamlines, point_count, 3)."""
    streamlines = track_streamlines(
        field, np.unique(np.arange(count) * seed_count // count), seed_count, keep_points=True
    )
    stops = np.flatnonzero(np.isnan(streamlines.points[:, 0]))
    indices = np.linspace(np.r_[0, stops + 1][:-1], stops - 1, point_count, axis=1)
    return streamlines.points[indices.round().astype(int)]
