"""Registration of a single-band reference image (sbref) to its BOLD run."""

from dataclasses import dataclass

import numpy as np
import torch

from bids_app.imaging.grids import reorient_to_ras
from bids_app.imaging.registration.affine import register_affine
from bids_app.imaging.sampling import build_world_grid, sample_volume, transform_points
from bids_app.imaging.volume import Volume

MIN_CORRELATION = 0.8  # over the field of view; aligned images of different contrast exceed it
CORRELATION_TOLERANCE = 0.01  # two starts that converge to one solution differ by less
AFFINE_TOLERANCE_MM = 0.01


@dataclass(frozen=True)
class SbrefRegistration:
    """The sbref resampled to the BOLD grid, and its correlation with the BOLD reference.

    `conflicting_affine` is the sbref's affine if both images have the same voxel grid but their
    headers disagree. It is then a second candidate for the orientation of the run.
    """

    image: Volume
    correlation: float
    conflicting_affine: np.ndarray | None = None

    @property
    def is_valid(self) -> bool:
        """Whether the sbref matches the run well enough to replace its reference."""
        return self.correlation >= MIN_CORRELATION


def register_sbref(
    reference: Volume, sbref: Volume, device: torch.device | str = "cpu"
) -> SbrefRegistration:
    """Register `sbref` rigidly to the BOLD `reference`, without relying on equal headers."""
    same_affine = np.allclose(
        reference.voxel_to_world, sbref.voxel_to_world, atol=AFFINE_TOLERANCE_MM
    )
    image, correlation = _register(reference, sbref, np.eye(4) if same_affine else None, device)
    if sbref.data.shape == reference.data.shape and not same_affine:
        voxelwise = _register(reference, reference.with_data(sbref.data), np.eye(4), device)
        if voxelwise[1] >= max(correlation - CORRELATION_TOLERANCE, MIN_CORRELATION):
            return SbrefRegistration(*voxelwise, conflicting_affine=sbref.voxel_to_world)
    return SbrefRegistration(image, correlation)


def _register(
    reference: Volume, sbref: Volume, initial: np.ndarray | None, device: torch.device | str
) -> tuple[Volume, float]:
    """Return the resampled sbref and its correlation with `reference`; 0 if it is constant."""
    alignment = register_affine(
        reorient_to_ras(reference), sbref, dof=6, initial=initial, device=device
    )
    points = transform_points(alignment.fixed_to_moving, build_world_grid(reference, device))
    data = sample_volume(sbref, points).cpu().numpy()
    correlation = np.corrcoef(data.ravel(), reference.data.ravel())[0, 1] if np.ptp(data) else 0
    return reference.with_data(data), float(correlation)
