"""Quality checks of a diffusion scan: its gradient table, corrections, fibers and tracking."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bids_app.diffusion.coherence import CoherenceResult, describe_correction
from bids_app.diffusion.correction import CorrectedDwi
from bids_app.diffusion.denoising import MIN_VOLUMES
from bids_app.diffusion.fibers import MIN_DIRECTIONS, get_max_fiber_count
from bids_app.diffusion.gradients import GradientTable
from bids_app.diffusion.motion import MIN_EDDY_VOLUMES
from bids_app.diffusion.weighting import WeightFit
from bids_app.qc.checks import QCCheck, QCStatus, StageResult, build_check

MAX_MEAN_FD_MM = 1.5  # higher than for BOLD, because volumes are several seconds apart
MAX_DROPOUT_FRACTION = 0.03
MIN_REPEATABILITY = 0.99
MIN_ASSIGNED_FRACTION = 0.05
MAX_UNRINGING_CHANGE = 0.2  # Gibbs ringing overshoots by 9% of an edge's height
MAX_BIAS_RATIO = 8.0  # receive arrays without intensity normalization give 3 to 5
MAX_DENSITY_ERROR = 0.65  # good scans give 0.35 to 0.5, partly from sampling noise
TABLE_UNCONFIRMED, TABLE_CORRECTED = "Gradient table unconfirmed", "Gradient table corrected"


def check_gradient_table(coherence: CoherenceResult | None, filename: str) -> QCCheck:
    """Report the `coherence` that `validate_directions` returned for the table in `filename`."""
    if coherence and coherence.is_confirmed:
        return QCCheck("Gradient table", QCStatus.PASS, f"Fiber coherence confirms {filename}.")
    if coherence and coherence.is_incorrect:
        reason = (
            f"{filename} has a flipped or swapped axis: substituting "
            f"{describe_correction(coherence.best_transform)} in world axes increases fiber "
            f"coherence by {coherence.gain:.0%}."
        )
        return QCCheck(TABLE_CORRECTED, QCStatus.CHECK, reason)
    reason = f"Fiber coherence neither confirms nor refutes {filename}."
    return QCCheck(TABLE_UNCONFIRMED, QCStatus.CHECK, reason)


def describe_denoising(corrected: CorrectedDwi) -> StageResult:
    """Return the step of denoising, if any acquisition had enough volumes."""
    if all(len(item.gradients) < MIN_VOLUMES for item in corrected.acquisitions):
        return StageResult([])
    return StageResult([], steps={"denoising": {"method": "MP-PCA"}})


def describe_unringing(corrected: CorrectedDwi) -> StageResult:
    """Warn if unringing removed more than truncation of k-space can cause."""
    brain_mask = corrected.acquisitions[0].mask.data
    before, after = (image.data[brain_mask] for image in corrected.unringing)
    change = float(np.linalg.norm(after - before) / np.linalg.norm(before))
    reason = f"Unringing changed the b = 0 signal of the brain by {change:.1%} (RMS)."
    advice = "That is too much for Gibbs ringing: look for stripes or noise in the raw images."
    check = build_check("Gibbs ringing", not change <= MAX_UNRINGING_CHANGE, reason, advice)
    return StageResult([check], {"unringing_change": change}, steps={"unringing": {}})


def describe_bias_field(bias: np.ndarray) -> StageResult:
    """Warn if the voxels' factors `bias` vary more than a receive coil's sensitivity does."""
    low, high = np.percentile(bias, [2, 98])
    ratio = float(high / low)
    reason = f"The bias field varies by a factor of {ratio:.2f} (percentiles 2 to 98)."
    advice = "Look for a failed coil element or signal loss, which would bias the weights."
    check = build_check("Bias field", not ratio <= MAX_BIAS_RATIO, reason, advice)
    return StageResult([check], {"bias_ratio": ratio}, steps={"dwi_bias_field": {}})


def describe_weights(fit: WeightFit) -> StageResult:
    """Warn if the weighted streamlines do not reproduce the fiber densities."""
    before, after = fit.relative_errors
    reason = (
        f"Streamline density differs from fiber density by {after:.0%} with weights, and by "
        f"{before:.0%} without."
    )
    advice = "Tracking misses much of the white matter, so stat-weight is unreliable."
    check = build_check("Streamline weights", not after <= MAX_DENSITY_ERROR, reason, advice)
    return StageResult([check], {"density_error": after}, steps={"streamline_weights": {}})


def describe_motion(corrected: CorrectedDwi) -> StageResult:
    """Return the check, metrics and steps of motion and dropout correction."""
    fd = np.concatenate(corrected.displacements)
    mean_fd = fd.sum() / max(len(fd) - len(corrected.displacements), 1)
    dropout_fraction = np.mean(corrected.dropouts or [False])
    is_high = mean_fd > MAX_MEAN_FD_MM or dropout_fraction > MAX_DROPOUT_FRACTION
    reason = f"Mean FD is {mean_fd:.2f} mm, and {dropout_fraction:.1%} of the slices had dropout."
    tables = [acquisition.gradients for acquisition in corrected.acquisitions]
    has_eddy_model = any(table.dwi_mask.sum() >= MIN_EDDY_VOLUMES for table in tables)
    steps: dict[str, dict[str, Any]] = {"dwi_motion": {"eddy_currents": has_eddy_model}}
    if corrected.dropouts:
        steps["slice_dropout"] = {}
    metrics = {
        "mean_fd": mean_fd,
        "max_fd": fd.max(),
        "dropout_share": dropout_fraction,
        "snr": corrected.snr,
    }
    return StageResult(
        [build_check("Head motion", bool(is_high), reason)],
        {name: float(value) for name, value in metrics.items()},
        steps,
        {"fd": fd.astype(np.float16)},
    )


def check_fiber_model(gradients: GradientTable) -> QCCheck:
    """Warn if `gradients` has too few directions to resolve crossing fibers."""
    fiber_count = get_max_fiber_count(gradients)
    model = {1: "one fiber", 2: "up to two fibers", 3: "up to three fibers"}[fiber_count]
    reason = f"{gradients.direction_count} distinct directions support {model} per voxel."
    if fiber_count + 1 in MIN_DIRECTIONS:
        reason += f" One more requires {MIN_DIRECTIONS[fiber_count + 1]} directions."
    return build_check("Fiber model", fiber_count == 1, reason)


def check_tracking(assigned_fraction: float, repeatabilities: Sequence[float]) -> QCCheck:
    """Warn if few seeds connect two regions, or if any atlas has a low repeatability.

    Parameters
    ----------
    assigned_fraction : float
        Fraction of the seeds whose streamline connects two regions.
    repeatabilities : sequence of float
        For each atlas, the expected correlation of log counts between random seeds.

    Returns
    -------
    QCCheck
    """
    repeatability = float(np.min(repeatabilities))
    reason = (
        f"{assigned_fraction:.0%} of the seeds connected two regions. The expected correlation of "
        f"log counts between random seeds is r = {repeatability:.3f}."
    )
    if repeatability < MIN_REPEATABILITY:
        reason += " More --streamlines would increase it."
    is_low = assigned_fraction < MIN_ASSIGNED_FRACTION or repeatability < MIN_REPEATABILITY
    return build_check("Tracking", is_low, reason)
