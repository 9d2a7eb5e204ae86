"""Tissue segmentation and spatial normalization of a T1w."""

import numpy as np
import torch

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.grids import get_mask_coordinates, unmask_values
from bids_app.imaging.registration.normalization import (
    Normalization,
    register_linear,
    register_nonlinear,
)
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.segmentation.bias import correct_bias_field
from bids_app.imaging.segmentation.tissue import segment_tissues
from bids_app.imaging.volume import Volume


def normalize_t1w(
    head: Volume,
    mask: Volume,
    template: Volume,
    *,
    nonlinear: bool = True,
    lesion: Volume | None = None,
    device: torch.device | str = "cpu",
) -> Anatomy:
    """Alternate registration to the template with bias correction and tissue segmentation.

    Parameters
    ----------
    head, mask : Volume
        The T1w and its boolean brain mask, on one grid that is cropped to the brain.
    template : Volume
        Skull-stripped template.
    nonlinear : bool
        Whether to estimate a warp after the affine.
    lesion : Volume, optional
        Boolean mask on the same grid, excluded from registration and segmentation.
    device : torch.device or str
        Compute device.

    Returns
    -------
    Anatomy
        Its `regions` are empty.
    """
    healthy_mask = mask
    if lesion is not None:  # the brain mask includes a cavity, so that lost regions are detected
        healthy_mask, mask = (
            mask.with_data(data) for data in (mask.data & ~lesion.data, mask.data | lesion.data)
        )
    # Some reconstructions, and z-scored images, have negative intensities in CSF.
    offset = min(0.0, float(np.quantile(head.data[healthy_mask.data][::10], 0.01)))
    brain = head.with_data(np.maximum(head.data - offset, 0, dtype=np.float32) * mask.data)
    points = get_mask_coordinates(healthy_mask, device)

    def segment_with_prior(normalization: Normalization) -> tuple[Volume, Volume]:
        prior = sample_volume(template, normalization.map_to_template(points)).cpu().numpy()
        return segment_tissues(brain, unmask_values(healthy_mask, prior), healthy_mask, device)

    bias_corrected = correct_bias_field(brain.with_data(brain.data * healthy_mask.data))
    normalization = register_linear(bias_corrected, template, lesion, device)
    corrected, tissue = segment_with_prior(normalization)
    if nonlinear:
        normalization = register_nonlinear(
            corrected, template, normalization, lesion, device=device
        )
        corrected, tissue = segment_with_prior(normalization)
    return Anatomy(corrected, mask, tissue, {}, normalization, has_t1w=True)
