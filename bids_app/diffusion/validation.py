"""Verify a gradient table against the signal, and correct it where the error is unambiguous."""

from dataclasses import replace

import numpy as np
import torch

from bids_app.diffusion.coherence import CoherenceResult, check_coherence
from bids_app.diffusion.gradients import GradientTable
from bids_app.errors import UnusableDataError
from bids_app.imaging.volume import Volume

MIN_SIGNIFICANT_FRACTION = 0.005  # five times the chance level; a brain gives about 0.4
MIN_INFORMATIVE_B = 500  # below it, even a correct table explains little
MIN_DIFFUSIVITY = 1e-4  # mm²/s; a brain's signal decays several times faster with b
MIN_LENGTH_RANGE = 0.1  # vectors whose lengths differ by less encode no second shell


def validate_bvals(
    gradients: GradientTable, vector_lengths: np.ndarray, mean_signals: np.ndarray
) -> GradientTable:
    """Verify b-values against the signal, and rescale them if the vector lengths encode shells.

    Some scanners write one b-value for all shells, and shorten the vectors of the lower ones. The
    b-values are then scaled by the squares of `vector_lengths`.

    Parameters
    ----------
    gradients : GradientTable
    vector_lengths : ndarray of shape (volumes,)
        Norms of the b-vectors before normalization.
    mean_signals : ndarray of shape (volumes,)
        Mean signal in the brain.

    Returns
    -------
    GradientTable
    """
    dwi_mask = gradients.dwi_mask
    if not dwi_mask.any():
        return gradients
    min_b0 = np.median(mean_signals[dwi_mask] * np.exp(MIN_DIFFUSIVITY * gradients.bvals[dwi_mask]))
    if np.any(mean_signals[~dwi_mask] <= min_b0):
        raise UnusableDataError("A volume with b = 0 is as dark as the weighted ones.")
    if np.ptp(vector_lengths[dwi_mask]) < MIN_LENGTH_RANGE * vector_lengths.max():
        return gradients
    scaled = gradients.bvals * (vector_lengths / vector_lengths.max()) ** 2
    decay = -np.log(mean_signals[dwi_mask].clip(1e-20))

    def compute_residual(bvals: np.ndarray) -> float:
        design = np.vander(bvals[dwi_mask] / 1000, 3)
        return np.square(decay - design @ np.linalg.lstsq(design, decay)[0]).sum()

    is_scaled = compute_residual(scaled) < compute_residual(gradients.bvals) / 4
    return replace(gradients, bvals=scaled) if is_scaled else gradients


def validate_directions(
    data: np.ndarray, mask: Volume, gradients: GradientTable, device: torch.device
) -> tuple[GradientTable, CoherenceResult | None]:
    """Correct a flipped or swapped axis of a gradient table.

    Parameters
    ----------
    data : ndarray of shape (volumes, x, y, z)
    mask : Volume
        Brain mask on the grid of `data`.
    gradients : GradientTable
    device : torch.device

    Returns
    -------
    gradients : GradientTable
        Corrected if `coherence.is_incorrect`, otherwise unchanged.
    coherence : CoherenceResult or None
        None if there are too few directions to fit a tensor.

    Raises
    ------
    UnusableDataError
        If the table does not match `data` and no correction is conclusive.
    """
    if not gradients.supports_tensor_fit:
        return gradients, None
    coherence = check_coherence(data, mask, gradients, device)
    is_informative = gradients.bvals.max() >= MIN_INFORMATIVE_B
    if is_informative and coherence.significant_fraction < MIN_SIGNIFICANT_FRACTION:
        raise UnusableDataError(
            "The directions explain the signal no better than chance: they are in the wrong order "
            "or from another scan, or the images are noise."
        )
    if not coherence.is_incorrect:
        return gradients, coherence
    if not coherence.is_conclusive:
        raise UnusableDataError(
            "The directions do not follow the fibers, and no single flip or swap of axes clearly "
            "corrects that."
        )
    return gradients.rotate(coherence.best_transform), coherence
