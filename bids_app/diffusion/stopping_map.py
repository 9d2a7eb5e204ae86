"""The stopping criterion of tracking, from tissue labels and anisotropy."""

import numpy as np

from bids_app.diffusion.fibers import Fibers
from bids_app.diffusion.propagation import TrackingTissue
from bids_app.imaging.grids import get_mask_coordinates, unmask_values
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.tissue_labels import Tissue
from bids_app.imaging.volume import Volume

SEED_FA = 0.2
MIN_FA = 0.1
STRONG_FRACTION = 0.3  # three such orthogonal fibers have an FA of 0; noise gives smaller ones
# Voxels with this FA are white matter regardless of the segmentation, so that a few millimeters of
# distortion do not truncate a tract.
WHITE_FA = 0.35


def build_stopping_map(tissue: Volume, mask: Volume, fa: np.ndarray, fibers: Fibers) -> Volume:
    """Combine a tissue segmentation with anisotropy into `TrackingTissue` labels.

    Parameters
    ----------
    tissue : Volume
        Labels of `Tissue`.
    mask : Volume
        The diffusion voxels, in the same world space.
    fa : ndarray of shape (voxels,)
    fibers : Fibers

    Returns
    -------
    Volume
        On the grid of `tissue`.
    """
    brain = tissue.with_data(tissue.data > 0)
    labels = tissue.data[brain.data]
    has_strong_fiber = fibers.fractions.max(axis=1) >= STRONG_FRACTION
    effective_fa = unmask_values(mask, np.maximum(fa, has_strong_fiber * (MIN_FA + SEED_FA) / 2))
    anisotropy = sample_volume(effective_fa, get_mask_coordinates(brain)).numpy()
    cases = {
        TrackingTissue.WHITE: (anisotropy >= WHITE_FA)
        | (labels == Tissue.WHITE) & (anisotropy >= MIN_FA),
        TrackingTissue.CSF: labels == Tissue.CSF,
        TrackingTissue.GRAY: anisotropy >= MIN_FA,
    }
    return unmask_values(
        brain, np.select(list(cases.values()), list(cases), TrackingTissue.END).astype("u1")
    )


def build_uniform_tissue_map(mask: Volume) -> Volume:
    """Label all of `mask` as white matter, so that only anisotropy terminates streamlines."""
    return mask.with_data(mask.data * np.uint8(Tissue.WHITE))
