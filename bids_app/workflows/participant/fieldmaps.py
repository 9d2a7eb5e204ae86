"""Read a scan's field map, of any BIDS type, and estimate the distortion."""

from dataclasses import dataclass, replace

import torch

from bids_app.errors import UnusableDataError
from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.distortion.displacement import Distortion
from bids_app.imaging.distortion.field_registration import (
    MIN_FIELD_HZ,
    FieldFit,
    MeasuredField,
    fit_field,
)
from bids_app.imaging.distortion.pepolar_readout import fit_verified_pair, is_worse_than_uncorrected
from bids_app.imaging.distortion.phase import reconstruct_field
from bids_app.imaging.volume import Volume
from bids_app.io.fieldmaps import (
    REMEDY,
    check_fieldmap,
    get_direction_label,
    get_linked_source,
    get_readout_key,
    is_contrast_unknown,
    is_readout_echo_spacing,
    list_pairs,
    list_scale_errors,
    read_field,
    read_magnitude,
    read_phase_encoding,
    read_unweighted,
)
from bids_app.io.scans import FieldMap, ImageFile
from bids_app.qc.checks import QCStatus, StageResult
from bids_app.qc.distortion import describe_field_fit, describe_no_correction, list_scale_warnings

METHODS = {
    "phasediff": "phase-difference map",
    "phases": "two phase images",
    "fieldmap": "direct field map",
    "epi": "opposite phase-encoding pair",
}
MIN_PAIR_CORRELATION = 0.9  # after correction; images of one contrast reach 0.95 or more
MAX_PAIR_COUNT = 6  # pairs are fitted in order, until one has a distortion
NO_FIELDMAP_CAUSE = "no field map is linked to the scan"
IGNORED_RESULT = describe_no_correction("--ignore fieldmaps was given", QCStatus.SKIPPED)


@dataclass(frozen=True)
class FieldMeasurement:
    """The field measured for `scan` from the `images` of `fieldmap`, with any warnings."""

    fieldmap: FieldMap
    scan: ImageFile
    field: MeasuredField
    images: tuple[ImageFile, ...] = ()
    warnings: tuple[str, ...] = ()


def estimate_distortion(
    fieldmap: FieldMap | None,
    scan: ImageFile,
    reference: Volume,
    anatomy: Anatomy | None = None,
    device: torch.device | str = "cpu",
) -> tuple[Distortion | None, StageResult]:
    """Estimate the susceptibility distortion of a scan from its field map.

    Parameters
    ----------
    fieldmap : FieldMap or None
    scan : ImageFile
        The scan to correct; its sidecar gives the phase encoding.
    reference : Volume
        An uncorrected volume of `scan`.
    anatomy : Anatomy, optional
        Used to verify the sign and the scale of the field.
    device : torch.device or str

    Returns
    -------
    distortion : Distortion or None
        On the grid of `reference`; None if no correction is possible.
    result : StageResult
    """
    measurement = measure_field(fieldmap, scan, reference, anatomy, device)
    if isinstance(measurement, StageResult):
        return None, measurement
    t1w = anatomy.brain if anatomy else None
    fit = fit_field(measurement.field, reference, read_phase_encoding(scan), t1w, device)
    return None if fit.is_flat else fit.distortion, describe_correction(measurement, fit)


def measure_field(
    fieldmap: FieldMap | None,
    scan: ImageFile,
    reference: Volume,
    anatomy: Anatomy | None,
    device: torch.device | str,
) -> FieldMeasurement | StageResult:
    """Return the field for `scan`, or a `StageResult` with the reason for no correction."""
    if fieldmap is None:
        return describe_no_correction(NO_FIELDMAP_CAUSE, QCStatus.SKIPPED)
    check_fieldmap(fieldmap, scan)
    scan = get_linked_source(fieldmap, scan)
    if fieldmap.kind == "epi":
        return _measure_pair(fieldmap, scan, anatomy, device)
    magnitude = read_magnitude(fieldmap.magnitude) if fieldmap.magnitude else None
    field_hz = reconstruct_field(*read_field(fieldmap), magnitude or reference, device)
    field = MeasuredField(field_hz, magnitude, list_scale_errors(fieldmap, scan))
    measurement = FieldMeasurement(fieldmap, scan, field)
    warning = "The field map has no magnitude image, so only the headers aligned it."
    return measurement if magnitude else replace(measurement, warnings=(warning,))


