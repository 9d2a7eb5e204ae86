"""Native-space parcellations from atlases in template space."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.grids import get_mask_coordinates
from bids_app.imaging.segmentation.nuclei import NucleusSegmentation
from bids_app.imaging.segmentation.nucleus_regions import match_nuclei, replace_nuclei
from bids_app.imaging.segmentation.regions import (
    fit_regions,
    label_deep_gray_matter,
    remove_lesion,
    replace_deep_gray_matter,
    resample_labels,
    segment_cortex,
)
from bids_app.imaging.volume import Volume


class Parcellation(Protocol):
    """The part of `bids_app.atlases.Atlas` that region fitting uses."""

    @property
    def name(self) -> str:
        """The key in `Anatomy.regions`."""

    @property
    def labels(self) -> Volume:
        """The label image in template space."""

    @property
    def cortical_indices(self) -> np.ndarray:
        """The labels of the cortical regions."""

    @property
    def parenchyma_indices(self) -> np.ndarray:
        """The labels of the regions that contain no CSF."""


def fit_atlases(
    anatomy: Anatomy,
    structures: Volume,
    atlases: Sequence[Parcellation],
    device: torch.device | str = "cpu",
    nuclei: NucleusSegmentation | None = None,
) -> Anatomy:
    """Warp atlases to native space and fit them to the participant's gray matter.

    Parameters
    ----------
    anatomy : Anatomy
        Segmented and normalized anatomy.
    structures : Volume
        `Structure` labels in template space.
    atlases : sequence of Parcellation
        Atlases in template space.
    device : torch.device or str
        Compute device.
    nuclei : NucleusSegmentation, optional
        Replaces the deep gray matter of `structures`, and the corresponding regions of each atlas.

    Returns
    -------
    Anatomy
        With `regions` set, and the deep nuclei labeled as gray matter.
    """
    mask, lesion = anatomy.mask, anatomy.lesion
    points = anatomy.normalization.map_to_template(get_mask_coordinates(mask, device))
    structures = resample_labels(structures, mask, points)
    if nuclei is not None:
        structures = replace_deep_gray_matter(structures, nuclei.labels)
    tissue = label_deep_gray_matter(anatomy.tissue, structures)
    cortex = segment_cortex(anatomy.brain, tissue, structures, device)
    regions = {}
    for atlas in atlases:
        warped = resample_labels(atlas.labels, mask, points)
        seeds = warped
        if nuclei is not None:
            matched_indices = match_nuclei(atlas.labels, nuclei.priors)
            seeds = replace_nuclei(warped, nuclei.labels, matched_indices, atlas.cortical_indices)
        fitted = fit_regions(
            seeds, tissue, cortex, atlas.cortical_indices, atlas.parenchyma_indices
        )
        regions[atlas.name] = remove_lesion(fitted, warped, lesion)
    return replace(anatomy, tissue=tissue, regions=regions)
