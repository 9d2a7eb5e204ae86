"""Voxel time series in scanner units, and the selection of valid voxels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_app.errors import ExcludedError

BLOCK_VALUES = 2**18  # temporaries of this size stay in the processor's cache
MATMUL_BLOCK_VOXELS = 4096  # enough for a matrix product to run at full speed
MIN_INTENSITY_FRACTION = 0.3  # of the brain's median; iron-rich nuclei exceed it despite coil bias
MIN_RELATIVE_RANGE = 1e-5  # of the intensity; a smaller range is rounding error


@dataclass(frozen=True)
class VoxelTimeSeries:
    """Each voxel's temporal mean, and the (volumes, voxels) residuals, in scanner units."""

    baseline: np.ndarray
    demeaned: np.ndarray

    @classmethod
    def from_array(cls, values: np.ndarray) -> Self:
        """Take ownership of (volumes, voxels) `values`, and demean them in place."""
        baseline = values.mean(0)
        values -= baseline
        return cls(baseline, values)

    def split_blocks(self) -> list[np.ndarray]:
        """Split `demeaned` by voxel into views of about `BLOCK_VALUES` values."""
        return np.array_split(self.demeaned, 1 + self.demeaned.size // BLOCK_VALUES, axis=1)

    def compute_mean_signal(self, voxels: np.ndarray | slice) -> np.ndarray:
        """Return the mean over `voxels` in each volume."""
        weights = np.zeros_like(self.baseline)
        weights[voxels] = 1
        return (self.demeaned @ weights + float(self.baseline @ weights)) / weights.sum(dtype=float)

    def compute_tsnr(self) -> float:
        """Return the median over voxels of the temporal signal-to-noise ratio."""
        variances = np.einsum("tv,tv->v", self.demeaned, self.demeaned) / len(self.demeaned)
        return float(np.median(self.baseline / np.sqrt(variances)))

    def compute_percent_change(self, operator: np.ndarray, overwrite: bool = False) -> np.ndarray:
        """Apply a (rows, volumes) `operator`, and scale to percent of each voxel's mean.

        With `overwrite`, the result reuses the memory of `demeaned`, which becomes invalid.
        """
        rows, matrix = self.demeaned[: len(operator)], operator.astype(np.float32)
        result = rows if overwrite else np.empty_like(rows)
        for start in range(0, len(self.baseline), MATMUL_BLOCK_VOXELS):
            block = slice(start, start + MATMUL_BLOCK_VOXELS)
            result[:, block] = matrix @ self.demeaned[:, block] * (100 / self.baseline[block])
        return result


def compute_valid_voxel_mask(values: np.ndarray, fov_mask: np.ndarray) -> np.ndarray:
    """Return the voxels in `fov_mask` that are neither constant nor affected by signal dropout.

    Parameters
    ----------
    values : ndarray of shape (volumes, voxels)
        Brain voxels, in scanner units.
    fov_mask : ndarray of bool, shape (voxels,)
        The voxels inside the field of view.

    Returns
    -------
    ndarray of bool, shape (voxels,)
    """
    baseline, ranges = values.mean(0), np.ptp(values, axis=0)
    is_varying = fov_mask & (ranges > MIN_RELATIVE_RANGE * np.abs(baseline))
    if not is_varying.any():
        raise ExcludedError("No voxel of the brain changes over time. Check the image.")
    median_intensity = np.median(baseline[is_varying])
    if median_intensity < 0.1 * np.median(ranges[is_varying]):
        raise ExcludedError(
            "The voxels' means are near zero, so the series has been denoised or standardized "
            "already. Pass the raw or the preprocessed series."
        )
    return is_varying & (baseline > MIN_INTENSITY_FRACTION * median_intensity)
