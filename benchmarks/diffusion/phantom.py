"""An analytic head phantom with three straight bundles that cross at 60 and 90 degrees.

It is oblique to the world axes, so that any axis flip or swap changes the fibers.
"""

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from bids_app.diffusion.gradients import GradientTable, generate_hemisphere_directions
from bids_app.imaging.volume import Volume

ROTATION = Rotation.from_euler("xyz", [20, 15, 25], degrees=True).as_matrix()
RADII = np.array([44.0, 40.0, 30.0])
CORTEX = 0.88  # inner boundary, as a fraction of the radius
BUNDLE_RADIUS = 6.0
# In head coordinates: a point on each bundle, and its direction.
BUNDLE_POINTS = np.array([[0.0, 0, 0], [-15, 0, 0], [13, 0, 0]])
BUNDLE_DIRECTIONS = np.array([[1.0, 0, 0], [0, 1, 0], [0.5, np.sqrt(0.75), 0]])
AXES = BUNDLE_DIRECTIONS @ ROTATION.T
TRUE_PAIRS = [(0, 1), (2, 3), (4, 5)]
REGIONS = 18
CSF_CENTERS = np.random.default_rng(0).uniform([-26, -22, 10], [26, 22, 17], (10, 3))
CSF_CENTERS *= np.where(np.arange(10)[:, None] % 2, 1, -1)
TISSUE_INTENSITIES = 1000


def make_gradient_table(shells=((2000, 32),), b0_count=2):
    """Return b = 0 volumes, then each (b, directions) shell, distributed over the whole sphere."""
    bvals, directions = [np.zeros(b0_count)], [np.zeros((b0_count, 3))]
    for b, count in shells:
        axes = Rotation.random(random_state=b).apply(generate_hemisphere_directions(count))
        signs = np.where(np.arange(count) % 2, 1, -1)[:, None]
        bvals.append(np.full(count, b))
        directions.append(np.random.default_rng(b).permutation(axes * signs))
    return GradientTable(np.concatenate(bvals), np.concatenate(directions))


def make_grid(axes=np.diag([-2.5, 2.5, 2.5]), extent=(105, 100, 80)):  # noqa: B008
    """Return an empty volume centered on the head, whose voxel edges are the columns of `axes`."""
    sizes = np.linalg.norm(axes, axis=0)
    shape = np.rint(np.array(extent)[np.abs(axes).argmax(axis=0)] / sizes).astype(int)
    return Volume(np.zeros(shape), from_matvec(axes, -axes @ (shape - 1) / 2))


def get_world_points(volume):
    """Return the (x, y, z, 3) world coordinates of a volume's voxels."""
    return apply_affine(volume.voxel_to_world, np.moveaxis(np.indices(volume.data.shape), 0, -1))


def compute_tissue_fractions(points):
    """Return the CSF, gray and white matter fractions, and each bundle's fraction of the white."""
    local = (points @ ROTATION).astype(np.float32)
    radius = np.linalg.norm(local / RADII, axis=-1)
    brain, core = (
        _compute_partial_volume((1 - radius) * 40),
        _compute_partial_volume((CORTEX - radius) * 40),
    )
    csf = _compute_partial_volume(
        3.5 - np.min([np.linalg.norm(local - center, axis=-1) for center in CSF_CENTERS], axis=0)
    )
    offsets = [
        np.cross(local - point, axis)
        for point, axis in zip(BUNDLE_POINTS, BUNDLE_DIRECTIONS, strict=True)
    ]
    bundles = _compute_partial_volume(BUNDLE_RADIUS - np.linalg.norm(offsets, axis=-1))
    return core * csf, brain - core, core * (1 - csf), bundles / bundles.sum(axis=0).clip(1)


def simulate_signal(points, gradients, tissue=None):
    """Return the (volumes, ...) signal free of noise."""
    csf, gray, white, bundles = tissue or compute_tissue_fractions(points)
    b = gradients.bvals[:, None] / 1000
    fibers = np.exp(-b * (0.3 + 1.4 * (gradients.directions @ AXES.T) ** 2))
    decays = np.hstack([np.exp(-b * [3.0, 0.85, 0.75]) * [2.5, 1.3, 1], fibers])
    fractions = np.stack([csf, gray, white * (1 - bundles.sum(axis=0)), *(white * bundles)])
    return (TISSUE_INTENSITIES * np.tensordot(decays, fractions, 1)).astype(np.float32)


def add_rician_noise(clean, snr=30, seed=0):
    """Add Rician noise; `snr` is that of white matter at b = 0."""
    noise = np.random.default_rng(seed).standard_normal((2, *clean.shape), np.float32)
    return np.hypot(
        clean + noise[0] * (TISSUE_INTENSITIES / snr), noise[1] * (TISSUE_INTENSITIES / snr)
    )


def simulate_moving_signal(volume, gradients, head, eddy):
    """Simulate a series with (volumes, 4, 4) `head` motion followed by `eddy` distortion."""
    volumes = []
    for index, (motion, distortion) in enumerate(zip(head, eddy, strict=True)):
        head_points = apply_affine(np.linalg.inv(distortion @ motion), get_world_points(volume))
        head_gradients = gradients[[index]].rotate(motion[:3, :3].T)
        volumes.append(
            simulate_signal(head_points, head_gradients)[0] / np.float32(np.linalg.det(distortion))
        )
    return np.stack(volumes)


def make_tissue_and_regions(volume):
    """Return tissue labels (1 CSF, 2 gray, 3 white), and `REGIONS` cortical parcels.

    The first six regions are at the bundles' ends. No fiber reaches the others.
    """
    points = get_world_points(volume)
    fractions = np.stack(compute_tissue_fractions(points)[:3])
    tissue = np.where(fractions.sum(axis=0) > 0.5, fractions.argmax(axis=0) + 1, 0)
    steps = np.linspace(-50, 50, 201)[:, None]
    lines = [
        point + steps * axis for point, axis in zip(BUNDLE_POINTS, BUNDLE_DIRECTIONS, strict=True)
    ]
    ends = [line[np.linalg.norm(line / RADII, axis=1) < 0.95][[0, -1]] for line in lines]
    caps = generate_hemisphere_directions(12)[6:] * RADII
    centers = np.vstack([*ends, caps, -caps]) @ ROTATION.T
    regions = np.zeros_like(tissue)
    cortex = tissue == 2
    regions[cortex] = np.linalg.norm(points[cortex][:, None] - centers, axis=2).argmin(axis=1) + 1
    return volume.with_data(tissue.astype(np.uint8)), volume.with_data(regions.astype(np.int32))


def compute_valid_fraction(counts):
    """Return the fraction of assigned streamlines that connect the two ends of one bundle."""
    return sum(counts[pair] for pair in TRUE_PAIRS) / np.nansum(np.triu(counts))


def _compute_partial_volume(depth_mm):
    return np.clip(depth_mm / 2.5 + 0.5, 0, 1)
