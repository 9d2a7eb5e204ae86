"""Correct a scan that has no usable field map, by registration to its T1w."""

from typing import NamedTuple

import torch

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.distortion.fieldmapless import (
    FieldmaplessFit,
    estimate_fieldmapless_distortion,
)
from bids_app.imaging.registration.coregistration import Coregistration, refine_coregistration
from bids_app.imaging.volume import Volume
from bids_app.io.fieldmaps import list_phase_encodings
from bids_app.io.scans import ImageFile
from bids_app.qc.checks import QCStatus, StageResult
from bids_app.qc.coregistration import check_coregistration
from bids_app.qc.fieldmapless import describe_fieldmapless_fit, find_rejection


class FieldmaplessCorrection(NamedTuple):
    """The `fit` to apply, if any, with the scan's resulting coregistration and distortion check."""

    fit: FieldmaplessFit | None
    coregistration: Coregistration
    result: StageResult


def correct_without_fieldmap(
    scan: ImageFile,
    reference: Volume,
    anatomy: Anatomy,
    coregistration: Coregistration,
    fieldmap_result: StageResult,
    device: torch.device | str = "cpu",
) -> FieldmaplessCorrection:
    """Estimate a scan's distortion from its T1w, and accept it if it clearly improves their match.

    Parameters
    ----------
    scan : ImageFile
        The scan. If its sidecar has no phase-encoding axis, both in-plane axes are tried.
    reference : Volume
        An uncorrected volume of `scan`.
    anatomy : Anatomy
    coregistration : Coregistration
        Of `reference`. If it fails its check, nothing is fitted: a warp could hide a wrong T1w.
    fieldmap_result : StageResult
        Why no field map was applied.
    device : torch.device or str

    Returns
    -------
    FieldmaplessCorrection
        Its `result` replaces `fieldmap_result`.
    """
    if (
        not coregistration.quality > 0
        or check_coregistration(coregistration).status is QCStatus.FAIL
    ):
        return FieldmaplessCorrection(None, coregistration, fieldmap_result)
    encodings = list_phase_encodings(scan)
    fit = estimate_fieldmapless_distortion(
        reference, encodings, anatomy, coregistration.anatomy_to_reference, device
    )
    refined = coregistration
    if fit.is_supported:
        corrected = fit.distortion.correct(reference, fit.encoding, device)
        refined = refine_coregistration(corrected, anatomy, fit.anatomy_to_reference, device)
    qualities = coregistration.quality, refined.quality
    result = describe_fieldmapless_fit(fit, qualities, len(encodings) > 1, fieldmap_result)
    if find_rejection(fit, qualities):
        return FieldmaplessCorrection(None, coregistration, result)
    return FieldmaplessCorrection(fit, refined, result)
