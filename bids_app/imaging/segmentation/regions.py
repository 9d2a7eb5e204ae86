"""Refinement of warped atlas regions to a participant's gray matter.

A warped cortical region lies partly in white matter or CSF, and partly across a sulcus. Cortical
labels are therefore diffused with an intensity-dependent conductance, along gyri and not across
sulci, and each cortical voxel is assigned the label with the highest concentration.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from bids_app.imaging.filters import build_gaussian_matrices, filter_axes, gaussian_filter
from bids_app.imaging.grids import unmask_values
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.tissue_labels import Tissue
from bids_app.imaging.volume import Volume

WARP_ERROR_MM = 1.5
MIN_CORTEX_PRIOR = 0.05  # reached about 3 mm from the template's cortex
MEMBRANE_MM = 1.0  # dura and vessels have the intensity of gray matter, but are thinner than this
DIFFUSION_SIGMA_MM, DIFFUSION_STEP_COUNT = 1.0, 6
DIFFUSION_RADIUS_MM = 4.0
SULCUS_INTENSITY_RATIO = 0.7  # fraction of gray matter intensity below which conductance is minimal
MAX_LESIONED_FRACTION = 0.5  # a region with a larger lesioned fraction is removed
MIN_RETAINED_FRACTION = 0.5  # a region that would shrink below this keeps its warped labels


class Structure(IntEnum):
    """Gray matter compartments, which are adjacent and have similar intensities."""

    CORTEX = 1
    DEEP_GRAY = 2
    HINDBRAIN = 3


@dataclass(frozen=True)
class Cortex:
    """The participant's cortex mask, the warped template's, and the label conductance."""

    mask: np.ndarray
    template_mask: np.ndarray
    conductance: Tensor


def resample_labels(labels: Volume, mask: Volume, points: Tensor) -> Volume:
    """Assign the voxels of `mask` the nearest labels at their (n, 3) coordinates `points`."""
    values = sample_volume(labels, points, "nearest").cpu().numpy()
    return unmask_values(mask, values.astype(labels.data.dtype))


def replace_deep_gray_matter(structures: Volume, nuclei: Volume) -> Volume:
    """Replace the deep gray matter of warped `Structure` labels by the nonzero `nuclei`."""
    others = structures.data * (structures.data != Structure.DEEP_GRAY)
    return structures.with_data(np.where(nuclei.data, np.uint8(Structure.DEEP_GRAY), others))


def label_deep_gray_matter(tissue: Volume, structures: Volume) -> Volume:
    """Label deep nuclei as gray matter: thalamus and pallidum are almost as bright as white."""
    is_deep_white = (structures.data == Structure.DEEP_GRAY) & (tissue.data == Tissue.WHITE)
    return tissue.with_data(np.where(is_deep_white, np.uint8(Tissue.GRAY), tissue.data))


def segment_cortex(
    brain: Volume, tissue: Volume, structures: Volume, device: torch.device | str = "cpu"
) -> Cortex:
    """Separate the cortex from other gray matter, using the warped `Structure` labels."""

    def smooth_mask(mask: np.ndarray, sigma_mm: float) -> Tensor:
        return gaussian_filter(
            torch.as_tensor(mask, device=device).float(), sigma_mm / brain.voxel_mm
        )

    gray, template_mask = tissue.data == Tissue.GRAY, structures.data == Structure.CORTEX
    prior = smooth_mask(template_mask, WARP_ERROR_MM)
    noncortical_prior = smooth_mask(structures.data > Structure.CORTEX, WARP_ERROR_MM)
    is_cortex = prior > noncortical_prior.clamp(min=MIN_CORTEX_PRIOR)
    is_cortex &= smooth_mask(tissue.data >= Tissue.GRAY, MEMBRANE_MM) > 0.5
    sulcus_intensity = SULCUS_INTENSITY_RATIO * float(brain.data[gray].mean())
    white_intensity = float(brain.data[tissue.data == Tissue.WHITE].mean())
    intensity = (torch.as_tensor(brain.data, device=device) - sulcus_intensity) / (
        white_intensity - sulcus_intensity
    )
    # The prior excludes deep white matter, which would connect distant gyri.
    conductance = intensity.clamp(0.02, 1) ** 2 * (2 * prior).clamp(1e-3, 1)
    return Cortex(gray & is_cortex.cpu().numpy(), template_mask, conductance)


def fit_regions(
    labels: Volume,
    tissue: Volume,
    cortex: Cortex,
    cortical_indices: np.ndarray,
    parenchyma_indices: np.ndarray,
) -> Volume:
    """Fit warped cortical regions to the cortex, and remove CSF from parenchymal regions.

    Parameters
    ----------
    labels, tissue : Volume
        The warped atlas and the `Tissue` labels, on one grid.
    cortex : Cortex
        Output of `segment_cortex`.
    cortical_indices, parenchyma_indices : ndarray of int
        Labels of the cortical regions, and of all regions that contain no CSF. Other regions, such
        as ventricles, are not modified.

    Returns
    -------
    Volume
        The fitted labels.
    """
    warped = np.where(
        np.isin(labels.data, parenchyma_indices) & (tissue.data == Tissue.CSF), 0, labels.data
    )
    # Number the cortical regions from 2. Cortex that the atlas does not label competes as 1.
    atlas_indices = np.concatenate([[0, 0], np.sort(cortical_indices)]).astype(warped.dtype)
    is_cortical = np.isin(warped, cortical_indices)
    seeds = cortex.template_mask.astype(np.int32)
    seeds[is_cortical] = np.searchsorted(atlas_indices, warped[is_cortical])
    fitted = _diffuse_labels(seeds, cortex.conductance, labels.voxel_mm) * cortex.mask

    seed_counts, fitted_counts = (
        np.bincount(image[cortex.mask], minlength=len(atlas_indices)) for image in (seeds, fitted)
    )
    is_shrunk = np.isin(
        warped, atlas_indices[2:][(fitted_counts <= MIN_RETAINED_FRACTION * seed_counts)[2:]]
    )
    keep_warped = (warped > 0) & ~is_cortical | is_shrunk
    return labels.with_data(np.where(keep_warped, warped, atlas_indices[fitted]))


def remove_lesion(regions: Volume, warped: Volume, lesion: Volume) -> Volume:
    """Remove `lesion` from `regions`, and every region of `warped` that is mostly lesioned."""
    indices, lesion_counts = np.unique(warped.data[lesion.data], return_counts=True)
    removed_indices = indices[
        lesion_counts > MAX_LESIONED_FRACTION * np.bincount(warped.data.ravel())[indices]
    ]
    return regions.with_data(
        np.where(lesion.data | np.isin(regions.data, removed_indices), 0, regions.data)
    )


def _diffuse_labels(seeds: np.ndarray, conductance: Tensor, voxel_mm: np.ndarray) -> np.ndarray:
    """Diffuse each label of `seeds`, and return the most concentrated label at each voxel."""
    sigma = DIFFUSION_SIGMA_MM / voxel_mm
    sources = torch.as_tensor(seeds, device=conductance.device)
    normalizer = gaussian_filter(conductance, sigma)
    max_concentration, labels = torch.zeros_like(conductance), torch.zeros_like(sources)
    for label, box in _iterate_bounding_boxes(
        seeds, np.ceil(DIFFUSION_RADIUS_MM / voxel_mm).astype(int)
    ):
        concentration = (sources[box] == label).float()
        smoothing = build_gaussian_matrices(concentration, sigma, concentration.shape)
        box_conductance, box_normalizer = conductance[box].clone(), normalizer[box].clone()
        for _ in range(DIFFUSION_STEP_COUNT):
            concentration = filter_axes(concentration.mul_(box_conductance), smoothing)
            # The threshold prevents decay to denormal numbers, which are slow.
            torch.threshold_(concentration.div_(box_normalizer), 1e-6, 0)
        labels[box].masked_fill_(concentration > max_concentration[box], label)
        max_concentration[box].clamp_(min=concentration)
    return labels.cpu().numpy()


def _iterate_bounding_boxes(
    labels: np.ndarray, margins: np.ndarray
) -> Iterator[tuple[int, tuple[slice, ...]]]:
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box is not None:
            yield (
                label,
                tuple(
                    slice(max(s.start - m, 0), s.stop + m)
                    for s, m in zip(box, margins, strict=True)
                ),
            )
