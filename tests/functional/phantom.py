"""A small brain phantom with eight regions, and an independent EPI simulator."""

from functools import cache

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.registration.normalization import Normalization
from bids_app.imaging.volume import Volume

ANATOMY_SHAPE, SHAPE = (52, 62, 46), (28, 32, 24)
NAMES = [f"{side}_{end}{level}" for side in "LR" for end in ("back", "front") for level in "12"]
EPI_INTENSITIES = (0, 1300, 1000, 800)  # outside, CSF, gray and white matter


def make_centered_grid(shape, voxel_mm):
    return from_matvec(np.eye(3) * voxel_mm, -(np.array(shape) - 1) / 2 * voxel_mm)


GRID = from_matvec(np.eye(3), np.ones(3)) @ make_centered_grid(SHAPE, 4.0)  # on anatomical voxels


def get_world_points(shape, grid):
    return apply_affine(grid, np.moveaxis(np.indices(shape), 0, -1))


def make_rigid_matrix(parameters):
    """Convert three translations in mm and three rotations in degrees to a matrix."""
    return from_matvec(Rotation.from_euler("xyz", parameters[3:], True).as_matrix(), parameters[:3])


@cache
def make_anatomy():
    grid = make_centered_grid(ANATOMY_SHAPE, 2.0)
    points = get_world_points(ANATOMY_SHAPE, grid)
    radius = np.linalg.norm(points / [46, 56, 40], axis=-1)
    folds = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=ANATOMY_SHAPE), 2)
    tissue = np.where((radius < 0.45) | (folds > 0.3 * folds.std()), 3, 2) * (radius < 1)
    tissue[np.linalg.norm(points / [9, 16, 9], axis=-1) < 1] = 1
    labels = (1 + (points > 0) @ [4, 2, 1]) * (tissue == 2) * (np.abs(points).min(-1) > 2)
    brain, regions = np.choose(tissue, np.float32([0, 250, 650, 1000])), labels.astype(np.int32)
    images = (Volume(data, grid) for data in (brain, tissue > 0, tissue.astype(np.uint8)))
    return Anatomy(*images, {"Eight": Volume(regions, grid)}, Normalization(np.eye(4)), True)


def sample_with_blur(image, points):
    """Sample an image on the anatomy's grid at (..., 3) world points, with the blur of an EPI."""
    voxels = apply_affine(np.linalg.inv(make_anatomy().mask.voxel_to_world), points)
    blurred = ndimage.gaussian_filter(image.astype(np.float32), 0.8)
    return ndimage.map_coordinates(blurred, np.moveaxis(voxels, -1, 0), order=1)


def simulate_epi(to_scanner=None, intensities=EPI_INTENSITIES, shape=SHAPE, grid=GRID):
    """Simulate one volume, with the head transformed by `to_scanner`."""
    to_head = np.eye(4) if to_scanner is None else np.linalg.inv(to_scanner)
    data = sample_with_blur(
        np.choose(make_anatomy().tissue.data, intensities), get_world_points(shape, to_head @ grid)
    )
    return Volume(data, grid)


def compute_planted_signals(seconds):
    """Return (..., 8) signals in percent change. Homotopic regions share half their variance."""
    rng = np.random.default_rng(0)
    frequencies_hz, phases = rng.uniform(0.025, 0.12, (12, 20)), rng.uniform(0, 7, (12, 20))
    waves = np.sin(2 * np.pi * np.multiply.outer(seconds, frequencies_hz) + phases).sum(
        -1
    ) / np.sqrt(20)
    return waves[..., :8] + np.tile(waves[..., 8:], 2)


def simulate_series(
    volume_count=100, repetition_time=2.0, slice_seconds=0.0, shape=SHAPE, grid=GRID
):
    """Return an (x, y, z, volumes) run without motion, with the planted signals and weak noise."""
    points, labels = get_world_points(shape, grid), make_anatomy().regions["Eight"].data
    fractions = np.stack(
        [sample_with_blur(labels == label, points) for label in range(1, 9)], axis=-1
    )
    delays = np.broadcast_to(slice_seconds, shape[2])
    signals = compute_planted_signals(
        delays[:, None] + repetition_time * np.arange(volume_count)
    ).astype(np.float32)
    percent = np.einsum("xyzr,ztr->xyzt", fractions, signals, optimize=True)
    noise = 2 * np.random.default_rng(1).standard_normal(percent.shape, np.float32)
    return simulate_epi(shape=shape, grid=grid).data[..., None] * (1 + percent / 100) + noise


def move_head(volume, to_scanner):
    """Move the head in an (x, y, z) volume on `GRID`."""
    return ndimage.affine_transform(volume, np.linalg.inv(to_scanner @ GRID) @ GRID)
