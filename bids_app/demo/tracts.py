"""Tract centerlines: minimum-cost paths through white matter between pairs of regions."""

from functools import cache
from itertools import product

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from bids_app.demo.people import get_tract_endpoints
from bids_app.demo.phantom import build_phantom

STRIDE = 2  # subsampling of the path search grid
MIN_CONDUCTANCE = 0.01  # inverse cost outside white matter; it is 1 in deep white matter
POINT_COUNT = 40


@cache
def compute_tract_centerlines() -> np.ndarray:
    """Return each tract's centerline in the template, as (tracts, points, 3) in mm."""
    phantom, subsampling = build_phantom(), (slice(None, None, STRIDE),) * 3
    white = ndimage.gaussian_filter(phantom.white.data, 1.5)[subsampling]
    brain_mask = (phantom.white.data + phantom.gray.data)[subsampling] > 0.5
    voxels, labels = np.argwhere(brain_mask), phantom.labels.data[subsampling][brain_mask]
    graph = _build_adjacency(brain_mask, 1 / (MIN_CONDUCTANCE + white[brain_mask] ** 4))

    def find_central_voxel(region_index: int) -> int:
        members = np.flatnonzero(labels == region_index + 1)
        return members[np.linalg.norm(voxels[members] - voxels[members].mean(0), axis=1).argmin()]

    paths = []
    for start, end in get_tract_endpoints():
        source, path = find_central_voxel(start), [find_central_voxel(end)]
        _, predecessors = dijkstra(graph, indices=source, return_predecessors=True)
        while predecessors[path[-1]] >= 0:
            path.append(predecessors[path[-1]])
        paths.append(_smooth_path(STRIDE * voxels[path[::-1]]))
    return apply_affine(phantom.white.voxel_to_world, np.array(paths))


def _build_adjacency(brain_mask: np.ndarray, cost: np.ndarray) -> csr_array:
    """Return the weighted 26-neighborhood graph of `brain_mask`, which must avoid the border."""
    voxels = np.argwhere(brain_mask)
    node_indices = np.full(brain_mask.shape, -1)
    node_indices[brain_mask] = np.arange(len(voxels))
    steps = np.array([step for step in product((-1, 0, 1), repeat=3) if any(step)])
    neighbors = node_indices[tuple(np.moveaxis(voxels[:, None] + steps, 2, 0))]
    start, step = np.nonzero(neighbors >= 0)
    end = neighbors[start, step]
    weights = np.linalg.norm(steps, axis=1)[step] * (cost[start] + cost[end])
    return csr_array((weights, (start, end)))


def _smooth_path(path: np.ndarray) -> np.ndarray:
    positions = np.linspace(0, len(path) - 1, POINT_COUNT)
    dense = np.column_stack([np.interp(positions, np.arange(len(path)), axis) for axis in path.T])
    return ndimage.gaussian_filter1d(dense, 1.2 * POINT_COUNT / len(path), axis=0, mode="nearest")
