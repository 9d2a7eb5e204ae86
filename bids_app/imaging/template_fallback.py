"""Anatomy without a T1w, from the template registered to a BOLD or b = 0 volume."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy import ndimage

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.grids import (
    MARGIN_MM,
    crop_to_mask,
    get_mask_coordinates,
    reorient_to_ras,
    resample_to_voxel_size,
    unmask_values,
)
from bids_app.imaging.registration import warp
from bids_app.imaging.registration.normalization import Normalization
from bids_app.imaging.sampling import build_world_grid, sample_volume
from bids_app.imaging.segmentation.bias import correct_bias_field
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.segmentation.regions import (
    label_deep_gray_matter,
    remove_lesion,
    resample_labels,
)
from bids_app.imaging.segmentation.tissue import WHITE_MATTER_INTENSITY, segment_tissues
from bids_app.imaging.volume import Volume

VOXEL_MM = 1.5
DIFFUSION_LEVELS = (warp.WarpLevel(6, 15), warp.WarpLevel(3, 20))
CSF, GRAY, WHITE = 0.2, 0.65, 1.0  # approximate relative T1w intensities
# A voxel is pure CSF if the geometric mean of its b = 0 intensity and its diffusivity is this
# multiple of the median. The intensity alone is also high where distortion compresses the image.
CSF_RATIO = 1.8
GRAY_FA, WHITE_FA = 0.05, 0.35  # the midpoint, 0.2, is the usual white matter threshold


class TensorMaps(NamedTuple):
    """Fractional anisotropy and mean diffusivity, in any unit."""

    fa: Volume
    diffusivity: Volume


def synthesize_t1w_contrast(reference: Volume, tensor_maps: TensorMaps | None = None) -> Volume:
    """Synthesize a skull-stripped T1w from a BOLD or b = 0 `reference`."""
    reference = reorient_to_ras(reference)
    mask = compute_epi_mask(reference)
    values = correct_bias_field(reference.with_data(reference.data * mask.data)).data[mask.data]
    if tensor_maps is None:
        synthetic_t1w = np.interp(values, np.quantile(values, [0.1, 0.97]), [WHITE, CSF])
    else:
        interior = ndimage.binary_erosion(mask.data, border_value=1)  # FA at the border is noise
        points = get_mask_coordinates(mask)
        fa, diffusivity = (sample_volume(image, points).numpy() for image in tensor_maps)
        fa *= interior[mask.data]
        fluid_score = np.sqrt((values * diffusivity).clip(0))
        tissue_fraction = np.interp(fluid_score / np.median(fluid_score), [1, CSF_RATIO], [1, 0])
        synthetic_t1w = CSF + tissue_fraction * (
            np.interp(fa, [GRAY_FA, WHITE_FA], [GRAY, WHITE]) - CSF
        )
    return unmask_values(mask, (WHITE_MATTER_INTENSITY * synthetic_t1w).astype(np.float32))


def build_fallback_anatomy(
    template: Anatomy, normalization: Normalization, device: torch.device | str = "cpu"
) -> Anatomy:
    """Resample a template's anatomy to native space, on a grid that covers the whole brain."""
    coarse = resample_to_voxel_size(template.mask, 4.0)
    extent = normalization.map_from_template(
        get_mask_coordinates(coarse.with_data(coarse.data > 0))
    ).numpy()
    low, high = np.floor(extent.min(0) - MARGIN_MM), extent.max(0) + MARGIN_MM
    shape = np.ceil((high - low) / VOXEL_MM).astype(int)
    grid = Volume(np.empty(shape, bool), from_matvec(np.eye(3) * VOXEL_MM, low))
    points = normalization.map_to_template(build_world_grid(grid, device))
    in_mask = sample_volume(template.mask, points, "nearest") > 0
    mask, points = grid.with_data(in_mask.cpu().numpy()), points[in_mask]
    brain = unmask_values(mask, sample_volume(template.brain, points).cpu().numpy())
    tissue = resample_labels(template.tissue, mask, points)
    regions = {
        name: resample_labels(labels, mask, points) for name, labels in template.regions.items()
    }
    return Anatomy(brain, mask, tissue, regions, normalization, has_t1w=False)


def apply_lesion_mask(template: Anatomy, participant: Anatomy) -> Anatomy:
    """Warp a participant's lesion to `template` and remove it from its tissues and regions."""
    points = template.normalization.map_to_template(get_mask_coordinates(template.mask))
    lesion = resample_labels(
        participant.lesion, template.mask, participant.normalization.map_from_template(points)
    )
    return replace(
        template,
        tissue=template.tissue.with_data(template.tissue.data * ~lesion.data),
        regions={
            name: remove_lesion(labels, labels, lesion) for name, labels in template.regions.items()
        },
    )


def apply_dwi_segmentation(anatomy: Anatomy, synthetic_t1w: Volume) -> Anatomy:
    """Replace the template's brain and tissue labels by the DWI's, within its field of view."""
    points = get_mask_coordinates(anatomy.mask)
    coverage = sample_volume(synthetic_t1w.with_data(synthetic_t1w.data > 0), points).numpy()
    values = sample_volume(synthetic_t1w, points).numpy() / np.maximum(coverage, 0.5)
    classes = 1 + np.digitize(
        values / WHITE_MATTER_INTENSITY, [(CSF + GRAY) / 2, (GRAY + WHITE) / 2]
    )

    def merge_values(dwi_values: np.ndarray, template_image: Volume) -> Volume:
        merged = np.where(coverage > 0.5, dwi_values, template_image.data[anatomy.mask.data])
        return unmask_values(anatomy.mask, merged.astype(template_image.data.dtype))

    return replace(
        anatomy,
        brain=merge_values(values, anatomy.brain),
        tissue=merge_values(classes, anatomy.tissue),
    )


def segment_template(
    template: Volume, structures: Volume, labels: dict[str, Volume], normalization: Normalization
) -> Anatomy:
    """Segment a skull-stripped template, and resample atlas `labels` to it without fitting them."""
    head = reorient_to_ras(template)
    head = crop_to_mask(head, head.data > 0, MARGIN_MM)
    mask = head.with_data(head.data > 0)
    points = get_mask_coordinates(mask)
    brain, tissue = segment_tissues(head, head, mask)
    tissue = label_deep_gray_matter(tissue, resample_labels(structures, mask, points))
    regions = {name: resample_labels(image, mask, points) for name, image in labels.items()}
    return Anatomy(brain, mask, tissue, regions, normalization, has_t1w=False)
