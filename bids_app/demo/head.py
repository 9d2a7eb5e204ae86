"""A participant's head: the phantom after random scaling, warping and positioning."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from bids_app.demo.phantom import build_phantom
from bids_app.imaging.sampling import build_world_grid, sample_volume, transform_points
from bids_app.imaging.volume import Volume

TEMPLATE_CENTER_MM = (0, -17, 6)
SCALE_RANGE = (0.87, 0.94)  # the template is larger than most brains
POSE_MM, POSE_DEGREES = 2.0, 3.0
WAVE_COUNT, WAVE_MM, WAVE_RADIANS_PER_MM = 6, 1.0, 0.035  # about 2 mm, without folding
T1W_SHAPE, T1W_VOXEL_MM = (88, 104, 96), 2.0
T1W_WM_INTENSITY, T1W_NOISE_STD, BIAS_PER_MM = 800, 12, 0.0015

# Susceptibility sources at air-tissue interfaces: template coordinates, width in mm, offset in Hz.
SUSCEPTIBILITY_SOURCES = (
    ((0, 35, -28), 20, 90),
    ((-52, -20, -38), 18, -60),
    ((52, -20, -38), 18, -45),
)
SHIM_HZ_PER_MM = (0.05, -0.1, 0.1)


@dataclass(frozen=True)
class Head:
    """A smooth, invertible transform between a participant's T1w coordinates and the template."""

    world_to_template: np.ndarray
    wave_numbers: Tensor
    wave_phases: Tensor
    wave_amplitudes: Tensor

    @classmethod
    def sample(cls, rng: np.random.Generator) -> Self:
        """Draw a head at random."""
        affine = build_rigid_matrices(rng.normal(0, [POSE_MM] * 3 + [POSE_DEGREES] * 3))
        affine[:3] /= rng.uniform(*SCALE_RANGE, (3, 1))
        affine[:3, 3] += TEMPLATE_CENTER_MM
        waves = (
            rng.normal(0, WAVE_RADIANS_PER_MM, (3, WAVE_COUNT)),
            rng.uniform(0, 2 * np.pi, WAVE_COUNT),
            rng.normal(0, WAVE_MM, (WAVE_COUNT, 3)),
        )
        return cls(affine, *(torch.tensor(values, dtype=torch.float32) for values in waves))

    def map_to_template(self, points: Tensor) -> Tensor:
        """Map (..., 3) points in T1w coordinates to the template."""
        return transform_points(self.world_to_template, points) + self._compute_displacement(points)

    def map_from_template(self, points: Tensor) -> Tensor:
        """Map (..., 3) points of the template to T1w coordinates, by fixed-point iteration."""
        estimate = torch.zeros_like(points)
        for _ in range(10):
            undisplaced = points - self._compute_displacement(estimate)
            estimate = transform_points(np.linalg.inv(self.world_to_template), undisplaced)
        return estimate

    def sample_labels(self, grid: Volume) -> Volume:
        """Return the ground-truth DK82 regions on a grid in T1w coordinates."""
        points = self.map_to_template(build_world_grid(grid))
        labels = sample_volume(build_phantom().labels, points, "nearest")
        return grid.with_data(labels.short().numpy())

    def compute_field_hz(self, points: Tensor) -> Tensor:
        """Return the off-resonance at (..., 3) points in T1w coordinates."""
        points = transform_points(self.world_to_template, points)
        field = points @ torch.tensor(SHIM_HZ_PER_MM)
        for center, width, offset_hz in SUSCEPTIBILITY_SOURCES:
            distance = (points - torch.tensor(center)).norm(dim=-1) / width
            field += offset_hz * torch.exp(-0.5 * distance.clamp(max=6) ** 2)
        return field

    def _compute_displacement(self, points: Tensor) -> Tensor:
        return torch.sin(points @ self.wave_numbers + self.wave_phases) @ self.wave_amplitudes


def build_rigid_matrices(parameters: np.ndarray) -> np.ndarray:
    """Turn (..., 6) translations in mm and rotations in degrees into (..., 4, 4) matrices."""
    matrices = np.tile(np.eye(4), (*parameters.shape[:-1], 1, 1))
    matrices[..., :3, :3] = Rotation.from_rotvec(parameters[..., 3:], degrees=True).as_matrix()
    matrices[..., :3, 3] = parameters[..., :3]
    return matrices


def build_centered_grid(shape: tuple[int, ...], voxel_mm: np.ndarray) -> Volume:
    """Return an empty grid around the isocenter. A negative voxel size reverses that axis."""
    voxel_to_world = np.diag([*voxel_mm, 1.0])
    voxel_to_world[:3, 3] = -voxel_mm * (np.array(shape) - 1) / 2
    return Volume(np.empty(shape), voxel_to_world)


def simulate_bias_field(points: Tensor, rng: np.random.Generator) -> Tensor:
    """Draw a smooth bias field, and return it at (..., 3) points."""
    return torch.exp(points @ torch.tensor(rng.normal(0, BIAS_PER_MM, 3), dtype=points.dtype))


def digitize_signal(signal: Tensor, noise_std: float, rng: np.random.Generator) -> np.ndarray:
    """Add thermal noise, and return the magnitude in integers, as a scanner stores it."""
    noisy = signal.numpy() + noise_std * rng.standard_normal(signal.shape, np.float32)
    return np.abs(noisy).round().astype(np.int16)


def simulate_t1w(head: Head, rng: np.random.Generator) -> Volume:
    """Simulate a T1w image with a bias field and thermal noise."""
    grid = build_centered_grid(T1W_SHAPE, np.full(3, T1W_VOXEL_MM))
    points = build_world_grid(grid)
    signal = sample_volume(build_phantom().t1w, head.map_to_template(points))
    signal = signal * simulate_bias_field(points, rng)
    return grid.with_data(digitize_signal(T1W_WM_INTENSITY * signal, T1W_NOISE_STD, rng))
