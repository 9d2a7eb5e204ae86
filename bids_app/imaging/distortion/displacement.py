"""Susceptibility distortion of echo-planar images along the phase-encoding axis.

Tissue that is `f` Hz off resonance is displaced by `f * readout time` voxels in the phase-encoding
direction, and its intensity is divided by the Jacobian (Jezzard and Balaban, 1995).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bids_app.imaging.sampling import (
    build_voxel_grid,
    build_world_grid,
    sample_image,
    to_tensor,
    transform_points,
)
from bids_app.imaging.volume import Volume


@dataclass(frozen=True)
class PhaseEncoding:
    """The phase encoding of a series.

    Attributes
    ----------
    axis, sign : int
        Voxel axis and polarity: BIDS `j-` is axis 1 with sign -1.
    readout_seconds : float
        BIDS `TotalReadoutTime`.
    voxel_to_world : ndarray, shape (4, 4)
        Affine of the series.
    is_signed : bool
        False if only the axis is known, and `sign` is assumed.
    """

    axis: int
    sign: int
    readout_seconds: float
    voxel_to_world: np.ndarray
    is_signed: bool = True

    def scale(self, factor: float) -> Self:
        """Return the encoding whose shifts are `factor` times as large; it may be negative."""
        sign = -self.sign if factor < 0 else self.sign
        return replace(self, sign=sign, readout_seconds=abs(factor) * self.readout_seconds)

    @property
    def voxels_per_hz(self) -> np.ndarray:
        """The (3,) displacement per Hz, in voxels of the series."""
        return np.eye(3)[self.axis] * self.sign * self.readout_seconds

    @property
    def mm_per_hz(self) -> np.ndarray:
        """The (3,) displacement per Hz, in world coordinates."""
        return self.voxel_to_world[:3, :3] @ self.voxels_per_hz

    @property
    def displacement_mm_per_hz(self) -> float:
        """The norm of `mm_per_hz`."""
        return float(np.linalg.norm(self.mm_per_hz))

    @property
    def direction(self) -> np.ndarray:
        """The unit vector of `mm_per_hz`."""
        return self.mm_per_hz / self.displacement_mm_per_hz


@dataclass(frozen=True)
class Distortion:
    """The off-resonance field, in the undistorted space of the reference volume."""

    field_hz: Volume

    def compute_shift(self, points: Tensor, encoding: PhaseEncoding) -> tuple[Tensor, Tensor]:
        """Compute the susceptibility displacement at undistorted world coordinates.

        Parameters
        ----------
        points : Tensor, shape (..., 3)
            World coordinates.
        encoding : PhaseEncoding
            Phase encoding of the series.

        Returns
        -------
        shift : Tensor, shape (..., 3)
            Add to the points' voxel indices after head motion: the field moves with the head, and
            the phase-encoding axis does not.
        jacobian : Tensor, shape (...)
            Multiply the sampled intensities by it.
        """
        to_voxels = np.linalg.inv(self.field_hz.voxel_to_world)
        field = to_tensor(self.field_hz.data, points.device)
        derivative = compute_directional_derivative(field, to_voxels[:3, :3] @ encoding.mm_per_hz)
        voxels = transform_points(to_voxels, points)
        offset_hz, derivative = sample_image(
            torch.stack([field, derivative]), voxels, outside="border"
        )
        shift = offset_hz[..., None] * offset_hz.new_tensor(encoding.voxels_per_hz)
        return shift, (1 + derivative).clamp(min=0)

    def correct(
        self, volume: Volume, encoding: PhaseEncoding, device: torch.device | str = "cpu"
    ) -> Volume:
        """Undistort a volume on the series' grid that has the head position of the reference."""
        shift, jacobian = self.compute_shift(build_world_grid(volume, device), encoding)
        image = to_tensor(volume.data, device)
        values = sample_image(image[None], build_voxel_grid(image.shape, device) + shift)[0]
        return volume.with_data((values * jacobian).cpu().numpy())


def compute_directional_derivative(field: Tensor, direction: np.ndarray) -> Tensor:
    """Differentiate an (x, y, z) field along a (3,) vector of voxels, by central differences."""
    gradient = torch.stack(torch.gradient(field), dim=-1)
    return gradient @ field.new_tensor(direction)
