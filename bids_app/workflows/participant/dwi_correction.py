"""Read a diffusion scan, correct it, and report on the corrections."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from bids_app.diffusion.acquisition import Acquisition
from bids_app.diffusion.correction import (
    CorrectedDwi,
    apply_distortion,
    compute_reference,
    correct_acquisitions,
)
from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.distortion.field_registration import FieldFit
from bids_app.imaging.distortion.fieldmapless import FieldmaplessFit
from bids_app.imaging.registration.coregistration import Coregistration, coregister
from bids_app.imaging.volume import Volume
from bids_app.io.fieldmaps import get_linked_source, list_phase_encodings, read_phase_encoding
from bids_app.io.gradients import check_dwi, get_encoding_key, group_runs
from bids_app.io.images import open_series
from bids_app.io.scans import DwiScan, DwiSeries
from bids_app.qc.checks import QCStatus, StageResult
from bids_app.qc.diffusion import describe_denoising, describe_motion, describe_unringing
from bids_app.qc.distortion import describe_no_correction, list_scale_warnings
from bids_app.workflows.participant.dwi_series import read_acquisitions
from bids_app.workflows.participant.fieldmapless import correct_without_fieldmap
from bids_app.workflows.participant.fieldmaps import (
    IGNORED_RESULT,
    FieldMeasurement,
    describe_correction,
    measure_field,
)


@dataclass(frozen=True)
class CorrectedScan:
    """Coregistered acquisitions, and their b = 0 reference after and before unwarping.

    `unringing` has a b = 0 volume before and after that correction, if it was applied.
    `coregistration` is set if the distortion correction needed one.
    """

    acquisitions: list[Acquisition]
    reference: Volume
    distorted_reference: Volume | None
    result: StageResult
    unringing: tuple[Volume, ...] = ()
    coregistration: Coregistration | None = None


def correct_scan(
    scan: DwiScan, device: torch.device, anatomy: Anatomy | None = None, *, unwarp: bool = True
) -> CorrectedScan:
    """Read a diffusion scan and estimate its corrections, unless it is already preprocessed.

    Parameters
    ----------
    scan : DwiScan
    device : torch.device
    anatomy : Anatomy, optional
        Verifies the scale of the field map, or substitutes for it.
    unwarp : bool
        Whether to correct susceptibility distortion.

    Returns
    -------
    CorrectedScan
    """
    groups = group_runs(check_dwi(scan))
    series = [runs[0].series for runs in groups]
    acquisitions, checks = read_acquisitions(groups, device)
    result = StageResult(checks, steps={"gradient_check": {}})
    header = open_series(series[0].image.path)
    grid = Volume(np.zeros(header.shape, np.float32), header.voxel_to_world)
    reference = compute_reference(acquisitions[0], grid, device)
    if scan.space:
        result |= StageResult([], steps={"preprocessed_dwi": {"space": scan.space}})
        return CorrectedScan(acquisitions, reference, None, result)

    measurement = (
        measure_field(series[0].fieldmap, series[0].image, reference, anatomy, device)
        if unwarp
        else IGNORED_RESULT
    )
    field, t1w = None, anatomy.brain if anatomy else None
    if isinstance(measurement, FieldMeasurement):
        field = measurement.field
        sources = [get_linked_source(measurement.fieldmap, item.image) for item in series]
        acquisitions = [
            replace(acquisition, encoding=read_phase_encoding(source))
            for acquisition, source in zip(acquisitions, sources, strict=True)
        ]
    corrected = correct_acquisitions(acquisitions, field, t1w=t1w, grid=grid, device=device)
    correction, coregistration = _describe_distortion(corrected, measurement, series), None
    if unwarp and anatomy and not corrected.distorted_reference:
        coregistration = coregister(corrected.reference, anatomy, device)
        fit, coregistration, correction = correct_without_fieldmap(
            series[0].image, corrected.reference, anatomy, coregistration, correction, device
        )
        if fit:
            corrected = _apply_fieldmapless_fit(corrected, fit, series, device)
    result |= describe_denoising(corrected) | describe_unringing(corrected)
    result |= describe_motion(corrected) | correction
    return CorrectedScan(
        corrected.acquisitions,
        corrected.reference,
        corrected.distorted_reference,
        result,
        corrected.unringing,
        coregistration,
    )


def _apply_fieldmapless_fit(
    corrected: CorrectedDwi, fit: FieldmaplessFit, series: list[DwiSeries], device: torch.device
) -> CorrectedDwi:
    """Apply `fit`. A series with no phase-encoding axis takes the one nearest to that of `fit`."""
    encodings = [fit.encoding]
    for item in series[1:]:
        nearest = max(
            list_phase_encodings(item.image),
            key=lambda encoding: abs(encoding.direction @ fit.encoding.direction),
        )
        encodings.append(replace(nearest, is_signed=nearest.is_signed and fit.encoding.is_signed))
    acquisitions = [
        replace(acquisition, encoding=encoding)
        for acquisition, encoding in zip(corrected.acquisitions, encodings, strict=True)
    ]
    field_fit = FieldFit(fit.distortion, 1, fit.amplitude_mm / fit.encoding.displacement_mm_per_hz)
    return apply_distortion(replace(corrected, acquisitions=acquisitions), field_fit, (), device)


def _describe_distortion(
    corrected: CorrectedDwi, measurement: FieldMeasurement | StageResult, series: list[DwiSeries]
) -> StageResult:
    if isinstance(measurement, StageResult):
        if series[0].fieldmap or len({get_encoding_key(item)[0] for item in series}) == 1:
            return measurement
        cause = "series of different phase encodings were combined with no field map"
        return describe_no_correction(cause, QCStatus.CHECK)
    assert corrected.field_fit
    warnings = list(measurement.warnings)
    if corrected.field_fit.is_flat:
        return describe_correction(measurement, corrected.field_fit)
    for item, relative_scale in zip(series[1:], corrected.relative_scales, strict=True):
        encoding = read_phase_encoding(get_linked_source(measurement.fieldmap, item.image))
        is_signed = encoding.is_signed and measurement.field.is_signed
        scale = relative_scale * corrected.field_fit.scale
        warnings += list_scale_warnings(scale, item.image.path.name, is_signed)
    return describe_correction(replace(measurement, warnings=tuple(warnings)), corrected.field_fit)
