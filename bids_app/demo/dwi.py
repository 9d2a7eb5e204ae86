"""DWI simulation: tubular fiber bundles in otherwise isotropic white matter."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from bids_app.demo.head import digitize_signal, simulate_bias_field
from bids_app.demo.scanner import Slab, simulate_motion
from bids_app.demo.tracts import compute_tract_centerlines
from bids_app.imaging.volume import Volume

B_VALUE = 1500  # s/mm²
TISSUE_INTENSITIES = (2000, 1000, 750)  # of CSF, gray and white matter, at b = 0
DIFFUSIVITY = (3.0e-3, 0.85e-3, 0.7e-3)  # of the same tissues, in mm²/s
AXIAL_DIFFUSIVITY, RADIAL_DIFFUSIVITY = 1.6e-3, 0.25e-3
TRACT_RADIUS_MM = 5.0  # at a strength of 1: the cross-section grows with the strength
THERMAL_NOISE_STD = 15


@dataclass(frozen=True)
class DwiGroundTruth:
    """A scan's acquisition geometry, motion, and tract centerlines (`paths`) in T1w coordinates.

    `gradients`, of shape (volumes, 3), are in scanner coordinates, and zero where b = 0.
    """

    slab: Slab
    motion: np.ndarray
    gradients: np.ndarray
    paths: np.ndarray

    @property
    def b_values(self) -> np.ndarray:
        """Each volume's b-value."""
        return np.where(self.gradients.any(axis=1), B_VALUE, 0)

    @property
    def fsl_vectors(self) -> np.ndarray:
        """The (3, volumes) gradients along the voxel axes, which is FSL's frame in LAS order."""
        grid = self.slab.grid
        return (self.gradients @ grid.voxel_to_world[:3, :3] / grid.voxel_mm).T


def simulate_dwi(
    slab: Slab,
    strengths: np.ndarray,
    direction_count: int,
    motion_std: float,
    rng: np.random.Generator,
) -> tuple[Volume, DwiGroundTruth]:
    """Simulate two b = 0 volumes followed by one shell.

    Parameters
    ----------
    slab : Slab
        Acquisition geometry.
    strengths : ndarray of shape (tracts,)
        Relative cross-sectional area of each tract.
    direction_count : int
        Number of gradient directions.
    motion_std : float
        Standard deviation of the motion parameters, in mm and degrees.
    rng : numpy.random.Generator
        Random number generator.

    Returns
    -------
    image : Volume
        The int16 series, of shape (x, y, z, volumes).
    ground_truth : DwiGroundTruth
    """
    gradients = np.vstack([np.zeros((2, 3)), _generate_directions(direction_count)])
    motion = simulate_motion(len(gradients), motion_std, rng)
    paths = slab.head.map_from_template(torch.tensor(compute_tract_centerlines()).float())
    ground_truth = DwiGroundTruth(slab, motion, gradients, paths.numpy())

    head_gradients = np.einsum("vi,vij->vj", gradients, (motion @ slab.t1w_to_scanner)[:, :3, :3])
    b_values = torch.tensor(ground_truth.b_values).float()[:, None]
    isotropic = torch.tensor(TISSUE_INTENSITIES) * torch.exp(-b_values * torch.tensor(DIFFUSIVITY))
    signal = torch.tensordot(isotropic, slab.tissue, 1)

    wm_mask = slab.tissue[2] > 0.05
    fractions, tangents = _compute_fiber_fractions(
        slab.fine_grid[0][wm_mask], paths, torch.tensor(strengths).float()
    )
    tract, voxel = fractions.nonzero(as_tuple=True)
    cosines = torch.tensor(head_gradients).float() @ tangents[tract, voxel].T
    diffusivity = RADIAL_DIFFUSIVITY + (AXIAL_DIFFUSIVITY - RADIAL_DIFFUSIVITY) * cosines**2
    attenuation = torch.exp(-b_values * diffusivity)
    voxel_fractions = (fractions * slab.tissue[2][wm_mask])[tract, voxel]
    change = voxel_fractions * (TISSUE_INTENSITIES[2] * attenuation - isotropic[:, 2:])
    signal.flatten(1).index_add_(1, wm_mask.flatten().nonzero()[voxel, 0], change)

    series = slab.acquire(signal * simulate_bias_field(slab.fine_grid[0], rng), motion)
    data = digitize_signal(series, THERMAL_NOISE_STD, rng)
    return slab.grid.with_data(np.moveaxis(data, 0, 3)), ground_truth


def _compute_fiber_fractions(
    points: Tensor, paths: Tensor, strengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (tracts, points) volume fractions and (tracts, points, 3) fiber orientations."""
    fractions, tangents = [], []
    for path, strength in zip(paths, strengths, strict=True):
        distance, nearest = torch.cdist(points, path).min(dim=1)
        fractions.append((TRACT_RADIUS_MM * strength.sqrt() - distance + 0.5).clamp(0, 1))
        tangents.append(normalize(torch.gradient(path, dim=0)[0])[nearest])
    unnormalized = torch.stack(fractions)
    return unnormalized / unnormalized.sum(0).clamp(min=1), torch.stack(tangents)


def _generate_directions(count: int) -> np.ndarray:
    """Return uniformly distributed unit vectors on a golden-angle spiral."""
    height = (np.arange(count) + 0.5) / count
    angle, radius = np.arange(count) * np.pi * (3 - np.sqrt(5)), np.sqrt(1 - height**2)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle), height])
