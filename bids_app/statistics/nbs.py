"""The threshold-free network-based statistic (Baggio et al., 2018).

An edge's score is the sum, over thresholds h up to its statistic, of `size(h) ** E * h ** H * dh`,
where `size(h)` is the number of edges in its connected component at threshold h. Positive and
negative edges form separate components.
"""

from collections.abc import Sequence

import numpy as np
from numba import njit

# Pairs (E, H). The first is in the range recommended by Baggio et al., for widespread effects.
# In real FC, differences in mean FC between scans shift all edges together, which produces large
# components under the null hypothesis. The second pair suits subnetworks: its h is the height of
# the threshold above the mean statistic, for edges with the sign of that mean.
EXPONENTS = ((0.75, 3.0), (1.5, 12.0))
# Their fractions of the significance level. A widespread effect also shows in the network means.
SCORE_WEIGHTS = (0.2, 0.8)
THRESHOLD_STEP = 0.1


def enhance_edges(
    statistics: np.ndarray,
    edges: tuple[np.ndarray, np.ndarray],
    exponents: Sequence[tuple[float, float]] = EXPONENTS,
) -> np.ndarray:
    """Compute the non-negative TFNBS scores of each edge.

    Parameters
    ----------
    statistics : ndarray of shape (edges,)
        Finite z statistics.
    edges : tuple of two ndarrays of shape (edges,)
        Indices of the two regions of each edge.
    exponents : sequence of (float, float)
        Pairs of E and H. For those after the first, h is measured from the mean statistic.

    Returns
    -------
    ndarray of shape (len(exponents), edges)
    """
    endpoints = _stack_endpoints(statistics, edges)
    region_count = int(endpoints.max()) + 1
    levels, sizes = _measure_components(statistics, endpoints, region_count)
    weights = _weight_thresholds(statistics, len(sizes), exponents)[..., None]
    node_scores = weights * [sizes**extent for extent, _ in exponents]
    return np.cumsum(node_scores, axis=1)[:, levels, (statistics < 0).astype(int), endpoints[:, 0]]


def compute_maximum_scores(
    statistics: np.ndarray, edges: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Return the maximum of `enhance_edges` for each row of `statistics`: (exponents, rows).

    The score of a node's strongest edge is the node's sum over all thresholds.
    """
    endpoints = _stack_endpoints(statistics, edges)
    region_count = int(endpoints.max()) + 1
    size_weights = [np.arange(len(endpoints) + 1) ** extent for extent, _ in EXPONENTS]
    maxima = np.empty((len(EXPONENTS), len(statistics)))
    for row, values in enumerate(statistics):
        _, sizes = _measure_components(values, endpoints, region_count)
        for index, weights in enumerate(_weight_thresholds(values, len(sizes), EXPONENTS)):
            maxima[index, row] = np.einsum("ts,tsr->sr", weights, size_weights[index][sizes]).max()
    return maxima


def _weight_thresholds(
    statistics: np.ndarray, threshold_count: int, exponents: Sequence[tuple[float, float]]
) -> np.ndarray:
    """Return `h ** H * dh`, of shape (exponents, thresholds, signs), the positive sign first."""
    offsets = np.zeros((len(exponents), 1, 2))
    offsets[1:] = np.maximum(statistics.mean() * np.array([1, -1]), 0)
    heights = np.maximum(THRESHOLD_STEP * np.arange(threshold_count)[:, None] - offsets, 0)
    return THRESHOLD_STEP * heights ** np.array(exponents)[:, 1, None, None]


def _stack_endpoints(statistics: np.ndarray, edges: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Validate the inputs of the kernel, which does not check bounds."""
    endpoints = np.column_stack(edges)
    if len(endpoints) != statistics.shape[-1] or endpoints.min() < 0:
        raise ValueError(f"Expected {statistics.shape[-1]} pairs of non-negative region indices.")
    if not np.isfinite(statistics).all():
        raise ValueError("statistics contains values that are not finite.")
    return np.ascontiguousarray(endpoints, np.uint32)


def _measure_components(
    statistics: np.ndarray, endpoints: np.ndarray, region_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each edge's threshold index, and the component sizes (thresholds, signs, regions)."""
    levels = (np.abs(statistics) * np.float32(1 / THRESHOLD_STEP)).astype(np.uint32)
    component_sizes = np.zeros((levels.max() + 1, 2 * region_count), np.int64)
    _merge_components(
        levels,
        statistics < 0,
        endpoints,
        component_sizes,
        np.zeros(len(component_sizes) + 1, np.uint32),
        np.empty_like(endpoints),
        np.arange(2 * region_count, dtype=np.uint32),
        np.zeros(2 * region_count, np.int64),
    )
    return levels, component_sizes.reshape(-1, 2, region_count)


@njit(cache=True)
def _find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@njit(cache=True, nogil=True, error_model="numpy")
def _merge_components(
    levels: np.ndarray,
    negative_mask: np.ndarray,
    endpoints: np.ndarray,
    component_sizes: np.ndarray,
    level_starts: np.ndarray,
    nodes: np.ndarray,
    parents: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Fill `component_sizes` (thresholds, nodes). The later arguments are work arrays.

    Edges are added to a union-find forest from the highest threshold down. Negative edges connect
    a second copy of the regions, so there are twice as many nodes as regions.
    """
    level_count, node_count = component_sizes.shape
    for level in levels:  # counting sort by level
        level_starts[level] += 1
    for level in range(level_count):
        level_starts[level + 1] += level_starts[level]
    for edge in range(len(levels)):
        level_starts[levels[edge]] -= 1
        position, offset = level_starts[levels[edge]], node_count // 2 * negative_mask[edge]
        nodes[position, 0] = endpoints[edge, 0] + offset
        nodes[position, 1] = endpoints[edge, 1] + offset

    for level in range(level_count - 1, 0, -1):
        for position in range(level_starts[level], level_starts[level + 1]):
            first, second = parents[nodes[position, 0]], parents[nodes[position, 1]]
            if first != second or parents[first] != first:
                first, second = _find_root(parents, first), _find_root(parents, second)
            if first != second:
                if sizes[first] < sizes[second]:
                    first, second = second, first
                parents[second] = first
                sizes[first] += sizes[second]
            sizes[first] += 1
        for node in range(node_count):
            parents[node] = _find_root(parents, parents[node])
            component_sizes[level, node] = sizes[parents[node]]
