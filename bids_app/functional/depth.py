"""Functional depth of (times, curves) arrays, with the definitions of scikit-fda."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from math import comb

import numpy as np
from scipy.integrate import simpson

from bids_app.functional.time_series import BLOCK_VALUES

TIE_TOLERANCE = 1e-12  # exceeds the rounding error of summation in another order
OUTLIER_DISTANCE_RATIO = 4.0  # times the median distance; artifact-free voxels rarely exceed it


def compute_modified_band_depth(curves: np.ndarray) -> np.ndarray:
    """Return the fraction of time that each curve lies within a pair, averaged over all pairs."""
    count = curves.shape[1]

    def compute_pointwise(below: np.ndarray, above: np.ndarray) -> np.ndarray:
        return 1 - (below * (below - 1.0) + above * (above - 1.0)) / (count * (count - 1))

    return _integrate_ranks(curves, compute_pointwise)


def compute_fraiman_muniz_depth(curves: np.ndarray) -> np.ndarray:
    """Return the time average of 1 - |F - 0.5|, where F is the empirical CDF at each curve."""
    return _integrate_ranks(curves, lambda _, above: 1 - np.abs(above / curves.shape[1] - 0.5))


def compute_projection_depth(curves: np.ndarray) -> np.ndarray:
    """Return the time average of 1 / (1 + distance from the median, in units of the MAD)."""
    distances = np.abs(curves - np.median(curves, axis=1, keepdims=True))
    scale = np.median(distances, axis=1, keepdims=True) + np.finfo(np.float32).tiny
    return _compute_simpson_weights(len(curves)) @ (scale / (scale + distances))


def compute_distance_depth(curves: np.ndarray) -> np.ndarray:
    """Return 1 / (1 + the L2 distance from the mean curve), with time running from 0 to 1."""
    squares = (curves - curves.mean(1, keepdims=True, dtype=float)) ** 2
    return 1 / (1 + np.sqrt(_compute_simpson_weights(len(curves)) @ squares))


def compute_band_depth(curves: np.ndarray) -> np.ndarray:
    """Return the fraction of the pairs of curves that enclose each curve at all times."""
    rows = np.ascontiguousarray(curves.T)
    return np.array([_count_enclosing_bands(curve, rows) for curve in rows]) / comb(len(rows), 2)


DEPTH_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "modified-band": compute_modified_band_depth,
    "band": compute_band_depth,
    "fraiman-muniz": compute_fraiman_muniz_depth,
    "projection": compute_projection_depth,
    "distance": compute_distance_depth,
}


def compute_depth(curves: np.ndarray, measure: str = "modified-band") -> np.ndarray:
    """Compute the centrality of each curve in a sample of curves.

    Parameters
    ----------
    curves : ndarray of shape (times, curves)
    measure : str
        A key of `DEPTH_FUNCTIONS`.

    Returns
    -------
    ndarray of shape (curves,)
        Higher values are more central.

    Examples
    --------
    >>> curves = np.tile([0.0, 1.0, 5.0], (10, 1))
    >>> compute_depth(curves).round(2).tolist()
    [0.67, 1.0, 0.67]
    """
    return DEPTH_FUNCTIONS[measure](curves) if curves.shape[1] > 1 else np.ones(1)


def compute_trimming_weights(depth: np.ndarray, trim: float) -> np.ndarray:
    """Return the weights of a mean that excludes the fraction `trim` of lowest `depth`.

    Curves that are tied at the cutoff get equal weights, so their order does not matter.
    """
    dropped_count = int(len(depth) * trim)
    margin = depth - np.partition(depth, dropped_count)[dropped_count]
    is_deeper, is_tied = margin > TIE_TOLERANCE, np.abs(margin) <= TIE_TOLERANCE
    retained_count = len(depth) - dropped_count
    tied_weight = (retained_count - is_deeper.sum()) / is_tied.sum()
    return (is_deeper + is_tied * tied_weight) / retained_count


def compute_voxel_weights(curves: np.ndarray, depth: np.ndarray, trim: float | None) -> np.ndarray:
    """Compute the weights of the depth-trimmed mean.

    Parameters
    ----------
    curves : ndarray of shape (times, curves)
    depth : ndarray of shape (curves,)
    trim : float or None
        Fraction of the curves with the lowest depth to exclude. None excludes only outliers: curves
        whose RMS distance from the mean of the deepest half exceeds `OUTLIER_DISTANCE_RATIO` times
        the median distance.

    Returns
    -------
    ndarray of shape (curves,)
        Weights that sum to 1.
    """
    if trim is not None:
        return compute_trimming_weights(depth, trim)
    central_curve = curves @ compute_trimming_weights(depth, 0.5).astype(curves.dtype)
    distances = np.linalg.norm(curves - central_curve[:, None], axis=0)
    inlier_mask = distances <= OUTLIER_DISTANCE_RATIO * np.median(distances)
    return inlier_mask / inlier_mask.sum()


@cache
def _compute_simpson_weights(time_count: int) -> np.ndarray:
    return simpson(np.eye(time_count)) / (time_count - 1)


def _integrate_ranks(
    curves: np.ndarray, compute_pointwise: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Average over time a function of the counts of values strictly below and above a curve."""
    time_count, curve_count = curves.shape
    by_rank = compute_pointwise(np.arange(curve_count), np.arange(curve_count)[::-1])
    depth, block_length = np.zeros(curve_count), max(1, BLOCK_VALUES // 4 // curve_count)
    for start in range(0, time_count, block_length):
        weights = _compute_simpson_weights(time_count)[start : start + block_length]
        values, curve_indices = _sort_rows(curves[start : start + block_length])
        terms = np.outer(weights, by_rank).ravel()
        indices, first, last = _find_ties(values)
        below, above = first % curve_count, ~last % curve_count
        terms[indices] = weights[indices // curve_count] * compute_pointwise(below, above)
        depth += np.bincount(curve_indices.ravel(), terms, curve_count)
    return depth


def _sort_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort each row as float32; return order-preserving integer keys and the column indices.

    Sorting value and column packed into one integer is several times faster than `argsort`.
    """
    bits = (rows.astype(np.float32, copy=False) + np.float32(0)).view(np.int32)  # -0 becomes 0
    bits ^= (bits >> 31) & 0x7FFFFFFF  # reverse the order of negative numbers
    packed = bits.astype(np.int64, order="C")
    packed <<= 32
    packed |= np.arange(rows.shape[1])
    packed.sort()
    return packed >> 32, packed & 0xFFFFFFFF


def _find_ties(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the flat indices of ties in sorted `rows`, and the first and last of each group."""
    repeats = np.flatnonzero(rows.ravel()[1:] == rows.ravel()[:-1]) + 1
    repeats = repeats[repeats % rows.shape[1] > 0]
    firsts = repeats[np.diff(repeats, prepend=-1) > 1] - 1
    lasts = repeats[np.diff(repeats, append=rows.size + 1) > 1]
    indices = np.concatenate([firsts, repeats])
    group = np.searchsorted(lasts, indices)
    return indices, firsts[group], lasts[group]


def _count_enclosing_bands(curve: np.ndarray, rows: np.ndarray) -> int:
    """Count the pairs of (curves, times) that are never on the same side of `curve`."""
    above, below = rows > curve, rows < curve
    touching = ~(above | below).all(1)
    # Without ties, a pair encloses the curve if one is above exactly when the other is below.
    patterns = Counter(map(bytes, np.packbits(above[~touching], axis=1)))
    complements = map(bytes, np.packbits(below[~touching], axis=1))
    complement_count = sum(patterns[pattern] for pattern in complements)
    sides = np.packbits(np.hstack([above, below]), axis=1)
    is_enclosing = (sides[touching, None] & sides).max(2) == 0
    return (
        complement_count // 2
        + is_enclosing[:, ~touching].sum()
        + np.triu(is_enclosing[:, touching], 1).sum()
    )
