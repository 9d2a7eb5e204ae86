"""Joint tissue segmentation and bias field estimation of a T1w, on a subsample of its voxels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from bids_app.imaging.filters import gaussian_filter
from bids_app.imaging.segmentation.bias import BiasField, get_sampling_slices
from bids_app.imaging.volume import Volume

CLASS_QUANTILES = (0.05, 0.4, 0.85)  # template intensity quantile of each class
PRIOR_FLOOR = 0.1  # prior of a class where the template has none of it
ITERATION_COUNT = 15
BIAS_REGULARIZATION = 1e-4  # with less, the field absorbs intensity differences within gray matter
LOCAL_SIGMA_MM = 6.0  # spatial scale of the intensity variation within gray and white matter
WHITE_MATTER_INTENSITY = 1000.0
MAX_INTENSITY = 30_000.0  # fits in 16 bits


def segment_tissues(
    brain: Volume, warped_template: Volume, mask: Volume, device: torch.device | str = "cpu"
) -> tuple[Volume, Volume]:
    """Correct the bias field of a T1w and segment it into CSF, gray and white matter.

    Parameters
    ----------
    brain : Volume
        Skull-stripped T1w.
    warped_template : Volume
        The template on the same grid, used as a prior. Without it, a field flexible enough for a
        multichannel coil would brighten the cortex and darken deep white matter.
    mask : Volume
        Boolean mask of the voxels to segment.
    device : torch.device or str
        Compute device.

    Returns
    -------
    corrected : Volume
        Bias-corrected image, with white matter at `WHITE_MATTER_INTENSITY`.
    tissue : Volume
        `Tissue` labels, 0 outside `mask`.
    """
    image, template, brain_mask = (
        torch.as_tensor(np.ascontiguousarray(volume.data), device=device)
        for volume in (brain, warped_template, mask)
    )
    slices = get_sampling_slices(brain)
    sample_mask = brain_mask[slices] & (image[slices] > 0)
    field, means = _fit_mixture(
        image, slices, sample_mask, _compute_priors(template[slices][sample_mask])
    )
    image = field.correct(image)

    sigma = LOCAL_SIGMA_MM / brain.voxel_mm / [axis_slice.step for axis_slice in slices]
    tissue = brain_mask.byte()
    for threshold in _compute_local_thresholds(image[slices], sample_mask, means, sigma):
        upsampled = interpolate(threshold[None, None], image.shape, mode="trilinear")[0, 0]
        tissue += brain_mask & (image > upsampled)
    image = (image * (WHITE_MATTER_INTENSITY / means[-1])).clamp(max=MAX_INTENSITY)
    return brain.with_data(image.cpu().numpy()), brain.with_data(tissue.cpu().numpy())


def _compute_priors(template: Tensor) -> Tensor:
    """Return (3, voxels) class priors, interpolated linearly in template intensity."""
    csf, gray, white = template.quantile(template.new_tensor(CLASS_QUANTILES))
    csf_prior = ((gray - template) / (gray - csf)).nan_to_num().clamp(0, 1)
    white_prior = ((template - gray) / (white - gray)).nan_to_num().clamp(0, 1)
    return torch.stack([csf_prior, 1 - csf_prior - white_prior, white_prior])


def _fit_mixture(
    image: Tensor, slices: tuple[slice, ...], sample_mask: Tensor, priors: Tensor
) -> tuple[BiasField, Tensor]:
    """Alternate EM updates of a three-class Gaussian mixture with bias field updates."""
    field, posterior = BiasField.create_uniform(image), priors
    weights, residuals = torch.zeros_like(image[slices]), torch.zeros_like(image[slices])
    for _ in range(ITERATION_COUNT):
        values = field.correct(image, slices)[sample_mask]
        counts = posterior.sum(1, keepdim=True) + 1e-3
        means = posterior @ values[:, None] / counts
        errors = values - means
        variances = (posterior * errors**2).sum(1, keepdim=True) / counts + (0.01 * means[-1]) ** 2
        negative_log_likelihood = (variances.log() + errors**2 / variances) / 2
        posterior = ((priors + PRIOR_FLOOR).log() - negative_log_likelihood).softmax(0)
        gains = (posterior * means / variances)[1:]  # CSF is too dark to inform the field
        weights[sample_mask] = (gains * means[1:]).sum(0)
        residuals[sample_mask] = (gains * errors[1:]).sum(0) / weights[sample_mask].clamp(min=1e-6)
        field = field.update(residuals, weights, slices, BIAS_REGULARIZATION)
    return field, means[:, 0]


def _compute_local_thresholds(
    image: Tensor, brain_mask: Tensor, means: Tensor, sigma: np.ndarray
) -> Tensor:
    """Return the CSF/GM and GM/WM thresholds: the midpoints of the local class means."""
    classes = torch.bucketize(image.contiguous(), (means[:-1] + means[1:]) / 2)
    class_masks = torch.stack([brain_mask & (classes == label) for label in (1, 2)]).float()
    sums, counts = gaussian_filter(torch.stack([class_masks * image, class_masks]), sigma)
    gray, white = (sums + 0.01 * means[1:, None, None, None]) / (counts + 0.01)
    return torch.stack([means[0] + gray, gray + white]) / 2
