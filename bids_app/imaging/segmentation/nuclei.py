"""Segmentation of the subcortical nuclei of a T1w, from probabilistic priors.

The priors are aligned by a local warp at 1 mm. Intensities then separate the nuclei from white
matter and CSF. Boundaries between gray matter structures have no reliable contrast, and follow the
priors.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.filters import gaussian_filter
from bids_app.imaging.grids import get_mask_coordinates, unmask_values
from bids_app.imaging.registration import warp
from bids_app.imaging.registration.normalization import Normalization
from bids_app.imaging.sampling import (
    build_voxel_grid,
    build_world_grid,
    sample_image,
    sample_volume,
    to_tensor,
    transform_points,
)
from bids_app.imaging.segmentation.tissue import WHITE_MATTER_INTENSITY
from bids_app.imaging.tissue_labels import Tissue
from bids_app.imaging.volume import Volume

# The classes of the priors: CSF, the nuclei (labels 1 to 14), cortex and white matter.
CSF, NUCLEI, CORTEX, WHITE, CLASS_COUNT = 0, slice(1, 15), 15, 16, 17

WARP_LEVEL = warp.WarpLevel(1, 6, step=0.7, step_sigma=3.5)
INTENSITY_SCALE = 0.15 * WHITE_MATTER_INTENSITY  # noise and partial volume
CORTEX_WEIGHT = 3.0  # assigns uncertain gray matter to the cortex
MEAN_SIGMA_VOXELS = 3.0  # the thalamus and the putamen brighten toward the internal capsule
POSTERIOR_SIGMA_VOXELS = 0.7


@dataclass(frozen=True)
class NucleusPriors:
    """Class probabilities on a 1 mm grid around the nuclei.

    Attributes
    ----------
    image : Volume
        T1w of the template in which the priors are defined. It defines the grid.
    probabilities : ndarray, shape (CLASS_COUNT, x, y, z)
        Sums to 1 over the classes.
    normalization : Normalization
        Registration of the study's template to the template of `image`.
    """

    image: Volume
    probabilities: np.ndarray
    normalization: Normalization

    def compute_template_points(self, device: torch.device | str = "cpu") -> Tensor:
        """Return the (x, y, z, 3) coordinates of the grid in the study's template."""
        return self.normalization.map_from_template(build_world_grid(self.image, device))


@dataclass(frozen=True)
class NucleusSegmentation:
    """A participant's nuclei.

    Attributes
    ----------
    labels : Volume
        1 + the index in `NUCLEUS_NAMES`, or 0, on the grid of the anatomy.
    correlation : float
        Correlation with the template, in and around the nuclei, after the local warp.
    retained_fractions : ndarray, shape (14,)
        Fraction of each aligned prior that is labeled as a nucleus, or masked as a lesion.
    priors : NucleusPriors
        The priors that were used.
    """

    labels: Volume
    correlation: float
    retained_fractions: np.ndarray
    priors: NucleusPriors


def segment_nuclei(
    anatomy: Anatomy, priors: NucleusPriors, device: torch.device | str = "cpu"
) -> NucleusSegmentation:
    """Segment the thalamus, basal ganglia, hippocampus and amygdala.

    Parameters
    ----------
    anatomy : Anatomy
        Segmented and normalized T1w. Its lesion is excluded. If its normalization is affine, no
        local warp is estimated.
    priors : NucleusPriors
        Shape priors.
    device : torch.device or str
        Compute device.

    Returns
    -------
    NucleusSegmentation
    """
    native_points = anatomy.normalization.map_from_template(priors.compute_template_points(device))
    image = sample_volume(anatomy.brain, native_points)
    weights = 1 - sample_volume(anatomy.lesion, native_points)
    template = to_tensor(priors.image.data, device)
    grid = build_voxel_grid(image.shape, device)
    if anatomy.normalization.warp_to_template is not None:
        grid = grid + register_locally(image, template, weights).movedim(0, -1)
    aligned = sample_image(to_tensor(priors.probabilities, device), grid, outside="border")
    posterior = compute_nucleus_posterior(image, aligned, weights)

    candidates = _select_parenchyma(anatomy.tissue, native_points)
    points = anatomy.normalization.map_to_template(get_mask_coordinates(candidates, device))
    voxels = transform_points(
        np.linalg.inv(priors.image.voxel_to_world), priors.normalization.map_to_template(points)
    )
    values = sample_nucleus_labels(posterior, aligned[NUCLEI], voxels).cpu().numpy()
    labels = unmask_values(candidates, values)

    is_retained = (sample_volume(labels, native_points, "nearest") > 0) | (weights < 1)
    expected = aligned[NUCLEI] > 0.5
    retained_fractions = expected[:, is_retained].sum(1) / expected.sum((1, 2, 3)).clamp(min=1)
    is_near = (aligned[NUCLEI].sum(0) > 0.01) & (weights > 0.99)
    observed, predicted = image[is_near], sample_image(template[None], grid[is_near])[0]
    correlation = cosine_similarity(observed - observed.mean(), predicted - predicted.mean(), dim=0)
    return NucleusSegmentation(labels, float(correlation), retained_fractions.cpu().numpy(), priors)


