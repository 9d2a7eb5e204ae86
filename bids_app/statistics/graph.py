"""Graph measures of FC or SC (Rubinov and Sporns, 2010, 2011).

Strength, modularity, participation and system segregation (Chan et al., 2014) use all weights.
Clustering, efficiency, path length and betweenness use binary graphs of the strongest positive
edges, and are averaged over densities.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from bids_app.statistics.modularity import find_modules
from bids_app.statistics.paths import compute_betweenness, count_distances, pack_adjacency

DENSITIES = (0.05, 0.10, 0.15, 0.20)
MIN_REGION_COUNT = 3  # betweenness needs a region between two others
REGIONAL_MEASURES = (
    "strength_positive",
    "strength_negative",
    "participation",
    "clustering",
    "local_efficiency",
    "betweenness",
)
GLOBAL_MEASURES = ("modularity", "system_segregation", "global_efficiency", "path_length")


@dataclass(frozen=True)
class GraphMeasures:
    """Arrays of shape (scans, regions) in `regional`, and of shape (scans,) in `whole_brain`.

    `regional` has `REGIONAL_MEASURES`. `whole_brain` has `GLOBAL_MEASURES` and the mean over
    regions of each regional measure. Missing regions, and undefined measures, are NaN.
    """

    regional: dict[str, np.ndarray]
    whole_brain: dict[str, np.ndarray]


def compute_graph_measures(
    matrices: Sequence[np.ndarray],
    networks: pd.Series | None = None,
    densities: Sequence[float] = DENSITIES,
    thread_count: int = 1,
) -> GraphMeasures:
    """Compute every graph measure of each scan.

    Parameters
    ----------
    matrices : sequence of ndarray of shape (regions, regions)
        Symmetric weights; the diagonal is ignored. A region with no finite edge is left out of
        that scan's graph, and any other NaN is an absent edge.
    networks : Series of shape (regions,), optional
        From `assign_networks`, for participation and system segregation. Unless every region has
        a network and there are at least two, each scan's own modules are used.
    densities : sequence of float
        Fractions of the region pairs that are edges of the binary graphs.
    thread_count : int
        Number of scans processed at once.

    Returns
    -------
    GraphMeasures
        Betweenness is the fraction of shortest paths between other regions. Path length is the
        mean over connected pairs.
    """
    partition = None
    if networks is not None and networks.notna().all() and networks.nunique() > 1:
        partition = pd.factorize(networks)[0]
    results = Parallel(thread_count, prefer="threads")(
        delayed(_measure_scan)(matrix, partition, densities) for matrix in matrices
    )
    regional, whole_brain = (np.stack(values, axis=1) for values in zip(*results, strict=True))
    return GraphMeasures(
        dict(zip(REGIONAL_MEASURES, regional, strict=True)),
        dict(zip(GLOBAL_MEASURES + REGIONAL_MEASURES, whole_brain, strict=True)),
    )


def _measure_scan(
    matrix: np.ndarray, partition: np.ndarray | None, densities: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the regional measures (measures, regions) and the whole-brain measures."""
    finite_mask = np.isfinite(matrix) & ~np.eye(len(matrix), dtype=bool)
    region_mask = finite_mask.any(axis=1)
    regional = np.full((len(REGIONAL_MEASURES), len(matrix)), np.nan)
    if region_mask.sum() < MIN_REGION_COUNT:
        return regional, np.full(len(GLOBAL_MEASURES + REGIONAL_MEASURES), np.nan)
    weights = np.where(finite_mask, matrix, 0)[region_mask].compress(region_mask, axis=1)
    weights = (weights + weights.T).astype(float) / 2  # rounding can leave a matrix asymmetric

    modules, modularity = find_modules(weights)
    modules = modules if partition is None else partition[region_mask]
    positive = np.maximum(weights, 0)
    participation, segregation = _measure_partition(positive, modules)
    binary_measures = [_measure_binary_graph(graph) for graph in _threshold(weights, densities)]
    nodal, (efficiency, path_length) = (
        np.mean(values, axis=0) for values in zip(*binary_measures, strict=True)
    )
    strengths = positive.sum(axis=0), (positive - weights).sum(axis=0)
    regional[:, region_mask] = np.vstack([*strengths, participation, nodal])
    means = regional[:, region_mask].mean(axis=1)
    return regional, np.array([modularity, segregation, efficiency, path_length, *means])


def _measure_partition(positive: np.ndarray, modules: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the participation coefficients and the system segregation of positive weights."""
    membership = np.arange(modules.max() + 1)[:, None] == modules
    module_strengths, strength = membership @ positive, positive.sum(axis=0)
    within_sum = module_strengths[modules, np.arange(len(modules))].sum()
    within_count = np.sum(np.bincount(modules) ** 2) - len(modules)
    between_count = len(modules) * (len(modules) - 1) - within_count
    with np.errstate(divide="ignore", invalid="ignore"):
        participation = np.nan_to_num(1 - np.sum((module_strengths / strength) ** 2, axis=0))
        between_mean = (strength.sum() - within_sum) / between_count
        segregation = 1 - between_mean / (within_sum / within_count)
    return participation, segregation if np.isfinite(segregation) else np.nan


def _threshold(weights: np.ndarray, densities: Sequence[float]) -> list[np.ndarray]:
    """Return an adjacency matrix for each density. All edges tied at a threshold are kept."""
    ordered = np.sort(weights[np.tri(len(weights), k=-1, dtype=bool)])
    edge_counts = [max(1, int(density * len(ordered) + 0.5)) for density in densities]
    return [(weights >= ordered[-edge_count]) & (weights > 0) for edge_count in edge_counts]


def _measure_binary_graph(adjacency: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return clustering, local efficiency and betweenness; and efficiency and path length."""
    node_count = len(adjacency)
    # The subgraphs are each node's neighborhood, then the whole graph.
    subgraphs = pack_adjacency(np.concatenate([adjacency, np.ones((1, node_count), bool)]))
    neighbors, sizes = subgraphs[:-1], np.bitwise_count(subgraphs).sum(axis=1, dtype=int)
    betweenness = compute_betweenness(neighbors) / ((node_count - 1) * (node_count - 2))
    counts = count_distances(neighbors, subgraphs)
    distances, pair_counts = np.arange(1, counts.shape[1] + 1), np.maximum(sizes * (sizes - 1), 1)
    densities, efficiencies = counts[:, 0] / pair_counts, counts @ (1 / distances) / pair_counts
    path_length = counts[-1] @ distances / counts[-1].sum() if counts.any() else np.nan
    nodal = np.array([densities[:-1], efficiencies[:-1], betweenness])
    return nodal, np.array([efficiencies[-1], path_length])
