"""Detection and correction of uint16 intensities that a converter stored as int16."""

import numpy as np

INT16_RANGE = 2**16
# Full-range uniform noise has 4 wraps for each zero crossing, and smooth phase has 1.
MIN_WRAPS_PER_ZERO_CROSSING = 8


def correct_int16_overflow(volume: np.ndarray, slope: float = 1.0) -> bool:
    """Restore, in place, intensities above 32767 that wrapped to negative values.

    Signed data change sign by passing through zero, so adjacent voxels of opposite sign have
    similar values. Overflowed data change sign by a jump across most of the int16 range.

    Parameters
    ----------
    volume : ndarray of float, shape (x, y, z)
        Stored values multiplied by `slope`.
    slope : float
        The NIfTI `scl_slope`.

    Returns
    -------
    bool
        Whether `volume` had overflowed and was modified.
    """
    minimum, maximum = round(float(volume.min()) / slope), round(float(volume.max()) / slope)
    limit = INT16_RANGE // 2
    if minimum < -limit or maximum >= limit or maximum - minimum <= limit:
        return False
    stored = np.rint(volume / slope)
    # Zero (masked), -1 (saturated) and -32768 (a fill value) are no evidence either way.
    stored[np.isin(stored, (-1, -limit))] = 0
    jumps = np.concatenate([_compute_sign_change_jumps(stored, axis) for axis in range(3)])
    wrap_count, zero_crossing_count = (jumps > limit).sum(), (jumps < limit / 2).sum()
    if wrap_count <= MIN_WRAPS_PER_ZERO_CROSSING * zero_crossing_count:
        return False
    volume[volume < 0] += INT16_RANGE * slope
    return True


def _compute_sign_change_jumps(values: np.ndarray, axis: int) -> np.ndarray:
    """Return the absolute difference of each pair of neighbors on `axis` with opposite signs."""
    values = np.moveaxis(values, axis, 0)
    changes_sign = values[1:] * values[:-1] < 0
    return np.abs(values[1:][changes_sign] - values[:-1][changes_sign])
