"""A synthetic brain: a textured ellipsoid."""

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_app.imaging.sampling import build_world_grid, sample_volume, transform_points
from bids_app.imaging.volume import Volume

INTENSITIES = np.array([0, 25, 65, 100], np.float32)


def make_tissue_labels(seed=0):
    """Return CSF, gray and white matter labels at 3 mm, nested as in a brain."""
    grid = Volume(np.empty((56, 68, 52)), from_matvec(np.eye(3) * 3, [-82, -100, -76]))
    mask = (build_world_grid(grid) / torch.tensor([66, 84, 58])).norm(dim=-1).numpy() < 1
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=mask.shape), 1.8)
    return grid.with_data((1 + np.digitize(texture, np.quantile(texture, [0.15, 0.62]))) * mask)


def make_brain(intensities=INTENSITIES, seed=0):
    tissue = make_tissue_labels(seed)
    return tissue.with_data(np.asarray(intensities, np.float32)[tissue.data])


def make_affine(degrees=(0, 0, 0), shift=(0, 0, 0), scales=(1, 1, 1)):
    return from_matvec(
        Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * scales, shift
    )


def transform_header(volume, matrix):
    """Apply `matrix` to the affine of `volume`."""
    return Volume(volume.data, matrix @ volume.voxel_to_world)


def warp_points(points):
    """Apply a smooth displacement of up to 7 mm."""
    return points + 4 * torch.sin(points.roll(1, -1) / 22)


def warp_volume(volume):
    """Return `volume` sampled at `warp_points` of its grid."""
    return volume.with_data(sample_volume(volume, warp_points(build_world_grid(volume))).numpy())


def compute_error_mm(estimated, expected):
    """Return the maximum distance between two transforms, 60 mm from the origin."""
    points = torch.cat([torch.eye(3), -torch.eye(3)]) * 60
    return (
        (transform_points(estimated, points) - transform_points(expected, points)).norm(dim=1).max()
    )
