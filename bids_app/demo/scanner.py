"""EPI acquisition model: low resolution, head motion and susceptibility distortion."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bids_app.demo.head import Head, build_centered_grid, build_rigid_matrices
from bids_app.demo.people import VOLUME_COUNT
from bids_app.demo.phantom import build_phantom
from bids_app.imaging.filters import gaussian_filter
from bids_app.imaging.sampling import (
    build_voxel_grid,
    build_world_grid,
    sample_batch,
    sample_volume,
    transform_points,
)
from bids_app.imaging.volume import Volume

FIELD_OF_VIEW_MM = np.array([160, 200, 160])
READOUT_SECONDS = 0.03
BETWEEN_SCAN_MOTION_STD = 1.0  # head motion between scans, in mm and degrees
SLAB_TILT_DEGREES = 5.0
BLUR_FINE_VOXELS = 0.7  # with the interpolation, a PSF slightly wider than a voxel
BATCH_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """Acquisition parameters of a simulated study.

    Parameters
    ----------
    modalities : tuple of {"anat", "func", "dwi"}
        Datatypes to simulate.
    voxel_mm : float
        Isotropic voxel size of the BOLD, DWI and fieldmap images.
    volumes : int
        Number of BOLD volumes.
    directions : int
        Number of diffusion gradient directions.
    motion : float
        Standard deviation of each of the six motion parameters, in mm and degrees.
    fieldmap : {"phasediff", "phases", "fieldmap", "epi"} or None
        Fieldmap type to acquire. With None, the BOLD and DWI images are undistorted.
    phase_encoding : str
        BIDS `PhaseEncodingDirection`, the axis of the distortion.
    """

    modalities: tuple[Literal["anat", "func", "dwi"], ...] = ("anat", "func", "dwi")
    voxel_mm: float = 4.0
    volumes: int = VOLUME_COUNT
    directions: int = 30
    motion: float = 0.2
    fieldmap: Literal["phasediff", "phases", "fieldmap", "epi"] | None = None
    phase_encoding: str = "j-"


@dataclass(frozen=True)
class Slab:
    """The acquisition geometry of one scan. Images are rendered on a grid of half the voxel size.

    `phase_encoding` is a BIDS `PhaseEncodingDirection`, or None for no distortion.
    """

    head: Head
    grid: Volume
    t1w_to_scanner: np.ndarray
    phase_encoding: str | None

    @classmethod
    def prescribe(
        cls, head: Head, voxel_mm: float, phase_encoding: str | None, rng: np.random.Generator
    ) -> "Slab":
        """Prescribe oblique axial slices in LAS orientation, after a small random head motion."""
        shape = tuple(np.round(FIELD_OF_VIEW_MM / voxel_mm).astype(int))
        grid = build_centered_grid(shape, voxel_mm * np.array([-1, 1, 1]))
        tilt = build_rigid_matrices(np.array([0, 0, 0, rng.normal(0, SLAB_TILT_DEGREES), 0, 0]))
        tilted = Volume(grid.data, tilt @ grid.voxel_to_world)
        t1w_to_scanner = build_rigid_matrices(rng.normal(0, BETWEEN_SCAN_MOTION_STD, 6))
        return cls(head, tilted, t1w_to_scanner, phase_encoding)

    @cached_property
    def fine_grid(self) -> tuple[Tensor, Tensor]:
        """The T1w coordinates that each fine voxel images, and the Jacobian of the distortion."""
        to_t1w = np.linalg.inv(self.t1w_to_scanner) @ self.grid.voxel_to_world
        fine_voxels = build_voxel_grid(tuple(2 * size for size in self.grid.data.shape)) / 2 - 0.25
        distorted_points = points = transform_points(to_t1w, fine_voxels)
        if self.phase_encoding is None:
            return points, torch.ones(points.shape[:3])
        axis = "ijk".index(self.phase_encoding[0])
        step = torch.tensor(to_t1w[:3, axis], dtype=points.dtype)
        voxels_per_hz = READOUT_SECONDS * (-1 if "-" in self.phase_encoding else 1)
        for _ in range(6):
            shift = voxels_per_hz * self.head.compute_field_hz(points)
            points = distorted_points - shift[..., None] * step
        return points, 1 / (1 - torch.gradient(shift, spacing=0.5, dim=axis)[0])

    @cached_property
    def template_points(self) -> Tensor:
        """The template coordinates that each fine voxel images."""
        return self.head.map_to_template(self.fine_grid[0])

    @cached_property
    def tissue(self) -> Tensor:
        """The (3, x, y, z) Jacobian-modulated CSF, GM and WM fractions on the fine grid."""
        maps = (build_phantom().csf, build_phantom().gray, build_phantom().white)
        fractions = [sample_volume(tissue_map, self.template_points) for tissue_map in maps]
        return torch.stack(fractions) / self.fine_grid[1]

    def render_image(self, intensities: tuple[float, ...]) -> Tensor:
        """Return the fine-grid image for the `intensities` of CSF, GM and WM."""
        return torch.tensordot(torch.tensor(intensities, dtype=torch.float32), self.tissue, 1)

    def compute_field_hz(self, grid: Volume) -> Volume:
        """Return the ground-truth field on a grid in scanner coordinates, without head motion."""
        points = transform_points(np.linalg.inv(self.t1w_to_scanner), build_world_grid(grid))
        return grid.with_data(self.head.compute_field_hz(points).numpy())

    def acquire(self, fine_images: Tensor, motion: np.ndarray) -> Tensor:
        """Blur (1 or volumes, x, y, z) fine images, and `sample` them."""
        return self.sample(gaussian_filter(fine_images, BLUR_FINE_VOXELS), motion)

    def sample(self, images: Tensor, motion: np.ndarray) -> Tensor:
        """Resample images that span the slab to its grid, applying the (volumes, 4, 4) motion."""
        shape, voxel_to_world = self.grid.data.shape, self.grid.voxel_to_world
        zoom = images.shape[1] / shape[0]
        to_image = np.diag([zoom] * 3 + [1])
        to_image[:3, 3] = (zoom - 1) / 2
        voxel_to_image = to_image @ np.linalg.inv(motion @ voxel_to_world) @ voxel_to_world
        voxels = build_voxel_grid(shape).reshape(-1, 3)
        stack = images.expand(len(motion), -1, -1, -1)[:, None]
        transforms = torch.tensor(voxel_to_image).split(BATCH_SIZE)
        volumes = [
            sample_batch(batch, transform_points(matrices, voxels))
            for batch, matrices in zip(stack.split(BATCH_SIZE), transforms, strict=True)
        ]
        return torch.cat(volumes).reshape(-1, *shape)


def simulate_motion(volume_count: int, motion_std: float, rng: np.random.Generator) -> np.ndarray:
    """Return (volumes, 4, 4) transforms from the initial head position to that of each volume.

    The motion parameters follow a random walk with one abrupt step.
    """
    steps = rng.standard_normal((volume_count, 6))
    steps[rng.integers(volume_count)] *= 5
    walk = np.cumsum(steps, axis=0) - steps[0]
    return build_rigid_matrices(motion_std * walk / np.sqrt(VOLUME_COUNT / 4))
