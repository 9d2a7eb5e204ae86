"""Rigid head motion in a series of volumes of one contrast."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from nibabel.affines import from_matvec, voxel_sizes
from scipy.linalg import polar
from scipy.spatial.transform import Rotation
from torch import Tensor

from bids_app.device import compute_batch_size
from bids_app.errors import UnusableDataError
from bids_app.imaging.filters import build_gaussian_matrices, filter_axes
from bids_app.imaging.grids import reorient_to_ras, resize_affine
from bids_app.imaging.registration.rigid import (
    CANDIDATES_PER_SAMPLE,
    HEAD_RADIUS_MM,
    generate_sample_points,
    refine_rigid,
    select_edge_samples,
)
from bids_app.imaging.sampling import build_world_grid, sample_batch, to_tensor, transform_points
from bids_app.imaging.volume import Series, Volume

# Voxel size (mm), sample count and tolerance (mm): coarse for capture range, then fine.
LEVELS = ((8.0, 1000, 0.5), (4.0, 6000, 0.03))
SIGMA_VOXELS = 0.65  # smoothing that linear interpolation requires, in voxels of the level
MIN_SLICE_COUNT = 12  # downsampling retains at least this many slices
REFERENCE_VOLUME_COUNT = 12


def estimate_motion(
    series: Series, reference: Volume, device: torch.device | str = "cpu"
) -> np.ndarray:
    """Estimate the rigid head motion of each volume, independently of its global intensity.

    Parameters
    ----------
    series : Series
        Volumes of one contrast.
    reference : Volume
        Registration target, on the grid of `series`.
    device : torch.device or str
        Compute device.

    Returns
    -------
    ndarray, shape (volumes, 4, 4)
        Transforms from the world coordinates of `reference` to those of each volume.
    """
    register_volumes = build_motion_estimator(reference, device)
    return np.concatenate([register_volumes(chunk) for _, chunk in series.iterate_chunks()])


def build_motion_estimator(
    reference: Volume, device: torch.device | str = "cpu"
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from (volumes, x, y, z) data to the matrices of `estimate_motion`."""
    target, grid = to_tensor(reference.data, device), reference.voxel_to_world
    obliquity = _compute_obliquity(reference)
    levels, values_per_volume = [], 0
    for voxel_mm, sample_count, tolerance_mm in reversed(LEVELS):
        matrices, grid = _build_downsampling(target, grid, voxel_mm)
        target = filter_axes(target, matrices)
        # Candidates follow the voxel axes, so that the header's rotation does not change them.
        candidates = generate_sample_points(
            target.shape, obliquity.T @ grid, CANDIDATES_PER_SAMPLE * sample_count, device
        )
        samples = select_edge_samples(
            target, grid, transform_points(obliquity, candidates), sample_count
        )
        if not len(samples.points):
            raise UnusableDataError("The run is blank, or has too few slices to show head motion.")
        levels.append((matrices, partial(refine_rigid, samples, grid, tolerance_mm=tolerance_mm)))
        values_per_volume = max(values_per_volume, samples.design.numel())

    def register_volumes(chunk: np.ndarray) -> np.ndarray:
        matrices_by_batch = []
        for batch in to_tensor(chunk, device).split(compute_batch_size(values_per_volume, device)):
            pyramid = [batch]
            for matrices, _ in levels:
                pyramid.append(filter_axes(pyramid[-1], matrices))
            motion = torch.eye(4, dtype=torch.float64, device=device).expand(len(batch), 4, 4)
            for _, refine_motion in reversed(levels):
                motion = refine_motion(pyramid.pop(), motion)
            matrices_by_batch.append(motion)
        return torch.cat(matrices_by_batch).cpu().numpy()

    return register_volumes


def build_reference(series: Series, device: torch.device | str = "cpu") -> Volume:
    """Return the median of the first volumes, after aligning them to the one nearest their mean."""
    initial_volumes = series.read(0, min(series.volume_count, REFERENCE_VOLUME_COUNT))
    volumes = to_tensor(initial_volumes, device)
    deviations = (volumes - volumes.mean(0)).abs().flatten(1).mean(1)
    target = Volume(initial_volumes[int(deviations.argmin())], series.voxel_to_world)
    motion = estimate_motion(
        Series.from_array(initial_volumes, series.voxel_to_world), target, device
    )
    points = build_world_grid(target, device).reshape(-1, 3)
    voxels = transform_points(np.linalg.inv(series.voxel_to_world) @ motion, points)
    aligned = sample_batch(volumes[:, None], voxels, outside="border")
    return target.with_data(aligned.median(0).values.reshape(series.shape).cpu().numpy())


def compute_motion_parameters(motion: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Convert rigid transforms to motion parameters.

    Parameters
    ----------
    motion : ndarray, shape (volumes, 4, 4)
        Output of `estimate_motion`.
    center : ndarray, shape (3,)
        Center of rotation, in world coordinates.

    Returns
    -------
    ndarray, shape (volumes, 6)
        Translations of `center` in mm, then rotations about x, y and z in radians.
    """
    translations = motion[:, :3, :3] @ center + motion[:, :3, 3] - center
    return np.hstack([translations, Rotation.from_matrix(motion[:, :3, :3]).as_euler("xyz")])


def compute_framewise_displacement(parameters: np.ndarray) -> np.ndarray:
    """Compute framewise displacement (Power et al., 2012).

    Parameters
    ----------
    parameters : ndarray, shape (volumes, 6)
        Translations in mm, then rotations in radians.

    Returns
    -------
    ndarray, shape (volumes,)
        Displacement from the previous volume in mm; NaN for the first.

    Examples
    --------
    >>> compute_framewise_displacement(np.array([[0, 0, 0, 0, 0, 0], [1, 0, 0, 0.01, 0, 0]]))
    array([nan, 1.5])
    """
    differences = np.abs(np.diff(parameters, axis=0, prepend=np.nan))
    return differences[:, :3].sum(1) + HEAD_RADIUS_MM * differences[:, 3:].sum(1)


def _compute_obliquity(image: Volume) -> np.ndarray:
    """Return the 4 x 4 rotation from the world's axes to the nearest voxel axes."""
    return from_matvec(polar(reorient_to_ras(image).voxel_to_world[:3, :3])[0])


def _build_downsampling(
    image: Tensor, voxel_to_world: np.ndarray, voxel_mm: float
) -> tuple[list[Tensor], np.ndarray]:
    """Return the matrices that smooth and downsample an image, and the new affine."""
    old_shape = np.array(image.shape)
    new_shape = np.rint(old_shape * voxel_sizes(voxel_to_world) / voxel_mm).clip(
        MIN_SLICE_COUNT, old_shape
    )
    matrices = build_gaussian_matrices(
        image, SIGMA_VOXELS * old_shape / new_shape, new_shape.astype(int).tolist()
    )
    return matrices, resize_affine(voxel_to_world, old_shape, new_shape)
