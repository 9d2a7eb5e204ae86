"""Gradient tables, with directions in world space."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

MAX_UNWEIGHTED_B = 50  # scanners write b = 0 as 1.29, 5 or 10
SHELL_GAP_B = 80  # consecutive sorted b-values within a shell differ by less
SAME_DIRECTION_DEGREES = 3  # tolerance for a repeated direction that head motion rotated
MIN_TENSOR_DIRECTIONS = 6
MIN_TISSUE_DIFFUSIVITY = 4e-4  # mm²/s, half that of a brain
MIN_B0_RATIO = 1.5  # of b = 0 to a shell of 1000 s/mm² or more; a brain gives over 2
B0_TOLERANCE = 0.25  # relative difference between the b = 0 volumes of one series


@dataclass(frozen=True)
class GradientTable:
    """The diffusion encoding of a series.

    Attributes
    ----------
    bvals : ndarray of shape (volumes,)
        In s/mm²; exactly 0 for unweighted volumes.
    directions : ndarray of shape (volumes, 3)
        Unit vectors in world space; 0 for unweighted volumes.

    Examples
    --------
    >>> table = GradientTable(np.array([0, 1000, 1005, 2000]), np.r_[np.zeros((1, 3)), np.eye(3)])
    >>> [shell.tolist() for shell in table.shells]
    [[0], [1, 2], [3]]
    """

    bvals: np.ndarray
    directions: np.ndarray

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Concatenate `tables` along the volume axis."""
        bvals = np.concatenate([table.bvals for table in tables])
        return cls(bvals, np.concatenate([table.directions for table in tables]))

    def __len__(self) -> int:
        return len(self.bvals)

    def __getitem__(self, volumes: np.ndarray) -> Self:
        return type(self)(self.bvals[volumes], self.directions[volumes])

    @property
    def dwi_mask(self) -> np.ndarray:
        """The mask of diffusion-weighted volumes."""
        return self.bvals > 0

    @property
    def shells(self) -> list[np.ndarray]:
        """The indices of each shell's volumes, by increasing b-value; b = 0 counts as a shell."""
        order = np.argsort(self.bvals, kind="stable")
        bvals = self.bvals[order]
        gaps = (np.diff(bvals) > SHELL_GAP_B) | (np.diff(np.sign(bvals)) > 0)
        return [np.sort(shell) for shell in np.split(order, np.flatnonzero(gaps) + 1)]

    @property
    def direction_count(self) -> int:
        """The number of distinct axes, over all shells."""
        axes = self.directions[self.dwi_mask]
        repeats = np.abs(axes @ axes.T) > np.cos(np.radians(SAME_DIRECTION_DEGREES))
        return int((~np.tril(repeats, -1).any(axis=1)).sum())

    @property
    def supports_tensor_fit(self) -> bool:
        """Whether the directions give a full-rank design matrix for the tensor."""
        if self.direction_count < MIN_TENSOR_DIRECTIONS:
            return False
        return bool(np.linalg.matrix_rank(compute_quadratic_terms(self.directions), rtol=0.02) == 6)

    def rotate(self, rotations: np.ndarray) -> Self:
        """Rotate the directions by one 3 x 3 matrix, or by (volumes, 3, 3) matrices."""
        return type(self)(self.bvals, (rotations @ self.directions[..., None])[..., 0])


def find_unlabeled_b0(
    bvals: np.ndarray, has_direction: np.ndarray, mean_signals: np.ndarray
) -> np.ndarray:
    """Return which volumes with b > 0 and no direction have the signal of b = 0.

    A trace image is no brighter than its shell. Where some volumes are labeled b = 0, their signal
    must be matched too, which excludes derived maps on another scale, such as ADC.
    """
    lowest_b = bvals[has_direction].min()
    lowest_shell = has_direction & (bvals < lowest_b + SHELL_GAP_B)
    min_ratio = min(np.exp(MIN_TISSUE_DIFFUSIVITY * lowest_b), MIN_B0_RATIO)
    is_b0 = mean_signals > min_ratio * np.median(mean_signals[lowest_shell])
    if (bvals == 0).any():
        is_b0 &= np.isclose(mean_signals, np.median(mean_signals[bvals == 0]), rtol=B0_TOLERANCE)
    return is_b0 & (bvals > 0) & ~has_direction


def compute_quadratic_terms(directions: np.ndarray) -> np.ndarray:
    """Return the (n, 6) factors of a symmetric matrix's xx, yy, zz, xy, xz and yz in `g' D g`."""
    x, y, z = directions.T
    return np.stack([x * x, y * y, z * z, 2 * x * y, 2 * x * z, 2 * y * z], axis=1)


def extract_rotation(matrices: np.ndarray) -> np.ndarray:
    """Return the orthogonal (..., 3, 3) matrices nearest to the linear part of affine ones."""
    left, _, right = np.linalg.svd(matrices[..., :3, :3])
    return left @ right


def generate_hemisphere_directions(count: int) -> np.ndarray:
    """Return (count, 3) unit vectors, uniform over z > 0, on a Fibonacci spiral."""
    z = (np.arange(count) + 0.5) / count
    azimuth = np.pi * (3 - np.sqrt(5)) * np.arange(count)
    radius = np.sqrt(1 - z**2)
    return np.stack([radius * np.cos(azimuth), radius * np.sin(azimuth), z], axis=1)
