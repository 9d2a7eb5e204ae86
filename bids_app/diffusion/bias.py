"""The receive coil's bias field in a diffusion scan.

FA and diffusivity do not depend on the field, and predict most of the tissue contrast at b = 0. The
logarithm of the b = 0 signal is therefore fitted as a function of the two, plus a smooth field.
"""

import numpy as np
import torch

from bids_app.diffusion.tensor import TensorFit
from bids_app.imaging.grids import crop_to_mask, unmask_values
from bids_app.imaging.sampling import to_tensor
from bids_app.imaging.segmentation.bias import BiasField, get_sampling_slices
from bids_app.imaging.volume import Volume

REGULARIZATION = 1e-4
ITERATIONS = 8
OUTLIER_SCALE = 0.15  # a log residual of this size halves a voxel's weight
# Relative to the median. Voxels outside this range are noise, or contain much CSF.
DIFFUSIVITY_RANGE = (0.6, 1.5)


def estimate_bias_field(b0: np.ndarray, tensors: TensorFit, mask: Volume) -> np.ndarray:
    """Estimate the smooth multiplicative intensity non-uniformity of a diffusion scan.

    Parameters
    ----------
    b0 : ndarray of shape (voxels,)
        Mean b = 0 signal.
    tensors : TensorFit
        Of the same voxels.
    mask : Volume
        The locations of the voxels.

    Returns
    -------
    ndarray of shape (voxels,)
        The factor to divide the signal by, with a median of 1.
    """
    mask = crop_to_mask(mask, mask.data)
    diffusivity = tensors.diffusivity / (np.median(tensors.diffusivity) or 1)
    is_tissue = (diffusivity > DIFFUSIVITY_RANGE[0]) & (diffusivity < DIFFUSIVITY_RANGE[1])
    slices = get_sampling_slices(mask)
    tissue_mask, log_b0, fa, md = (
        to_tensor(unmask_values(mask, values).data[slices])
        for values in (is_tissue & (b0 > 0), np.log(b0.clip(1e-20)), tensors.fa, diffusivity - 1)
    )
    design = torch.stack([fa**i * md**j for i in range(4) for j in range(4 - i)], dim=-1).double()
    ones = torch.ones(mask.data.shape)
    field, weights = BiasField.create_uniform(ones), tissue_mask
    for _ in range(ITERATIONS if tissue_mask.any() else 0):
        corrected = log_b0 + field.correct(ones, slices).log()
        weighted = (design * weights[..., None]).flatten(0, 2).T
        inverse = torch.linalg.pinv(weighted @ design.flatten(0, 2), hermitian=True)
        contrast = design @ (inverse @ (weighted @ corrected.flatten().double()))
        residuals = corrected - contrast.float()
        weights = tissue_mask / (1 + (residuals / OUTLIER_SCALE) ** 2)
        field = field.update(residuals, weights, slices, REGULARIZATION)
    factors = 1 / field.correct(ones).numpy()[mask.data]
    return factors / np.median(factors)
