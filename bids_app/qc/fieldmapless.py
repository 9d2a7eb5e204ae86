"""Quality check of a distortion correction that was estimated from the T1w."""

from bids_app.imaging.distortion.fieldmapless import FieldmaplessFit
from bids_app.qc.checks import QCCheck, QCStatus, StageResult
from bids_app.qc.distortion import NO_CORRECTION_PREFIX

MAX_AMPLITUDE_MM = 25.0  # 150 Hz at a readout time of 50 ms displaces 3 mm voxels by 22 mm
QUALITY_TOLERANCE = 0.01  # in BOLD of low contrast, even a field map changes r by only this much


def find_rejection(
    fit: FieldmaplessFit, qualities: tuple[float, float]
) -> tuple[QCStatus, str] | None:
    """Return why not to apply `fit`, if so, given the coregistration's quality before and after."""
    if not fit.is_supported:
        evidence = f"mean displacement {fit.mean_mm:.1f} mm, {_format_score(fit)}"
        return QCStatus.SKIPPED, f"makes no clear improvement ({evidence})"
    if fit.amplitude_mm > MAX_AMPLITUDE_MM:
        return QCStatus.CHECK, f"is implausibly large ({fit.amplitude_mm:.0f} mm)"
    if not qualities[1] > qualities[0] - QUALITY_TOLERANCE:
        change = _format_change(qualities)
        return QCStatus.CHECK, f"worsens the match of tissue boundaries ({change})"
    return None


def describe_fieldmapless_fit(
    fit: FieldmaplessFit,
    qualities: tuple[float, float],
    is_axis_inferred: bool,
    fieldmap_result: StageResult,
) -> StageResult:
    """Return the check and the methods entry of `fit`, whether it is applied or rejected.

    Parameters
    ----------
    fit : FieldmaplessFit
    qualities : tuple of two float
        The coregistration's quality before and after the correction.
    is_axis_inferred : bool
        Whether the phase-encoding axis was chosen by the fit.
    fieldmap_result : StageResult
        The result of `describe_no_correction`. Its cause and its severity are retained.

    Returns
    -------
    StageResult
    """
    (fieldmap_check,) = fieldmap_result.checks
    if rejection := find_rejection(fit, qualities):
        status, cause = rejection
        reason = f"{fieldmap_check.reason} A correction estimated from the T1w {cause}."
        steps = {"no_distortion_correction": {"fieldmapless": True}}
    else:
        status = QCStatus.PASS
        reason = (
            f"Corrected displacements of up to about {fit.amplitude_mm:.1f} mm, estimated from the "
            f"T1w: {fieldmap_check.reason.removeprefix(NO_CORRECTION_PREFIX)} The match improves "
            f"({_format_score(fit)}; tissue boundaries {_format_change(qualities)})."
        )
        if is_axis_inferred:
            reason += f" The phase-encoding axis, {'ijk'[fit.encoding.axis]}, was inferred."
        steps = {"fieldmapless_distortion": {"inferred_axis": is_axis_inferred}}
    status = max(status, fieldmap_check.status, key=list(QCStatus).index)
    return StageResult([QCCheck("Distortion", status, reason)], steps=steps)


def _format_score(fit: FieldmaplessFit) -> str:
    return f"held-out error {-fit.improvement:+.1%}, t = {fit.t_value:.1f}"


def _format_change(qualities: tuple[float, float]) -> str:
    return f"from r = {qualities[0]:.2f} to {qualities[1]:.2f}"
