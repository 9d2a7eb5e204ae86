"""Quality checks of a BOLD run: reference, slice timing, motion, outliers and denoising."""

import numpy as np

from bids_app.functional.denoising import DenoisingModel
from bids_app.functional.filtering import RECOMMENDED_DEGREES_OF_FREEDOM
from bids_app.qc.checks import QCCheck, QCStatus, StageResult, build_check

MAX_MEAN_FD_MM, MAX_CENSORED_FRACTION = 0.25, 0.2  # stringent criteria of Parkes et al. (2018)
MAX_OUTLIER_FRACTION = 0.05
MAX_ALFF_RATIO = 5  # to the median region; the highest region of a clean run has about 2


def check_sbref(filename: str, correlation: float, is_used: bool, has_conflict: bool) -> QCCheck:
    """Report whether a single-band reference was used, and if its affine differs from the run's."""
    reason = f"{filename} matches the run at r = {correlation:.2f}."
    if not is_used:
        reason += " It was not used: a reference computed from the run was registered instead."
    if has_conflict:
        reason += " Their affines differ, so they were matched by voxel index."
    return build_check("Single-band reference", not is_used, reason)


def describe_skipped_slice_timing(cause: str) -> StageResult:
    """Return the check and the methods entry of a run without slice timing correction."""
    check = QCCheck("Slice timing", QCStatus.SKIPPED, f"Not corrected ({cause}).")
    return StageResult([check], steps={"no_slice_timing": {}})


def check_motion(model: DenoisingModel) -> QCCheck:
    """Warn of a high mean framewise displacement or a high fraction of censored volumes."""
    mean_fd = model.confounds["framewise_displacement"].mean()
    censored_fraction = 1 - model.sample_mask.mean()
    is_high = mean_fd > MAX_MEAN_FD_MM or censored_fraction > MAX_CENSORED_FRACTION
    reason = (
        f"Mean FD is {mean_fd:.2f} mm, and {censored_fraction:.0%} of the volumes are censored."
    )
    if respiration_hz := model.censoring.respiration_hz:
        reason += f" Respiration at {respiration_hz:.2f} Hz was filtered out of FD."
    return build_check("Head motion", is_high, reason)


def check_outliers(model: DenoisingModel, noise_volume_count: int) -> QCCheck:
    """Warn if intensity outliers are frequent, or were not censored."""
    outlier_mask = model.censoring.outlier_mask
    retained_count = (outlier_mask & model.censoring.sample_mask).sum()
    reason = f"Intensity outliers: {outlier_mask.sum()} of {len(outlier_mask)} volumes"
    if retained_count:
        reason += f", {retained_count} not censored because --fd-threshold is 0."
    else:
        reason += ", all censored." if outlier_mask.any() else "."
    if noise_volume_count:
        reason += f" Noise volumes dropped from the end of the run: {noise_volume_count}."
    is_high = retained_count or outlier_mask.mean() > MAX_OUTLIER_FRACTION
    return build_check("Outlier volumes", is_high, reason)


def check_degrees_of_freedom(model: DenoisingModel) -> QCCheck:
    """Warn if denoising leaves fewer than `RECOMMENDED_DEGREES_OF_FREEDOM`."""
    dof = model.degrees_of_freedom
    reason = (
        f"{dof} remain of {len(model.sample_mask)} volumes, so the standard error of a null "
        f"correlation is at least {dof**-0.5:.2f}."
    )
    return build_check("Degrees of freedom", dof < RECOMMENDED_DEGREES_OF_FREEDOM, reason)


def check_alff(atlas_name: str, names: list[str], alff: np.ndarray) -> QCCheck:
    """Warn of regions whose ALFF exceeds `MAX_ALFF_RATIO` times the median. NaN is ignored."""
    ratios = alff / np.nanmedian(alff)
    if outliers := [names[index] for index in np.flatnonzero(ratios > MAX_ALFF_RATIO)]:
        reason = (
            f"{len(outliers)} of {atlas_name}'s regions exceed {MAX_ALFF_RATIO} times the median "
            f"ALFF, which indicates an artifact: {', '.join(outliers[:10])}."
        )
        return QCCheck("ALFF", QCStatus.CHECK, reason)
    reason = f"The highest in {atlas_name} is {np.nanmax(ratios):.1f} times the median region's."
    return QCCheck("ALFF", QCStatus.PASS, reason)


def check_filter(model: DenoisingModel, requested_high_hz: float) -> QCCheck | None:
    """Report a low-pass cutoff that was not applied; return None if it was applied."""
    if model.band.high_hz == requested_high_hz:
        return None
    reason = f"{requested_high_hz:g} Hz is above Nyquist, so no low-pass was applied."
    return QCCheck("Filter", QCStatus.PASS, reason)


def check_task(model: DenoisingModel, is_task_run: bool, is_requested: bool) -> QCCheck | None:
    """Report whether task events were regressed out; return None for a resting-state run."""
    if model.has_task_regressors:
        return QCCheck("Task", QCStatus.PASS, "The task's events were regressed out.")
    if not is_task_run:
        return None
    reason = "Not regressed out, so FC includes task-evoked coactivation"
    if is_requested:
        return QCCheck("Task", QCStatus.CHECK, f"{reason}: the run has no events.")
    return QCCheck("Task", QCStatus.SKIPPED, f"{reason}. --regress-task removes it.")
