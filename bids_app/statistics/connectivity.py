"""Edge features of FC and SC, and structure-function coupling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

MAX_CORRELATION = 1 - 1e-6  # keeps Fisher's z finite
MIN_SC_PREVALENCE = 0.5  # an SC edge that most scans lack is not tested
SC_UNIT_QUANTILE = 0.05  # of the nonzero weights: about one streamline
MIN_COUPLING_EDGES = 3  # two points always have a rank correlation of 1 or -1


@dataclass(frozen=True)
class EdgeFeatures:
    """`values` (scans, edges), and the two arrays of region indices (edges,) that they connect."""

    values: np.ndarray
    edges: tuple[np.ndarray, np.ndarray]


def extract_fc_edges(matrices: Sequence[np.ndarray]) -> EdgeFeatures:
    """Return Fisher's z of the upper triangle of each correlation matrix. NaN stays NaN.

    Parameters
    ----------
    matrices : sequence of ndarray of shape (regions, regions)
        Pearson's r of each scan.

    Returns
    -------
    EdgeFeatures
    """
    features = _stack_upper_triangles(matrices)
    np.clip(features.values, -MAX_CORRELATION, MAX_CORRELATION, out=features.values)
    np.arctanh(features.values, out=features.values)
    return features


def extract_sc_edges(matrices: Sequence[np.ndarray]) -> EdgeFeatures:
    """Return log(1 + count) of the edges that are nonzero in at least half of the scans.

    Weights below 1, such as densities, are first divided by a low quantile of the nonzero weights,
    because the logarithm would otherwise leave them unchanged.

    Parameters
    ----------
    matrices : sequence of ndarray of shape (regions, regions)
        Non-negative weights of each scan; NaN for a missing region.

    Returns
    -------
    EdgeFeatures
    """
    features = _stack_upper_triangles(matrices)
    values, nonzero_mask = features.values, features.values > 0
    unit = min(1, np.quantile(values[nonzero_mask], SC_UNIT_QUANTILE)) if nonzero_mask.any() else 1
    known_counts = np.maximum(np.isfinite(values).sum(axis=0), 1)
    edge_mask = nonzero_mask.sum(axis=0) >= MIN_SC_PREVALENCE * known_counts
    rows, columns = features.edges
    values = np.log1p(values.compress(edge_mask, axis=1) / unit)
    return EdgeFeatures(values, (rows[edge_mask], columns[edge_mask]))


def compute_coupling(fc: np.ndarray, sc: np.ndarray) -> np.ndarray:
    """Compute each region's structure-function coupling (Baum et al., 2020).

    Parameters
    ----------
    fc, sc : ndarray of shape (regions, regions)
        One scan's connectomes; NaN where a region is missing.

    Returns
    -------
    ndarray of shape (regions,)
        Spearman's correlation between a region's nonzero SC and its FC on those edges. NaN with
        fewer than `MIN_COUPLING_EDGES` such edges, or if either is constant.
    """
    edge_mask = (sc > 0) & np.isfinite(fc) & ~np.eye(len(fc), dtype=bool)
    edge_counts = edge_mask.sum(axis=1)
    ranks = stats.rankdata(np.where(edge_mask, np.stack([fc, sc]), np.inf), axis=2)
    fc_ranks, sc_ranks = (ranks - (edge_counts[:, None] + 1) / 2) * edge_mask
    norms = np.linalg.norm(fc_ranks, axis=1) * np.linalg.norm(sc_ranks, axis=1)
    norms[(edge_counts < MIN_COUPLING_EDGES) | (norms == 0)] = np.nan
    return np.sum(fc_ranks * sc_ranks, axis=1) / norms


def _stack_upper_triangles(matrices: Sequence[np.ndarray]) -> EdgeFeatures:
    rows, columns = np.triu_indices(len(matrices[0]), 1)
    values = np.empty((len(matrices), len(rows)), np.float32)
    for output, matrix in zip(values, matrices, strict=True):
        output[:] = matrix[rows, columns]
    return EdgeFeatures(values, (rows, columns))
