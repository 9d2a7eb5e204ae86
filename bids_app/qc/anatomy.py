"""QC checks, metrics and report slices of a processed T1w."""

import numpy as np

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.grids import compute_volume_ml
from bids_app.imaging.registration.metrics import RegistrationMetrics
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.segmentation.tissue import WHITE_MATTER_INTENSITY
from bids_app.imaging.tissue_labels import Tissue
from bids_app.imaging.views import compute_slice_coordinates
from bids_app.imaging.volume import Volume
from bids_app.qc.checks import QCCheck, QCStatus
from bids_app.qc.defacing import compute_defacing_mask


def check_regions(
    anatomy: Anatomy, region_tables: dict[str, tuple[np.ndarray, list[str]]]
) -> QCCheck:
    """Check that every region has a voxel in the brain.

    Parameters
    ----------
    anatomy : Anatomy
    region_tables : dict of (ndarray, list of str)
        The regions' label values and names, by atlas name.

    Returns
    -------
    QCCheck
    """
    empty_names = []
    for atlas_name, (indices, names) in region_tables.items():
        is_present = np.isin(indices, anatomy.regions[atlas_name].data[anatomy.mask.data])
        empty_names += [names[index] for index in np.flatnonzero(~is_present)]
    if not empty_names:
        return QCCheck("Regions", QCStatus.PASS, "Every region has at least one voxel.")
    reason = f"Too small, lesioned or outside the field of view, so n/a: {', '.join(empty_names)}."
    return QCCheck("Regions", QCStatus.CHECK, reason)


def compute_metrics(anatomy: Anatomy, registration: RegistrationMetrics) -> dict[str, float]:
    """Return the anatomical columns of the quality table."""
    tissue = anatomy.tissue
    return {
        "template_correlation": registration.correlation,
        "template_overlap": registration.overlap,
        "brain_ml": compute_volume_ml(anatomy.mask),
        "grey_ml": compute_volume_ml(tissue.with_data(tissue.data == Tissue.GRAY)),
        "white_ml": compute_volume_ml(tissue.with_data(tissue.data == Tissue.WHITE)),
        "csf_ml": compute_volume_ml(tissue.with_data(tissue.data == Tissue.CSF)),
    }


def extract_plot_data(head: Volume, anatomy: Anatomy, template: Volume) -> dict[str, np.ndarray]:
    """Return the defaced slices that the report shows.

    Parameters
    ----------
    head : Volume
        The input T1w, with skull and face.
    anatomy : Anatomy
    template : Volume
        The template brain.

    Returns
    -------
    dict of ndarray
        Slices in native and template space, by their stored key.
    """
    points = compute_slice_coordinates(anatomy.mask)
    template_points = compute_slice_coordinates(template)
    warped_points = anatomy.normalization.map_from_template(template_points)
    defaced = sample_volume(head, points) * compute_defacing_mask(anatomy.mask, points)
    template_slices = sample_volume(template, template_points)
    slices = {
        "head": (defaced * (WHITE_MATTER_INTENSITY / defaced.abs().max())).half(),
        "t1w": sample_volume(anatomy.brain, points).half(),
        "mask": sample_volume(anatomy.mask, points, "nearest").byte(),
        "tissue": sample_volume(anatomy.tissue, points, "nearest").byte(),
        "regions": sample_volume(next(iter(anatomy.regions.values())), points, "nearest").int(),
        "normalised": sample_volume(anatomy.brain, warped_points).half(),
        "normalized_tissue": sample_volume(anatomy.tissue, warped_points, "nearest").byte(),
        "template": (template_slices * WHITE_MATTER_INTENSITY / template.data.max()).half(),
    }
    return {name: values.numpy() for name, values in slices.items()}
