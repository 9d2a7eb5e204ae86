"""Structural connectivity from streamline endpoints."""

import numpy as np

from bids_app.diffusion.propagation import STEP_MM
from bids_app.diffusion.tracking import Streamlines
from bids_app.imaging.volume import Volume

SEARCH_RADIUS_MM = 4  # of the endpoint search; anisotropy decreases before the cortex is reached
DISTANCE_QUANTUM_MM2 = 1 / 16  # squared distances are integer multiples of this


class ConnectomeAccumulator:
    """Running totals of the streamlines between each pair of regions.

    All matrices are symmetric, with a zero diagonal.

    Parameters
    ----------
    regions : Volume
        Label image, in the world space of the streamlines.
    indices : ndarray of shape (regions,)
        Label values, in the order of the matrices' rows.
    """

    def __init__(self, regions: Volume, indices: np.ndarray) -> None:
        node_by_label = np.zeros(int(max(regions.data.max(), indices.max())) + 1, np.int32)
        node_by_label[indices] = np.arange(len(indices)) + 1
        self._nodes = regions.with_data(node_by_label[regions.data.astype(np.int32)])
        self._size = len(indices) + 1
        self._dilated_nodes = _dilate_labels(self._nodes)
        self._world_to_voxel = np.linalg.inv(regions.voxel_to_world).astype(np.float32)
        self._voxel_counts = np.bincount(self._nodes.data.ravel(), minlength=self._size)[1:]
        self._counts = np.zeros(self._size**2, np.int64)
        self._steps = np.zeros(self._size**2, np.int64)
        self._weights = np.zeros(self._size**2)
        self._fa = np.zeros(self._size**2)

    def add_streamlines(self, streamlines: Streamlines) -> None:
        """Count each streamline for the regions at its two ends."""
        pairs = self.assign_nodes(streamlines.ends) @ [self._size, 1]
        np.add.at(self._counts, pairs, 1)
        np.add.at(self._steps, pairs, streamlines.steps)
        np.add.at(self._weights, pairs, streamlines.weights)
        np.add.at(self._fa, pairs, streamlines.mean_fa)

    def assign_nodes(self, points: np.ndarray) -> np.ndarray:
        """Return the 1-based index of the region at (..., 3) world `points`, or 0 for none."""
        voxels = (
            self._world_to_voxel[:3, :3] @ points.reshape(-1, 3).T + self._world_to_voxel[:3, 3:]
        )
        flat = np.ravel_multi_index(
            np.rint(voxels).astype(int), self._dilated_nodes.shape, mode="clip"
        )
        return self._dilated_nodes.take(flat).reshape(points.shape[:-1])

    def compute_coverage(self, fov_mask: np.ndarray) -> np.ndarray:
        """Return the fraction of each region's voxels in `fov_mask`; NaN for an empty region."""
        covered_counts = np.bincount(self._nodes.data[fov_mask > 0], minlength=self._size)[1:]
        return covered_counts / np.where(self._voxel_counts > 0, self._voxel_counts, np.nan)

    @property
    def counts(self) -> np.ndarray:
        """The number of streamlines between each pair of regions."""
        return self._symmetrize_totals(self._counts)

    @property
    def density(self) -> np.ndarray:
        """The count divided by the mean volume of the two regions, in streamlines per mm³."""
        volumes = self._voxel_counts * abs(np.linalg.det(self._nodes.voxel_to_world))
        return self.counts / np.maximum((volumes[:, None] + volumes) / 2, 1e-6)

    @property
    def mean_length(self) -> np.ndarray:
        """The mean length in mm, or 0 where no streamline joins a pair."""
        return self._symmetrize_totals(self._steps) * STEP_MM / np.maximum(self.counts, 1)

    @property
    def weights(self) -> np.ndarray:
        """The sum of the streamlines' weights."""
        return self._symmetrize_totals(self._weights)

    @property
    def mean_fa(self) -> np.ndarray:
        """The mean over streamlines of their mean FA, or 0 where no streamline joins a pair."""
        return self._symmetrize_totals(self._fa) / np.maximum(self.counts, 1)

    @property
    def repeatability(self) -> float:
        """The expected correlation of `log(1 + count)` between two random seeds.

        It is extrapolated from a random split of the streamlines into halves. On real scans,
        doubling the number of streamlines divides 1 - r by the square root of two.
        """
        counts = self.counts[np.triu_indices(self._size - 1, 1)]
        half = np.random.default_rng(0).binomial(counts, 0.5)
        halves = np.log1p([half, counts - half])
        if len(counts) < 3 or not halves.std(axis=1).all():
            return np.nan
        return float(1 - (1 - np.corrcoef(halves)[0, 1]) / np.sqrt(2))

    def _symmetrize_totals(self, totals: np.ndarray) -> np.ndarray:
        directed = totals.reshape(self._size, self._size)[1:, 1:]
        return (directed + directed.T) * ~np.eye(len(directed), dtype=bool)


def _dilate_labels(nodes: Volume) -> np.ndarray:
    """Assign each voxel the nearest label within `SEARCH_RADIUS_MM`.

    Squared distance is separable, so one pass per axis finds the minimum. Each key packs that
    distance, 4 random bits so that ties favor neither hemisphere, and the label.
    """
    unit, limit = 2**20, round(SEARCH_RADIUS_MM**2 / DISTANCE_QUANTUM_MM2)
    tie_breakers = (
        np.random.default_rng(0).integers(16, size=nodes.data.shape, dtype=np.int32) << 16
    )
    keys = np.where(nodes.data > 0, tie_breakers + nodes.data, np.int32((limit + 1) * unit))
    for axis, voxel_mm in enumerate(nodes.voxel_mm):
        source, target = np.moveaxis(keys.copy(), axis, 0), np.moveaxis(keys, axis, 0)
        for step in range(1, int(SEARCH_RADIUS_MM / voxel_mm + 0.01) + 1):
            cost = round((step * voxel_mm) ** 2 / DISTANCE_QUANTUM_MM2) * unit
            np.minimum(target[step:], source[:-step] + cost, out=target[step:])
            np.minimum(target[:-step], source[step:] + cost, out=target[:-step])
    return keys.astype(np.uint16)  # the lowest 16 bits
