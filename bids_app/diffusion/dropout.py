"""Detection and replacement of slices with motion-induced signal dropout.

Dropout mimics fast diffusion along the slice's gradient, and thus a fiber. The slice is replaced by
a prediction from the other volumes of its shell (Andersson et al., 2016).
"""

import numpy as np
import torch

from bids_app.diffusion.acquisition import Acquisition
from bids_app.imaging.grids import get_mask_coordinates
from bids_app.imaging.sampling import sample_volume, transform_points

MIN_VOLUMES = 10  # per shell, to estimate the variance of its slices
MIN_SLICE_FRACTION = 0.25  # of the largest slice's brain area; smaller slices are too variable
MIN_LOSS = 0.2
MIN_Z_SCORE = 4
SD_PER_MAD = 1.4826
NOISE_VARIANCE = 0.1  # of the Gaussian process: not explained by neighboring directions


def replace_dropouts(acquisition: Acquisition, slice_axis: int, device: torch.device) -> list[bool]:
    """Replace the slices with signal dropout in `acquisition.data`, in place.

    Parameters
    ----------
    acquisition : Acquisition
        With its estimated motion.
    slice_axis : int
        Voxel axis.
    device : torch.device

    Returns
    -------
    list of bool
        For each slice that was tested, whether it was replaced.
    """
    mask, gradients = acquisition.mask, acquisition.gradients
    voxels, points = np.argwhere(mask.data), get_mask_coordinates(mask, device)
    flags = []
    for shell in gradients.shells:
        if len(shell) < MIN_VOLUMES or not gradients.dwi_mask[shell[0]]:
            continue
        slices, dropout_mask = _find_dropout_slices(acquisition, shell, slice_axis, device)
        flags += dropout_mask.ravel().tolist()
        for row, column in np.argwhere(dropout_mask):
            volume, valid_volumes = shell[row], shell[~dropout_mask[:, column]]
            slice_mask = voxels[:, slice_axis] == slices[column]
            reference_points = transform_points(
                np.linalg.inv(acquisition.motion[volume]), points[slice_mask]
            )
            values = (
                torch.stack(list(acquisition.sample_volumes(valid_volumes, reference_points)))
                .cpu()
                .numpy()
            )
            weights = _compute_prediction_weights(
                gradients.directions[valid_volumes], gradients.directions[volume]
            )
            acquisition.data[volume, *voxels[slice_mask].T] = weights @ values
    return flags


def _find_dropout_slices(
    acquisition: Acquisition, shell: np.ndarray, slice_axis: int, device: torch.device
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the tested slices, and their (volumes, slices) dropout mask."""
    mask = acquisition.mask
    mean = acquisition.average_volumes(shell[:: len(shell) // MIN_VOLUMES], mask, device)
    voxels, points = np.argwhere(mask.data)[::7], get_mask_coordinates(mask, device)[::7]
    voxel_counts = np.bincount(voxels[:, slice_axis])
    slices = np.flatnonzero(voxel_counts >= MIN_SLICE_FRACTION * voxel_counts.max())
    reference_points = transform_points(np.linalg.inv(acquisition.motion[shell]), points)
    is_inside = sample_volume(mask, reference_points).cpu().numpy() > 0.99
    expected = sample_volume(mean, reference_points).cpu().numpy()
    observed = acquisition.data[shell[:, None], *voxels.T]
    slice_masks = (voxels[:, slice_axis, None] == slices).astype(np.float32)
    ratios = ((observed * is_inside) @ slice_masks + 1e-20) / (
        (expected * is_inside) @ slice_masks + 1e-20
    )
    losses = 1 - ratios / np.median(ratios, axis=0)
    std = SD_PER_MAD * np.median(np.abs(losses), axis=0)
    return slices, losses > np.maximum(MIN_LOSS, MIN_Z_SCORE * std)


def _compute_prediction_weights(
    known_directions: np.ndarray, target_direction: np.ndarray
) -> np.ndarray:
    """Return the Gaussian process weights that predict the signal along `target_direction`."""
    directions = np.vstack([known_directions, target_direction])
    # Constant plus angular kernel.
    covariance = 100 + np.exp(2 * ((directions @ known_directions.T) ** 2 - 1))
    return np.linalg.solve(
        covariance[:-1] + NOISE_VARIANCE * np.eye(len(known_directions)), covariance[-1]
    )