def describe_correction(measurement: FieldMeasurement, fit: FieldFit) -> StageResult:
    """Return the check and the methods entry of a correction; raise if the field does not fit."""
    scan, fieldmap = measurement.scan, measurement.fieldmap
    if fit.scale == 0:
        raise UnusableDataError(
            f"{scan.path} matches the field map {fieldmap.images[0].path.name} better before "
            "correction than after. Check that the two belong together, that the scan is not "
            f"corrected already, and its PhaseEncodingDirection and TotalReadoutTime, {REMEDY}"
        )
    if fit.is_flat:
        cause = (
            f"the field of {fieldmap.images[0].path.name} varies by only {fit.amplitude_hz:.1f} "
            "Hz, too little for a head. Check the field map and its Units"
        )
        return describe_no_correction(cause, QCStatus.CHECK)
    encoding = read_phase_encoding(scan)
    is_signed = encoding.is_signed and measurement.field.is_signed
    warnings = [*measurement.warnings, *list_scale_warnings(fit.scale, scan.path.name, is_signed)]
    warnings += [
        f"The {get_readout_key(source)} of {source.path.name} is as short as an echo spacing, and "
        "was used as one."
        for source in {image.path: image for image in (scan, *measurement.images)}.values()
        if is_readout_echo_spacing(source)
    ]
    return describe_field_fit(
        fit,
        encoding,
        method=METHODS[fieldmap.kind],
        is_signed=is_signed,
        readout_key=get_readout_key(scan),
        warnings=warnings,
    )


def _measure_pair(
    fieldmap: FieldMap, scan: ImageFile, anatomy: Anatomy | None, device: torch.device | str
) -> FieldMeasurement | StageResult:
    """Return the field of the first pair that shows a distortion."""
    pairs = list_pairs(fieldmap, scan)[:MAX_PAIR_COUNT]
    for pair in pairs:
        images, encodings = [*map(read_unweighted, pair)], [*map(read_phase_encoding, pair)]
        fit = fit_verified_pair(images, encodings, anatomy, device)
        is_consistent = fit.correlation >= MIN_PAIR_CORRELATION
        if fit.amplitude_hz < MIN_FIELD_HZ or not (is_consistent or _is_declared_opposite(pair)):
            continue
        is_uncertain = not is_consistent or is_contrast_unknown(pair)
        if anatomy and is_uncertain and is_worse_than_uncorrected(fit, images[0], anatomy, device):
            cause = f"the field from {_join_names(pair)} worsens the match with the T1w"
            return describe_no_correction(f"{cause}. They may differ in contrast", QCStatus.CHECK)
        warnings = (
            []
            if is_consistent
            else [f"The corrected pair agrees at only r = {fit.correlation:.2f}."]
        )
        if fit.readout_warning:
            warnings.append(fit.readout_warning)
        factors = fit.field.extra_factors + list_scale_errors(fieldmap, scan)
        field = replace(fit.field, extra_factors=factors)
        return FieldMeasurement(fieldmap, scan, field, pair, tuple(warnings))
    cause = f"{_join_names(pairs[0])} have the same distortion"
    if not _is_declared_opposite(pairs[0]):
        return describe_no_correction(f"{cause}, and there is no field map", QCStatus.SKIPPED)
    cause += ", though labeled as opposite. One may be a copy, or both may be corrected already"
    return describe_no_correction(cause, QCStatus.CHECK)


def _join_names(pair: tuple[ImageFile, ImageFile]) -> str:
    return " and ".join(source.path.name for source in pair)


def _is_declared_opposite(pair: tuple[ImageFile, ImageFile]) -> bool:
    is_signed = all(read_phase_encoding(source).is_signed for source in pair)
    return is_signed or get_direction_label(pair[0]) != get_direction_label(pair[1])
