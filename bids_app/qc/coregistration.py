"""Thresholds and QC check for the coregistration of an echo-planar image to the T1w."""

from math import isnan, nan

from bids_app.imaging.registration.coregistration import MIN_MIRROR_RATIO, Coregistration
from bids_app.qc.checks import QCCheck, QCStatus, StageResult, build_check

FAILURE_QUALITY, WARNING_QUALITY = 0.22, 0.3  # scans of the same participant have 0.35 or more
MIN_OVERLAP = 0.85


def summarize_coregistration(coregistration: Coregistration) -> StageResult:
    """Return the QC check, metric and methods entry of a coregistration."""
    check, quality = check_coregistration(coregistration), coregistration.quality
    return StageResult([check], {"coregistration": quality}, steps={"coregistration": {}})


def check_coregistration(coregistration: Coregistration) -> QCCheck:
    """Check a coregistration for misalignment, a left-right flip and a participant mismatch."""
    quality, mirror_quality = coregistration.quality, coregistration.mirror_quality
    if isnan(quality):
        overlap = coregistration.overlap
        failed = not overlap >= MIN_OVERLAP
        reason = f"The scan has no tissue contrast. Its mask overlaps the T1w's by {overlap:.0%}."
    else:
        failed = quality < FAILURE_QUALITY
        reason = f"The scan's tissue boundaries match the T1w's at r = {quality:.2f}."
    remedy = "They are not aligned: check that both show the same head, correctly oriented."
    mirror = f"Its mirror image matches at r = {mirror_quality:.2f}"
    if coregistration.affine_mirror_ratio >= MIN_MIRROR_RATIO:
        mirror_quality = nan  # distortion misaligns the folds, which do match
    if mirror_quality > max(MIN_MIRROR_RATIO * quality, WARNING_QUALITY):
        failed, remedy = True, f"{mirror}: left and right are swapped in one of the images."
    elif not failed and quality < MIN_MIRROR_RATIO * mirror_quality:
        failed = True
        remedy = f"{mirror}, so the cortical folds differ: check that both show the same head."
    if failed:
        return QCCheck("Coregistration", QCStatus.FAIL, f"{reason} {remedy}")
    needs_review = isnan(quality) or quality < WARNING_QUALITY
    return build_check("Coregistration", needs_review, reason, "Inspect the overlay.")
