"""The factor by which a field must be multiplied to undistort an image.

Wrong units, a wrong readout time and a wrong phase-encoding sign all change that one factor.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

# Parallel imaging factors left in or out of the readout time, and rad/s confused with Hz.
COMMON_FACTORS = (1, 2, 1 / 2, 3, 1 / 3, math.tau, 1 / math.tau)
MAX_ROUNDING_RATIO = 1.45  # an estimate within this ratio of a common factor is rounded to it
STEP_RANGE_MM = (3.0, 8.0)  # search step: about one to two voxels
MAX_DISPLACEMENT_MM = 40.0
# Ratios of similarity: of a factor over 1, of a factor over 0, and of 0 over 1.
MIN_GAIN_OVER_NOMINAL, MIN_GAIN_OVER_UNCORRECTED, MIN_GAIN_TO_REJECT = 1.015, 1.01, 1.03


def estimate_field_scale(
    compute_similarity: Callable[[float], float],
    displacement_mm: float,
    *,
    is_signed: bool = True,
    extra_factors: Sequence[float] = (),
) -> float:
    """Return the factor of a field that best aligns an image with an undistorted one.

    Parameters
    ----------
    compute_similarity : callable
        Maps a factor to the positive similarity of the two images after correction.
    displacement_mm : float
        The largest displacement that the field causes at a factor of 1.
    is_signed : bool
        If False, -1 is as plausible as 1.
    extra_factors : sequence of float
        Positive factors that the metadata suggest, in addition to `COMMON_FACTORS`. Any gain in
        similarity is enough to accept one.

    Returns
    -------
    float
        1 (or -1, if not `is_signed`) unless another factor is clearly better. 0 means that the
        image is best left uncorrected.
    """
    if displacement_mm == 0:
        return 1.0
    similarity = cache(compute_similarity)
    peak = _find_peak(similarity, displacement_mm)
    nominal = 1.0 if is_signed else math.copysign(1, peak)
    factor = math.copysign(_round_factor(abs(peak), [*extra_factors, *COMMON_FACTORS]), peak)
    min_gain = 1 if abs(factor) in extra_factors else MIN_GAIN_OVER_NOMINAL
    threshold = max(min_gain * similarity(nominal), MIN_GAIN_OVER_UNCORRECTED * similarity(0))
    if similarity(factor) > threshold:
        return factor
    return 0.0 if similarity(0) > MIN_GAIN_TO_REJECT * similarity(nominal) else nominal


def _find_peak(similarity: Callable[[float], float], displacement_mm: float) -> float:
    """Search in equal steps, then interpolate a parabola, because the maximum is flat."""
    min_step_mm, max_step_mm = STEP_RANGE_MM
    step = min(max(displacement_mm, min_step_mm), max_step_mm) / displacement_mm
    index = 1
    while True:
        before, center, after = (similarity((index + offset) * step) for offset in (-1, 0, 1))
        if center >= max(before, after):
            curvature = min(before - 2 * center + after, -1e-12)
            return (index + (before - after) / (2 * curvature)) * step
        if abs(index * step * displacement_mm) > MAX_DISPLACEMENT_MM:
            return index * step
        index += 1 if after > before else -1


def _round_factor(estimate: float, factors: Sequence[float]) -> float:
    ratios = {factor: max(estimate / factor, factor / (estimate or 1e-12)) for factor in factors}
    nearest = min(ratios, key=ratios.__getitem__)
    return nearest if ratios[nearest] < MAX_ROUNDING_RATIO else estimate
