"""Thresholds and QC check for the registration of a brain to the template."""

from dataclasses import dataclass, replace

from bids_app.imaging.registration.metrics import RegistrationMetrics
from bids_app.qc.checks import QCCheck, QCStatus, build_check

CHECK_NAME = "Normalisation"  # stored in provenance records
MIN_SCALE, MAX_SCALE = 0.6, 1.3  # relative to the template, which is larger than a typical brain
MAX_SCALE_RATIO = 1.4  # largest scale divided by smallest
INVERTED_CORRELATION = -0.3  # T2-weighted brains give about -0.65; noise gives about 0


@dataclass(frozen=True)
class RegistrationThresholds:
    """The (warning, failure) thresholds of three metrics, and the maximum rotation.

    No head coil allows a rotation above `rotation_degrees`, so it indicates an incorrect header.
    """

    correlation: tuple[float, float]
    overlap: tuple[float, float] = (0.92, 0.88)
    coverage: tuple[float, float] = (0.97, 0.85)
    rotation_degrees: float = 75.0


T1W_NONLINEAR_THRESHOLDS = RegistrationThresholds(correlation=(0.8, 0.7))
T1W_AFFINE_THRESHOLDS = RegistrationThresholds(correlation=(0.55, 0.4))
# Echo-planar images are distorted, have less contrast, and are often slabs.
BOLD_THRESHOLDS = RegistrationThresholds(
    correlation=(0.2, 0.15), overlap=(0.9, 0.85), coverage=(0.8, 0.4), rotation_degrees=60.0
)
DWI_THRESHOLDS = replace(BOLD_THRESHOLDS, correlation=(0.7, 0.55))


def check_registration(metrics: RegistrationMetrics, thresholds: RegistrationThresholds) -> QCCheck:
    """Check the registration of a brain to the template.

    Parameters
    ----------
    metrics : RegistrationMetrics
    thresholds : RegistrationThresholds
        Those of the modality and the transform model, such as `T1W_AFFINE_THRESHOLDS`.

    Returns
    -------
    QCCheck
        Failed also for inverted contrast, or an implausible scale or rotation.
    """
    if metrics.correlation < INVERTED_CORRELATION:
        reason = (
            "The image does not have T1-weighted contrast: its correlation with the template is "
            f"{metrics.correlation:.2f}, so CSF is brighter than white matter, as in a T2w image. "
            "Correct the file's suffix, or exclude it with --bids-filter-file."
        )
        return QCCheck(CHECK_NAME, QCStatus.FAIL, reason)
    largest, _, smallest = metrics.scales
    if smallest < MIN_SCALE or largest > MAX_SCALE or largest > MAX_SCALE_RATIO * smallest:
        scales = " x ".join(f"{scale:.2f}" for scale in metrics.scales)
        return _build_failure(f"The estimated brain size is {scales} times the template's.")
    if metrics.rotation_degrees > thresholds.rotation_degrees:
        return _build_failure(f"The estimated rotation is {metrics.rotation_degrees:.0f} degrees.")
    rows = [
        ("correlation", metrics.correlation, *thresholds.correlation),
        ("overlap", metrics.overlap, *thresholds.overlap),
        ("coverage", metrics.coverage, *thresholds.coverage),
    ]
    descriptions = [
        f"{name} {value:.2f}" + (f" (expected: {warning:.2f} or more)" if value < warning else "")
        for name, value, warning, _ in rows
    ]
    reason = f"Against the template: {', '.join(descriptions)}."
    if any(value < failure for _, value, _, failure in rows):
        return _build_failure(reason)
    needs_review = any(value < warning for _, value, warning, _ in rows)
    return build_check(CHECK_NAME, needs_review, reason, "Inspect the overlay.")


def check_epi_registration(metrics: RegistrationMetrics, *, nonlinear: bool) -> QCCheck:
    """Check the direct registration of a BOLD or b = 0 volume to the template."""
    # A short repetition time can invert the contrast.
    metrics = replace(metrics, correlation=abs(metrics.correlation))
    check = check_registration(metrics, DWI_THRESHOLDS if nonlinear else BOLD_THRESHOLDS)
    return replace(check, reason=f"No T1w: registered directly to the template. {check.reason}")


def _build_failure(reason: str) -> QCCheck:
    return QCCheck(
        CHECK_NAME,
        QCStatus.FAIL,
        f"Registration to the template failed. {reason} Check that the image shows a whole brain, "
        "with the contrast that its suffix states, and the correct voxel size and orientation.",
    )
