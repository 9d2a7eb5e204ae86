"""Diffusion volumes on their acquired grid, and their resampling into a common space."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.ndimage import binary_fill_holes
from torch import Tensor

from bids_app.diffusion.gradients import MAX_UNWEIGHTED_B, GradientTable, extract_rotation
from bids_app.imaging.distortion.displacement import Distortion, PhaseEncoding
from bids_app.imaging.grids import get_mask_coordinates, unmask_values
from bids_app.imaging.resampling import SeriesResampler
from bids_app.imaging.sampling import sample_image, transform_points
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.volume import Volume

MIN_B0_FRACTION = 0.1  # of the brain's median at b = 0; less is signal dropout
MAX_T2_RATIO = 2.0  # a larger ratio of b = 0 signals at one gain is noise or misregistration


@dataclass(frozen=True)
class Acquisition:
    """Diffusion volumes with one grid and one phase encoding, and their estimated transforms.

    Attributes
    ----------
    data : ndarray of shape (volumes, x, y, z)
    mask : Volume
        Brain mask on the grid of `data`.
    gradients : GradientTable
    motion : ndarray of shape (volumes, 4, 4)
        Head motion and eddy currents; maps the common world space to that of each volume.
    distortion : Distortion or None
        In the common world space. It is applied only with an `encoding`.
    encoding : PhaseEncoding or None
    phase_axis, slice_axis : int
        Voxel axes; `phase_axis` is None if unknown.
    echo_seconds : float or None
        Echo time.
    """

    data: np.ndarray
    mask: Volume
    gradients: GradientTable
    motion: np.ndarray
    distortion: Distortion | None = None
    encoding: PhaseEncoding | None = None
    phase_axis: int | None = None
    slice_axis: int = 2
    echo_seconds: float | None = None

    @classmethod
    def from_array(
        cls,
        data: np.ndarray,
        voxel_to_world: np.ndarray,
        gradients: GradientTable,
        encoding: PhaseEncoding | None = None,
    ) -> Self:
        """Copy an uncorrected (volumes, x, y, z) series, and compute its brain mask."""
        data = np.array(data, np.float32, order="C")
        mask = compute_epi_mask(Volume(data[gradients.bvals.argmin()], voxel_to_world))
        motion = np.tile(np.eye(4), (len(data), 1, 1))
        phase_axis = encoding.axis if encoding else None
        return cls(data, mask, gradients, motion, encoding=encoding, phase_axis=phase_axis)

    def sample_volumes(self, volumes: Iterable[int], points: Tensor) -> Iterator[Tensor]:
        """Yield each of `volumes` at (..., 3) points of the common world."""
        shift, jacobian = self._compute_shift(points)
        world_to_voxel = np.linalg.inv(self.mask.voxel_to_world)
        for volume in volumes:
            image = torch.as_tensor(self.data[volume], device=points.device)
            voxels = transform_points(world_to_voxel @ self.motion[volume], points) + shift
            values = sample_image(image[None], voxels, outside="border")[0]
            yield values * jacobian * float(np.linalg.det(self.motion[volume]))

    def average_volumes(self, volumes: np.ndarray, mask: Volume, device: torch.device) -> Volume:
        """Average `volumes` inside `mask`, in the common world space; other voxels are 0."""
        total = sum(self.sample_volumes(volumes, get_mask_coordinates(mask, device)))
        return unmask_values(mask, torch.as_tensor(total / len(volumes)).cpu().numpy())

    def compute_fov_mask(self, points: Tensor) -> np.ndarray:
        """Return which (n, 3) points of the common world are in every volume's field of view."""
        world_to_voxel = np.linalg.inv(self.mask.voxel_to_world) @ self.motion
        resampler = SeriesResampler(points, world_to_voxel, *self._compute_shift(points))
        return resampler.compute_fov_mask(self.mask.data.shape, slice(None))

    def _compute_shift(self, points: Tensor) -> tuple[Tensor | float, Tensor | float]:
        if self.distortion and self.encoding:
            return self.distortion.compute_shift(points, self.encoding)
        return 0.0, 1.0


def resample_acquisitions(
    acquisitions: Sequence[Acquisition], points: Tensor
) -> tuple[np.ndarray, GradientTable]:
    """Apply all corrections in one interpolation, and concatenate the acquisitions.

    Parameters
    ----------
    acquisitions : sequence of Acquisition
    points : Tensor of shape (points, 3)
        Coordinates in the common world space, in mm.

    Returns
    -------
    signal : ndarray of shape (points, volumes)
        Scaled to the gain of the first acquisition.
    gradients : GradientTable
        Rotated to compensate for head motion.
    """
    tables = [item.gradients.rotate(extract_rotation(item.motion).mT) for item in acquisitions]
    signal = np.empty((sum(map(len, tables)), len(points)), np.float32)
    blocks = np.split(signal, np.cumsum([len(table) for table in tables])[:-1])
    for acquisition, block, table in zip(acquisitions, blocks, tables, strict=True):
        for volume, values in enumerate(acquisition.sample_volumes(range(len(block)), points)):
            block[volume] = values.cpu().numpy()
        if block is not blocks[0]:
            block *= estimate_relative_gain(blocks[0], tables[0], block, table)
            if acquisition.echo_seconds != acquisitions[0].echo_seconds:
                block *= _compute_t2_ratios(blocks[0], tables[0], block, table)
    return signal.T, GradientTable.concatenate(tables)


def compute_valid_dwi_mask(
    acquisitions: Sequence[Acquisition], b0: Volume, brain_mask: np.ndarray, device: torch.device
) -> Volume:
    """Return the voxels of `brain_mask` that have signal in `b0` and are in every field of view.

    Dark structures that are enclosed by tissue, such as the pallidum, are retained.
    """
    threshold = MIN_B0_FRACTION * np.median(b0.data[b0.data > b0.data.mean()])
    signal_mask = b0.with_data(brain_mask & binary_fill_holes(b0.data > threshold))
    points = get_mask_coordinates(signal_mask, device)
    fov_masks = [acquisition.compute_fov_mask(points) for acquisition in acquisitions]
    return unmask_values(signal_mask, np.all(fov_masks, axis=0))


def estimate_relative_gain(
    signal: np.ndarray, gradients: GradientTable, other: np.ndarray, other_gradients: GradientTable
) -> float:
    """Return the factor that scales `other` to the gain of `signal`; both are (volumes, voxels).

    It is estimated on the lowest common shell, and is 1 if there is none.
    """
    for shell in gradients.shells:
        shell_mask = (
            np.abs(other_gradients.bvals - gradients.bvals[shell].mean()) < MAX_UNWEIGHTED_B
        )
        if shell_mask.any():
            mean, other_mean = signal[shell].mean(axis=0), other[shell_mask].mean(axis=0)
            is_valid = (mean > 0) & (other_mean > 0)
            return (
                float(np.median(mean[is_valid] / other_mean[is_valid])) if is_valid.any() else 1.0
            )
    return 1.0


def _compute_t2_ratios(
    signal: np.ndarray, gradients: GradientTable, other: np.ndarray, other_gradients: GradientTable
) -> np.ndarray | float:
    """Return each voxel's ratio of b = 0 signals, which removes a difference in T2 weighting."""
    if gradients.dwi_mask.all() or other_gradients.dwi_mask.all():
        return 1.0
    b0, other_b0 = signal[~gradients.dwi_mask].mean(0), other[~other_gradients.dwi_mask].mean(0)
    ratios = np.divide(b0, other_b0, out=np.ones_like(b0), where=other_b0 > 0)
    return ratios.clip(1 / MAX_T2_RATIO, MAX_T2_RATIO)
