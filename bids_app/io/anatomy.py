"""Reader and writer of anatomical derivatives, which are stored on the input T1w grid."""

from typing import Any

import numpy as np
import pandas as pd

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.grids import (
    MARGIN_MM,
    crop_to_mask,
    get_mask_coordinates,
    reorient_to_ras,
    restore_grid,
    unmask_values,
)
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.tissue_labels import TISSUE_ABBREVIATIONS
from bids_app.imaging.volume import Volume
from bids_app.io.images import read_derivative_volume
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.transforms import read_normalization, write_normalization

TRANSFORMS = (OutputSuffix.TO_TEMPLATE, OutputSuffix.FROM_TEMPLATE)
TISSUE_NAMES = {
    "index": list(map(int, TISSUE_ABBREVIATIONS)),
    "name": list(TISSUE_ABBREVIATIONS.values()),
}
BRAIN_METADATA = {
    "Description": "Bias-corrected brain, scaled so that white matter is near 1000.",
    "SkullStripped": True,
}
MASK_METADATA = {"Description": "Brain mask.", "Type": "Brain"}
TISSUE_METADATA = {"Description": "Tissue classes. The deep nuclei are labeled as gray matter."}
TRANSFORM_METADATA = {"Description": "An ITK composite transform, for antsApplyTransforms."}


def write_anatomy(
    writer: DerivativeWriter, anatomy: Anatomy, t1w: Volume, template: Volume, space: str
) -> None:
    """Write the anatomical images, the normalized brain and the transforms.

    Parameters
    ----------
    writer : DerivativeWriter
        Writer of the T1w's derivatives.
    anatomy : Anatomy
        The result of anatomical processing.
    t1w : Volume
        The input image, which defines the output grid.
    template : Volume
        Template brain, which defines the grid and mask of the normalized image.
    space : str
        Name of the template.
    """

    def write_on_t1w_grid(
        output: OutputSuffix, volume: Volume, metadata: dict[str, Any], **labels: str
    ) -> None:
        restored = restore_grid(_cast_to_integers(volume), t1w)
        writer.write_volume(output, restored, metadata, **labels)

    write_on_t1w_grid(OutputSuffix.T1W, anatomy.brain, BRAIN_METADATA)
    write_on_t1w_grid(OutputSuffix.BRAIN_MASK, anatomy.mask, MASK_METADATA)
    write_on_t1w_grid(OutputSuffix.TISSUE, anatomy.tissue, TISSUE_METADATA)
    writer.write_table(OutputSuffix.TISSUE_NAMES, pd.DataFrame(TISSUE_NAMES), TISSUE_METADATA)
    for name, regions in anatomy.regions.items():
        metadata = {"Description": f"{name}, fitted to the participant's gray matter."}
        write_on_t1w_grid(OutputSuffix.REGIONS, regions, metadata, atlas=name)

    template_mask = template.with_data(template.data > 0)
    points = anatomy.normalization.map_from_template(get_mask_coordinates(template_mask))
    values = sample_volume(anatomy.brain, points).numpy()
    normalized = _cast_to_integers(unmask_values(template_mask, values))
    writer.write_volume(OutputSuffix.T1W_IN_TEMPLATE, normalized, BRAIN_METADATA, space=space)
    to_template, from_template = (
        writer.register_output(suffix, TRANSFORM_METADATA, space=space) for suffix in TRANSFORMS
    )
    write_normalization(to_template, from_template, anatomy.normalization)


def read_anatomy(writer: DerivativeWriter, atlases: list[str], template: str) -> Anatomy:
    """Read the output of `write_anatomy`, reoriented to RAS+ and cropped to the brain.

    Parameters
    ----------
    writer : DerivativeWriter
        Locates the T1w's derivatives.
    atlases : list of str
        Names of the atlases whose label images are read.
    template : str
        Name of the template.
    """
    mask = reorient_to_ras(read_derivative_volume(writer.get_path(OutputSuffix.BRAIN_MASK)))

    def read_cropped(output: OutputSuffix, dtype: type, **labels: str) -> Volume:
        stored = read_derivative_volume(writer.get_path(output, **labels))
        volume = crop_to_mask(reorient_to_ras(stored), mask.data, MARGIN_MM)
        return volume.with_data(volume.data.astype(dtype))

    regions = {name: read_cropped(OutputSuffix.REGIONS, np.int32, atlas=name) for name in atlases}
    transform_paths = (writer.get_path(suffix, space=template) for suffix in TRANSFORMS)
    return Anatomy(
        brain=read_cropped(OutputSuffix.T1W, np.float32),
        mask=crop_to_mask(mask.with_data(mask.data > 0), mask.data, MARGIN_MM),
        tissue=read_cropped(OutputSuffix.TISSUE, np.uint8),
        regions=regions,
        normalization=read_normalization(*transform_paths),
        has_t1w=True,
    )


def _cast_to_integers(volume: Volume) -> Volume:
    """Cast to the smallest integer type that fits the data, which compresses fastest."""
    return volume.with_data(volume.data.astype(np.min_scalar_type(int(volume.data.max()))))
