"""Regional signals from voxel time series, and their functional connectivity."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_app.functional.depth import compute_depth, compute_voxel_weights
from bids_app.imaging.grids import get_mask_coordinates
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.volume import Volume


@dataclass(frozen=True)
class RegionalSignals:
    """Signals of shape (volumes, regions); NaN for a region with insufficient `coverage`.

    `voxels` has each region's column indices in the time series, and is empty where the signal is
    NaN.
    """

    mean: np.ndarray
    trimmed: np.ndarray
    coverage: np.ndarray
    voxels: list[np.ndarray]

    @property
    def voxel_counts(self) -> np.ndarray:
        """The number of voxels that contribute to each region's signal."""
        return np.array([len(columns) for columns in self.voxels])

    def average_voxels(self, values: np.ndarray) -> np.ndarray:
        """Return each region's mean of (valid voxels,) `values`; NaN for a missing region."""
        return np.array(
            [values[columns].mean() if len(columns) else np.nan for columns in self.voxels]
        )


def find_region_members(
    labels: Volume, label_values: np.ndarray, points: Tensor
) -> list[np.ndarray]:
    """Find the points inside each region.

    A region too small to contain a point is assigned the point nearest to its centroid.

    Parameters
    ----------
    labels : Volume
        Integer label image.
    label_values : ndarray of shape (regions,)
        The value of each region in `labels`.
    points : Tensor of shape (voxels, 3)
        World coordinates of `labels`, in mm.

    Returns
    -------
    list of ndarray
        For each region, indices into `points`; empty if `labels` lacks the region.
    """
    point_labels = sample_volume(labels, points, "nearest").cpu().numpy()
    members = [np.flatnonzero(point_labels == label) for label in label_values]
    for region_index in np.flatnonzero([len(indices) == 0 for indices in members]):
        region_mask = labels.with_data(labels.data == label_values[region_index])
        if len(region := get_mask_coordinates(region_mask, points.device)):
            distances = torch.linalg.norm(points - region.mean(0), dim=1)
            members[region_index] = np.array([distances.argmin().item()])
    return members


def extract_regional_signals(
    time_series: np.ndarray,
    valid_voxel_mask: np.ndarray,
    members: list[np.ndarray],
    *,
    depth: str,
    trim: float | None,
    min_coverage: float,
) -> RegionalSignals:
    """Compute the mean and the depth-trimmed mean of each region's voxels.

    Parameters
    ----------
    time_series : ndarray of shape (volumes, valid voxels)
    valid_voxel_mask : ndarray of bool, shape (voxels,)
        The voxels that have a column in `time_series`.
    members : list of ndarray
        For each region, indices into `valid_voxel_mask`.
    depth : str
        Depth measure; see `compute_depth`.
    trim : float or None
        See `compute_voxel_weights`.
    min_coverage : float
        A region with a lower fraction of valid voxels is NaN.

    Returns
    -------
    RegionalSignals
    """
    coverage = np.array(
        [valid_voxel_mask[indices].sum() / max(len(indices), 1) for indices in members]
    )
    columns = valid_voxel_mask.cumsum() - 1
    voxels = [
        columns[indices[valid_voxel_mask[indices] & (fraction >= min_coverage)]]
        for indices, fraction in zip(members, coverage, strict=True)
    ]
    mean, trimmed = np.full((2, len(time_series), len(members)), np.nan)
    for region, region_columns in enumerate(voxels):
        if len(region_columns):
            curves = time_series.take(region_columns, axis=1)
            mean[:, region] = curves.mean(1)
            weights = compute_voxel_weights(curves, compute_depth(curves, depth), trim)
            trimmed[:, region] = curves @ weights.astype(curves.dtype)
    return RegionalSignals(mean, trimmed, coverage, voxels)


def compute_functional_connectivity(signals: np.ndarray) -> np.ndarray:
    """Compute the Pearson correlations between regions.

    Parameters
    ----------
    signals : ndarray of shape (volumes, regions)

    Returns
    -------
    ndarray of shape (regions, regions)
        NaN in the row and the column of a missing or constant region.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.atleast_2d(np.corrcoef(signals, rowvar=False))


def compute_partial_correlation(signals: np.ndarray) -> tuple[np.ndarray, float]:
    """Compute partial correlations from the Ledoit-Wolf covariance, as nilearn does.

    Parameters
    ----------
    signals : ndarray of shape (volumes, regions)
        There may be fewer volumes than regions.

    Returns
    -------
    correlations : ndarray of shape (regions, regions)
        NaN in the row and the column of a missing or constant region, which is not conditioned on.
    shrinkage : float
        The weight of the scaled identity matrix in the covariance, from 0 to 1.
    """
    correlations = np.full((signals.shape[1],) * 2, np.nan)
    if not (is_varying := np.ptp(signals, axis=0) > 0).any():
        return correlations, np.nan
    covariance, shrinkage = _estimate_shrunk_covariance(signals[:, is_varying])
    precision = np.linalg.inv(covariance)
    scales = np.sqrt(precision.diagonal())
    partial = -precision / np.outer(scales, scales)
    np.fill_diagonal(partial, 1)
    correlations[np.ix_(is_varying, is_varying)] = partial
    return correlations, shrinkage


def _estimate_shrunk_covariance(signals: np.ndarray) -> tuple[np.ndarray, float]:
    """Apply Ledoit and Wolf (2004). Importing scikit-learn would take longer than all of FC."""
    centered = signals - signals.mean(0)
    covariance = centered.T @ centered / len(signals)
    target = covariance.diagonal().mean() * np.eye(len(covariance))
    squared_distance = ((covariance - target) ** 2).sum()
    variance = (np.mean((centered**2).sum(1) ** 2) - (covariance**2).sum()) / len(signals)
    shrinkage = float(variance / squared_distance) if variance < squared_distance else 1.0
    return covariance + shrinkage * (target - covariance), shrinkage
