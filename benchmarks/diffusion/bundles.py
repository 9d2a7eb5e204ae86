"""A phantom of six cylindrical bundles of known size, of which two pairs cross."""

from dataclasses import dataclass, replace

import numpy as np

from benchmarks.diffusion import implementations, phantom
from bids_app.diffusion.tensor import fit_tensors
from bids_app.diffusion.tracking import iterate_streamline_batches

GRID = phantom.make_grid(2 * np.eye(3), extent=(104, 76, 76))
BACKGROUND_DIFFUSIVITY = 0.8  # µm²/ms


@dataclass(frozen=True)
class Bundle:
    """A cylinder between two points, of which fibers fill the fraction `density`."""

    start: tuple[float, float, float]
    stop: tuple[float, float, float]
    radius_mm: float
    density: float

    @property
    def axis(self):
        difference = np.subtract(self.stop, self.start)
        return difference / np.linalg.norm(difference)

    @property
    def area_mm2(self):
        return self.density * np.pi * self.radius_mm**2

    def compute_depths(self, points):
        """Return the depth in mm below the cylinder's side, its start and its stop."""
        radial = np.linalg.norm(np.cross(points - self.start, self.axis), axis=-1)
        axial = (points - self.start) @ self.axis, (self.stop - points) @ self.axis
        return np.stack([self.radius_mm - radial, *axial])


THIN_BUNDLES = (
    Bundle((-45, -26, 24), (45, -20, 24), 5, 1.0),
    Bundle((-12, 18, 24), (12, 22, 24), 7, 0.7),
    Bundle((-40, -4, 0), (40, 4, 0), 4, 0.5),
    Bundle((2, -20, 0), (-2, 20, 0), 6, 0.5),
    Bundle((-34, 0, -24), (34, 0, -24), 7, 0.5),
    Bundle((-10, -28, -24), (10, 28, -24), 4, 0.5),
)
BUNDLES = tuple(replace(bundle, radius_mm=1.5 * bundle.radius_mm) for bundle in THIN_BUNDLES)
PAIRS = np.arange(2 * len(BUNDLES)).reshape(-1, 2).T


def simulate_scan(bundles=BUNDLES, shells=((2000, 45),), snr=30):
    """Return the phantom as a `PreparedScan`, and an image with a region at each bundle's end."""
    points, table = phantom.get_world_points(GRID), phantom.make_gradient_table(shells)
    b = table.bvals / 1000
    background = np.exp(-b * BACKGROUND_DIFFUSIVITY)
    signal, regions = background + np.zeros((*GRID.data.shape, 1)), np.zeros(GRID.data.shape, int)
    for index, bundle in enumerate(bundles):
        depths = bundle.compute_depths(points)
        fraction = bundle.density * (depths / 2 + 0.5).clip(0, 1).prod(axis=0)
        fiber = np.exp(-b * (0.3 + 1.4 * (table.directions @ bundle.axis) ** 2))
        signal += fraction[..., None] * (fiber - background)
        for end in (1, 2):
            regions[(depths[0] > 0) & (np.abs(depths[end]) < 2)] = 2 * index + end
    signal = phantom.add_rician_noise(phantom.TISSUE_INTENSITIES * np.float32(signal), snr)
    signal, mask = signal.reshape(-1, len(table)), GRID.with_data(np.ones(GRID.data.shape, bool))
    tensors = fit_tensors(signal, table, implementations.CPU)
    return implementations.PreparedScan(signal, table, mask, tensors, mask), GRID.with_data(regions)


def compute_connectome(field, regions, seed_count=100_000):
    """Track `field`, and return the connectome of the bundles' ends."""
    batches = iterate_streamline_batches(field, seed_count, 1)
    return implementations.accumulate_connectome(regions, batches, PAIRS.size)


def compute_size_error(matrix, bundles=BUNDLES):
    """Return the mean relative error of the bundles' sizes, after matching the true total."""
    sizes, areas = matrix[*PAIRS], np.array([bundle.area_mm2 for bundle in bundles])
    return np.abs(sizes / sizes.sum() * areas.sum() / areas - 1).mean()
