"""The compiled kernel of probabilistic tracking.

The two halves of a streamline propagate from its seed in opposite directions, each in one SIMD
lane. All lanes step together: lookups are per lane, and the arithmetic between them is branch-free,
so that it vectorizes. A lane whose half has terminated starts the next one.

The random bits of a half depend only on the random seed and the streamline's ID, so the result is
independent of batch size and thread count.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numba import njit

STEP_MM = 1.0
MIN_STEPS = 10
MAX_STEPS = 250
MAX_ANGLE_DEGREES = 45  # maximum angle between the heading and a candidate fiber
MAX_MISSES = 3  # consecutive straight steps without a candidate fiber
MAX_GRAY_STEPS = 3  # about the cortical thickness; a streamline may cross thinner gray matter
MIN_COSINE = np.float32(np.cos(np.radians(MAX_ANGLE_DEGREES)))
ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
ORIGIN = ZERO, ZERO, ZERO
# Bit offsets of a step's random draws. The draw for the first fiber has no effect.
JITTER, SCATTER, CHOICE = 0, 24, 40

LANES = 128
POINT, HEADING = 0, 3  # first row of each vector in `LaneState.vectors`
FA_SUM, LOG_WEIGHT_SUM, FIBER_NUMBER = 6, 7, 8  # its other rows; the number is 0 without a fiber
RANDOM_BITS = 3  # the row of `LaneState.words` after the fibers
# Bit offsets of a packed fiber: three bytes for its axis, from -1 to 1, one for its fraction, one
# for the width in mm of a step's scatter, one for its voxel's FA, and an int16 for its log weight.
AXIS, FRACTION, WIDTH, FA, LOG_WEIGHT = 0, 24, 32, 40, 48
QUANTIZATION_SCALE = np.float32(1 / 128)
LOG_WEIGHT_SCALE = np.float32(1 / 1024)

Vector = tuple[Any, Any, Any]  # of float32
compiled = njit(fastmath=True, error_model="numpy", forceinline=True)


class TrackingTissue(IntEnum):
    """Tissue label of a voxel, used as the stopping criterion for tracking."""

    END = 0  # no data, or no anisotropy to follow
    CSF = 1
    GRAY = 2
    WHITE = 3


class FlatImage(NamedTuple):
    """A flattened image whose outermost voxels are 0, and its map from world points to voxels."""

    values: np.ndarray
    shape: tuple[int, ...]
    world_to_voxel: tuple[tuple[np.float32, ...], ...]


class TrackingField(NamedTuple):
    """The read-only inputs of tracking."""

    fibers: FlatImage  # three packed fibers per voxel
    stopping_map: FlatImage
    seeds: np.ndarray  # (3, seeds) world coordinates of the seed voxels' centers
    voxel_edges: tuple[tuple[np.float32, ...], ...]
    random_key: np.uint64
    total_area_mm2: float = 1.0  # divided by the seed count, the weight at a log weight of 0


class LaneState(NamedTuple):
    """The state of each lane. Rows of one array cannot alias, which permits vectorization.

    All values have 32 bits, because the widest type of a loop sets its number of SIMD lanes.
    """

    vectors: np.ndarray  # (9, LANES)
    words: np.ndarray  # (4, 2, LANES): both halves of three packed fibers and of the random bits
    fiber_voxels: np.ndarray  # flat index into `TrackingField.fibers`
    tissue_voxels: np.ndarray  # flat index into `TrackingField.stopping_map`
    halves: np.ndarray  # index of the half-streamline; -1 in an idle lane
    steps: np.ndarray
    misses: np.ndarray
    gray_steps: np.ndarray
    tissues: np.ndarray
    has_ended: np.ndarray


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def propagate_streamlines(
    field: TrackingField,
    streamline_ids: np.ndarray,
    seed_count: int,
    ends: np.ndarray,
    steps: np.ndarray,
    sums: np.ndarray,
    paths: np.ndarray,
    visits: np.ndarray,
) -> int:
    """Write the (3, halves) `ends`, the `steps`, and the (2, halves) `sums` of FA and log weight.

    Halves 2n and 2n + 1 belong to `streamline_ids[n]`. A rejected half has more than `MAX_STEPS`
    steps. Unless they are empty, (halves, 3, n) `paths` receives the points, and (2, n) `visits`
    the `n` and the flat fiber index of each step along a fiber. Returns the number of visits.
    """
    vectors, words = np.zeros((9, LANES), np.float32), np.zeros((4, 2, LANES), np.uint32)
    rows = np.full((8, LANES), -1, np.int32)
    lanes = LaneState(
        vectors, words, rows[0], rows[1], rows[2], rows[3], rows[4], rows[5], rows[6], rows[7]
    )
    ended_lanes, ended_lane_count = np.arange(LANES), LANES
    started_count = ended_count = visit_count = 0
    while ended_count < len(steps):
        for lane in ended_lanes[: min(ended_lane_count, len(steps) - started_count)]:
            streamline_id = streamline_ids[started_count // 2]
            _initialize_lane(field, lanes, lane, streamline_id, seed_count, started_count)
            started_count += 1
        if len(paths):
            _record_points(lanes, paths)
        _fetch_fibers(field, lanes)
        _advance_lanes(field.stopping_map, lanes)
        if visits.size:
            visit_count = _record_visits(lanes, visits, visit_count)
        ended_lane_count = _find_ended_lanes(field.stopping_map, lanes, ended_lanes)
        for lane in ended_lanes[:ended_lane_count]:
            half = lanes.halves[lane]
            _set_vector(ends, 0, half, _get_vector(vectors, POINT, lane))
            steps[half], lanes.halves[lane] = lanes.steps[lane], -1
            sums[0, half], sums[1, half] = vectors[FA_SUM, lane], vectors[LOG_WEIGHT_SUM, lane]
        ended_count += ended_lane_count
    return visit_count


@compiled
def _initialize_lane(
    field: TrackingField,
    lanes: LaneState,
    lane: int,
    streamline_id: int,
    seed_count: int,
    half: int,
) -> None:
    """Start a half at a random point of its seed voxel, along a fiber drawn by its fraction."""
    bits = _mix_bits(field.random_key + np.uint64(streamline_id))
    center = _get_vector(field.seeds, 0, streamline_id * field.seeds.shape[1] // seed_count)
    _load_fibers(field, lanes, lane, _get_flat_index(field.fibers, center, ORIGIN))
    heading = _sample_fiber(lanes, lane, ORIGIN, -ONE, bits)[0]
    point = _add_scaled(
        center, _transform_point(field.voxel_edges, _draw_cube_point(bits, JITTER)), ONE
    )
    _set_vector(lanes.vectors, HEADING, lane, _scale_vector(heading, ONE if half % 2 else -ONE))
    _set_vector(lanes.vectors, POINT, lane, point)
    _set_bits(lanes, RANDOM_BITS, lane, bits + np.uint64(half % 2))
    lanes.halves[lane] = half
    lanes.steps[lane] = lanes.misses[lane] = lanes.gray_steps[lane] = 0
    lanes.vectors[FA_SUM, lane] = lanes.vectors[LOG_WEIGHT_SUM, lane] = 0


@compiled
def _fetch_fibers(field: TrackingField, lanes: LaneState) -> None:
    """Load the fibers at a jittered point, which selects neighbors with trilinear probability."""
    for lane in range(LANES):
        bits = _mix_bits(_get_bits(lanes, RANDOM_BITS, lane))
        _set_bits(lanes, RANDOM_BITS, lane, bits)
        point = _get_vector(lanes.vectors, POINT, lane)
        lanes.fiber_voxels[lane] = _get_flat_index(
            field.fibers, point, _draw_cube_point(bits, JITTER)
        )
    for lane in range(LANES):
        _load_fibers(field, lanes, lane, lanes.fiber_voxels[lane])


@compiled
def _load_fibers(field: TrackingField, lanes: LaneState, lane: int, voxel_index: np.uint32) -> None:
    for fiber in range(3):
        _set_bits(lanes, fiber, lane, field.fibers.values[3 * np.uint32(voxel_index) + fiber])


@compiled
def _advance_lanes(stopping_map: FlatImage, lanes: LaneState) -> None:
    """Step along a fiber. Scatter perturbs the position, but not the heading."""
    for lane in range(LANES):
        bits = _get_bits(lanes, RANDOM_BITS, lane)
        heading = _get_vector(lanes.vectors, HEADING, lane)
        heading, (scatter, log_weight, number) = _sample_fiber(
            lanes, lane, heading, MIN_COSINE, bits
        )
        point = _add_scaled(_get_vector(lanes.vectors, POINT, lane), heading, np.float32(STEP_MM))
        point = _add_scaled(point, _draw_cube_point(bits, SCATTER), scatter)
        _set_vector(lanes.vectors, POINT, lane, point)
        _set_vector(lanes.vectors, HEADING, lane, heading)
        lanes.vectors[FA_SUM, lane] += _extract_byte(_get_bits(lanes, 0, lane), FA)
        lanes.vectors[LOG_WEIGHT_SUM, lane] += log_weight
        lanes.vectors[FIBER_NUMBER, lane] = number
        lanes.misses[lane] = (lanes.misses[lane] + 1) * (number == 0)
        lanes.tissue_voxels[lane] = _get_flat_index(stopping_map, point, ORIGIN)


@compiled
def _record_points(lanes: LaneState, paths: np.ndarray) -> None:
    for lane in range(LANES):
        if lanes.halves[lane] >= 0:
            point = _get_vector(lanes.vectors, POINT, lane)
            _set_vector(paths[lanes.halves[lane]], 0, lanes.steps[lane], point)


@compiled
def _record_visits(lanes: LaneState, visits: np.ndarray, visit_count: int) -> int:
    """Append the step of each active lane that followed a fiber; return the new `visit_count`."""
    for lane in range(LANES):
        half, number = lanes.halves[lane], np.int32(lanes.vectors[FIBER_NUMBER, lane])
        visits[0, visit_count] = half >> 1
        visits[1, visit_count] = 3 * lanes.fiber_voxels[lane] + number - 1
        visit_count += (half >= 0) & (number > 0)
    return visit_count


@compiled
def _find_ended_lanes(stopping_map: FlatImage, lanes: LaneState, ended_lanes: np.ndarray) -> int:
    """Write the lanes whose half has ended to the start of `ended_lanes`; return their number."""
    for lane in range(LANES):
        lanes.tissues[lane] = stopping_map.values[np.uint32(lanes.tissue_voxels[lane])]
    for lane in range(LANES):
        lanes.has_ended[lane] = _update_termination(lanes, lane) & (lanes.halves[lane] >= 0)
    count = 0
    for lane in range(LANES):
        ended_lanes[np.uint32(count)] = lane
        count += lanes.has_ended[lane]
    return count


@compiled
def _update_termination(lanes: LaneState, lane: int) -> bool:
    """Count the step, and return whether the half ends. Reject a step from white matter to CSF."""
    tissue = lanes.tissues[lane]
    rejected = (tissue == TrackingTissue.CSF) & (lanes.gray_steps[lane] == 0)
    lanes.steps[lane] += 1 + rejected * MAX_STEPS
    lanes.gray_steps[lane] = (lanes.gray_steps[lane] + 1) * (tissue == TrackingTissue.GRAY)
    is_exhausted = (lanes.steps[lane] > MAX_STEPS) | (lanes.misses[lane] == MAX_MISSES)
    return (
        (tissue <= TrackingTissue.CSF) | (lanes.gray_steps[lane] == MAX_GRAY_STEPS) | is_exhausted
    )


@compiled
def _sample_fiber(
    lanes: LaneState, lane: int, heading: Vector, min_cosine: np.float32, bits: np.uint64
) -> tuple[Vector, Vector]:
    """Draw a fiber with a probability that depends on its fraction and its angle to `heading`.

    Returns its axis oriented along `heading`, and its scatter, quantized log weight and 1-based
    number. Without a candidate, they are `heading` and zeros.
    """
    selected, properties, total = heading, ORIGIN, ZERO
    for fiber in range(3):
        packed = _get_bits(lanes, fiber, lane)
        axis = _scale_vector(_draw_cube_point(packed, AXIS), ONE + ONE)
        alignment = max(abs(_dot(heading, axis)) - min_cosine, ZERO)
        weight = _extract_byte(packed, FRACTION) * alignment**3  # steep, for crossings
        total += weight
        is_selected = np.float32(total * _draw_uniform(bits, CHOICE + 8 * fiber) < weight)
        scatter = _extract_byte(packed, WIDTH) * QUANTIZATION_SCALE
        log_weight = np.float32(np.int16(packed >> np.uint64(LOG_WEIGHT)))
        selected = _blend(selected, axis, is_selected)
        properties = _blend(properties, (scatter, log_weight, np.float32(fiber + 1)), is_selected)
    return _scale_vector(selected, np.copysign(ONE, _dot(heading, selected))), properties


@compiled
def _get_flat_index(grid: FlatImage, point: Vector, jitter: Vector) -> np.uint32:
    """Return the flat index of the nearest voxel."""
    x, y, z = _add_scaled(_transform_point(grid.world_to_voxel, point), jitter, ONE)
    i, j, k = (
        _round_to_index(x, grid.shape[0]),
        _round_to_index(y, grid.shape[1]),
        _round_to_index(z, grid.shape[2]),
    )
    return np.uint32((i * grid.shape[1] + j) * grid.shape[2] + k)


@compiled
def _round_to_index(position: np.float32, size: int) -> np.int32:
    return np.int32(min(max(position + HALF, ZERO), np.float32(size - 1)))


@compiled
def _mix_bits(state: np.uint64) -> np.uint64:
    """Return the 64 random bits of one SplitMix64 step from `state`."""
    state += np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@compiled
def _get_bits(lanes: LaneState, row: int, lane: int) -> np.uint64:
    low, high = lanes.words[row, 0, lane], lanes.words[row, 1, lane]
    return np.uint64(low) | np.uint64(high) << np.uint64(32)


@compiled
def _set_bits(lanes: LaneState, row: int, lane: int, bits: np.uint64) -> None:
    lanes.words[row, 0, lane], lanes.words[row, 1, lane] = bits, bits >> np.uint64(32)


@compiled
def _extract_byte(bits: np.uint64, offset: int) -> np.float32:
    return np.float32(np.int32((bits >> np.uint64(offset)) & np.uint64(255)))


@compiled
def _draw_uniform(bits: np.uint64, offset: int) -> np.float32:
    return (_extract_byte(bits, offset) + HALF) / np.float32(256)


@compiled
def _draw_cube_point(bits: np.uint64, offset: int) -> Vector:
    """Return a point in the unit cube around 0, from three bytes."""
    x, y, z = (
        _draw_uniform(bits, offset),
        _draw_uniform(bits, offset + 8),
        _draw_uniform(bits, offset + 16),
    )
    return x - HALF, y - HALF, z - HALF


@compiled
def _transform_point(rows: Any, point: Vector) -> Vector:
    x, y, z = rows
    return _dot(x, point) + x[3], _dot(y, point) + y[3], _dot(z, point) + z[3]


@compiled
def _get_vector(table: np.ndarray, offset: int, lane: int) -> Vector:
    return table[offset, lane], table[offset + 1, lane], table[offset + 2, lane]


@compiled
def _set_vector(table: np.ndarray, offset: int, column: int, vector: Vector) -> None:
    table[offset, column], table[offset + 1, column], table[offset + 2, column] = vector


@compiled
def _add_scaled(a: Vector, b: Vector, factor: np.float32) -> Vector:
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


@compiled
def _blend(a: Vector, b: Vector, fraction: np.float32) -> Vector:
    return _add_scaled(_scale_vector(a, ONE - fraction), b, fraction)


@compiled
def _scale_vector(a: Vector, factor: np.float32) -> Vector:
    return factor * a[0], factor * a[1], factor * a[2]


@compiled
def _dot(a: Vector, b: Vector) -> np.float32:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