def register_locally(image: Tensor, template: Tensor, weights: Tensor) -> Tensor:
    """Return the (3, x, y, z) voxel displacement from a normalized `image` to `template`."""
    fixed, moving = (_rescale_intensity(values, weights) for values in (image, template))
    displacement = warp.refine_displacement(
        image.new_zeros(3, 2, 2, 2), fixed, moving, weights, WARP_LEVEL
    )
    return warp.resize_displacement(displacement, image.shape)


def compute_nucleus_posterior(image: Tensor, priors: Tensor, weights: Tensor) -> Tensor:
    """Return the probability that each voxel is in any nucleus.

    Local tissue means are estimated from `image`, where `weights` is positive and `priors`, of
    shape (CLASS_COUNT, x, y, z), is near 1.
    """
    nucleus_prior = priors[NUCLEI].sum(0)
    tissue_priors = torch.stack([priors[CSF], nucleus_prior + priors[CORTEX], priors[WHITE]])
    cores = tissue_priors**4 * weights
    means = (cores * image).sum((1, 2, 3), True) / cores.sum((1, 2, 3), True).clamp(min=1e-6)
    sums, counts = gaussian_filter(torch.stack([cores[1:] * image, cores[1:]]), MEAN_SIGMA_VOXELS)
    gray_mean, white_mean = (sums + 1e-3 * means[1:]) / (counts + 1e-3)

    gray = _compute_likelihood(image - gray_mean)
    white = _compute_likelihood((image - white_mean).clamp(max=0))
    # The CSF class includes partial volumes, up to the midpoint between CSF and gray matter.
    csf = _compute_likelihood((image - means[:2].mean()).clamp(min=0))
    background = CORTEX_WEIGHT * priors[CORTEX] * gray + priors[WHITE] * white + priors[CSF] * csf
    posterior = nucleus_prior * gray / (nucleus_prior * gray + background)
    return gaussian_filter(posterior, POSTERIOR_SIGMA_VOXELS)


def sample_nucleus_labels(posterior: Tensor, nucleus_priors: Tensor, voxels: Tensor) -> Tensor:
    """Return the most probable nucleus at (n, 3) `voxels`, or 0 where `posterior` is <= 0.5."""
    is_nucleus = sample_image(posterior[None], voxels)[0] > 0.5
    labels = is_nucleus.byte()
    labels[is_nucleus] += sample_image(nucleus_priors, voxels[is_nucleus]).max(0).indices.byte()
    return labels


def _select_parenchyma(tissue: Volume, points: Tensor) -> Volume:
    """Return the mask of gray and white matter in the bounding box of (..., 3) world `points`."""
    voxels = transform_points(np.linalg.inv(tissue.voxel_to_world), points).reshape(-1, 3)
    bounds = torch.stack([voxels.amin(0), voxels.amax(0) + 1], 1).clamp(min=0).int()
    box = tuple(slice(start, stop) for start, stop in bounds.tolist())
    mask = np.zeros(tissue.data.shape, bool)
    mask[box] = tissue.data[box] > Tissue.CSF
    return tissue.with_data(mask)


def _compute_likelihood(residuals: Tensor) -> Tensor:
    """Return the unnormalized density of Student's t with 3 degrees of freedom."""
    return (1 + (residuals / INTENSITY_SCALE) ** 2 / 3) ** -2


def _rescale_intensity(image: Tensor, weights: Tensor) -> Tensor:
    """Scale CSF to 0 and white matter to 1. The pallidum, near 1, is not clipped."""
    values = image[(image > 0) & (weights > 0.5)][::7]
    if not len(values):
        return torch.zeros_like(image)
    low, high = values.quantile(values.new_tensor([0.05, 0.9]))
    return ((image - low) / (high - low).clamp(min=1e-6)).clamp(0, 1.1)
