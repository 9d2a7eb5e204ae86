"""Replacement of an atlas's subcortical regions by the participant's segmented nuclei."""

import numpy as np

from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.segmentation.nuclei import NUCLEI, NucleusPriors
from bids_app.imaging.volume import Volume

MIN_NUCLEUS_COVERAGE = 0.6  # fraction of a nucleus that its region must cover
MIN_REGION_COVERAGE = 1 / 3  # fraction of a region that its nuclei must cover
MIN_SUBDIVISION_FRACTION = 0.5  # a region with this fraction in a nucleus is a part of it


def match_nuclei(labels: Volume, priors: NucleusPriors) -> np.ndarray:
    """Find the atlas region that corresponds to each nucleus, by overlap in the template.

    A region may consist of several nuclei, like a striatum. A nucleus that the atlas divides, or
    that is a small part of a larger region, has no match.

    Parameters
    ----------
    labels : Volume
        Atlas in template space.
    priors : NucleusPriors
        Priors for that template.

    Returns
    -------
    ndarray of int, shape (14,)
        The atlas label of each nucleus, or 0.
    """
    values = sample_volume(labels, priors.compute_template_points(), "nearest").int().numpy()
    indices, sizes = np.unique(values, return_counts=True)
    overlaps = np.stack(
        [
            np.bincount(np.searchsorted(indices, values[mask]), minlength=len(indices))
            for mask in priors.probabilities[NUCLEI] > 0.5
        ]
    )
    is_match = overlaps >= MIN_NUCLEUS_COVERAGE * overlaps.sum(1, keepdims=True)
    is_subdivision = (overlaps >= MIN_SUBDIVISION_FRACTION * sizes) & (indices > 0) & ~is_match
    # A region that overlaps a divided nucleus would lose its part of it.
    is_match &= ~is_match[is_subdivision.any(1)].any(0)
    is_match &= (overlaps * is_match).sum(0) >= MIN_REGION_COVERAGE * sizes
    return is_match @ indices


def replace_nuclei(
    warped: Volume, nuclei: Volume, matched_indices: np.ndarray, cortical_indices: np.ndarray
) -> Volume:
    """Give the regions `matched_indices` of a warped atlas the shapes of the `nuclei`.

    Nuclei take voxels from cortical regions, but not from other regions that have no match.
    """
    labels = np.where(np.isin(warped.data, matched_indices), 0, warped.data)
    voxels = np.nonzero(nuclei.data)
    current, replacement = labels[voxels], matched_indices[nuclei.data[voxels] - 1]
    is_replaced = (replacement > 0) & np.isin(current, [0, *cortical_indices])
    labels[voxels] = np.where(is_replaced, replacement, current)
    return warped.with_data(labels)
