"""Regional homogeneity (ReHo; Zang et al., 2004), as AFNI's 3dReHo defines it."""

from itertools import product

import numpy as np
from scipy import sparse

from bids_app.functional.time_series import BLOCK_VALUES

NEIGHBOR_OFFSETS = np.array(list(product((-1, 0, 1), repeat=3)))
BLOCK_VOLUMES = 32  # the ranks of three adjacent slices then stay in the processor's cache


def compute_reho(time_series: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    """Compute Kendall's coefficient of concordance W in each voxel's 3 x 3 x 3 neighborhood.

    For m voxels with centered ranks r, W = sum_t (sum_v r)^2 / (m sum_v sum_t r^2). The
    denominator includes the correction for ties.

    Parameters
    ----------
    time_series : ndarray of shape (volumes, voxels)
        Denoised and unsmoothed, without censored volumes.
    voxels : ndarray of int, shape (voxels, 3)
        Grid indices. A neighborhood includes only these voxels.

    Returns
    -------
    ndarray of shape (voxels,)
        From 0 to 1. Independent time series give about 1 / m.

    Examples
    --------
    >>> time_series = np.array([[1.0, 10.0], [3.0, 30.0], [2.0, 11.0]])
    >>> compute_reho(time_series, np.array([[0, 0, 0], [1, 1, 1]]))
    array([1., 1.])
    """
    adjacency = _build_adjacency(voxels)
    ranks = np.empty(time_series.shape[::-1], np.int16)
    block_size = 1 + BLOCK_VALUES // len(time_series)
    for start in range(0, len(voxels), block_size):
        block = slice(start, start + block_size)
        ranks[block] = _compute_centered_ranks(time_series[:, block].T.copy())
    concordance, rank_squares = np.zeros((2, len(voxels)))
    for start in range(0, len(time_series), BLOCK_VOLUMES):
        block_ranks = ranks[:, start : start + BLOCK_VOLUMES].astype(np.float32)
        rank_sums = adjacency @ block_ranks
        concordance += np.einsum("vt,vt->v", rank_sums, rank_sums)
        rank_squares += np.einsum("vt,vt->v", block_ranks, block_ranks)
    return concordance / (adjacency.sum(1) * (adjacency @ rank_squares))


def _build_adjacency(voxels: np.ndarray) -> sparse.csr_array:
    """Return the (voxels, voxels) matrix that is 1 for each voxel and its neighbors."""
    padded = voxels - voxels.min(0) + 1
    shape = padded.max(0) + 2
    strides = np.array([shape[1] * shape[2], shape[2], 1])
    index_grid = np.full(shape.prod(), -1, np.int32)
    index_grid[padded @ strides] = np.arange(len(voxels))
    neighbors = index_grid[(padded @ strides)[:, None] + NEIGHBOR_OFFSETS @ strides]
    columns = neighbors[neighbors >= 0]
    row_starts = np.r_[0, (neighbors >= 0).sum(1).cumsum()]
    return sparse.csr_array((np.ones(len(columns), np.float32), columns, row_starts))


def _compute_centered_ranks(rows: np.ndarray) -> np.ndarray:
    """Return twice the deviation of each rank from its row's mean, which is an integer."""
    length = rows.shape[1]
    ranks = np.empty(rows.shape, np.int16)
    np.put_along_axis(ranks, rows.argsort(), np.arange(1 - length, length, 2, dtype=np.int16), -1)
    ordered = np.sort(rows)
    for index in np.flatnonzero((ordered[:, 1:] == ordered[:, :-1]).any(1)):  # ties are rare
        lower_count = ordered[index].searchsorted(rows[index], "left")
        ranks[index] = lower_count + ordered[index].searchsorted(rows[index], "right") - length
    return ranks
