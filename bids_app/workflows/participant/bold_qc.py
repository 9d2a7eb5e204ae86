"""Collect the checks, metrics, methods entries and plot data of a BOLD run."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from bids_app.atlases import Atlas
from bids_app.functional.depth import compute_depth, compute_voxel_weights
from bids_app.functional.filtering import FILTER_ORDER
from bids_app.functional.outliers import MIN_OUTLIER_RATIO, MIN_OUTLIER_Z
from bids_app.functional.regions import RegionalSignals
from bids_app.functional.respiration import STOPBAND_HALF_WIDTH_HZ
from bids_app.functional.strategies import resolve_confound_groups
from bids_app.imaging.sampling import sample_volume, transform_points
from bids_app.imaging.views import compute_slice_coordinates
from bids_app.io.scans import BoldRun
from bids_app.qc.bold import (
    check_alff,
    check_degrees_of_freedom,
    check_filter,
    check_motion,
    check_outliers,
    check_task,
)
from bids_app.qc.checks import StageResult
from bids_app.qc.coverage import check_coverage
from bids_app.qc.defacing import compute_defacing_mask
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.bold_alignment import AlignedRun
from bids_app.workflows.participant.bold_denoising import DenoisedRun

CARPET_VOXEL_COUNT, PLOT_CURVE_COUNT = 300, 60


def describe_alignment(aligned: AlignedRun) -> StageResult:
    """Return the result of the alignment, with the slices that show the coregistration."""
    anatomy = aligned.anatomy
    slice_points = compute_slice_coordinates(anatomy.mask)
    defacing_mask = compute_defacing_mask(anatomy.mask, slice_points)
    plot_data = {
        "t1w": sample_volume(anatomy.brain, slice_points).half().numpy(),
        "tissue": sample_volume(anatomy.tissue, slice_points, "nearest").byte().numpy(),
        "fd": aligned.confounds["framewise_displacement"].to_numpy(np.float32),
    }
    points = transform_points(aligned.anatomy_to_reference, slice_points)
    for name, image in {"epi": aligned.reference, "epi_uncorrected": aligned.uncorrected}.items():
        if image:
            values = sample_volume(image, points) * 1000 / np.abs(image.data).max()
            plot_data[name] = (values * defacing_mask).half().numpy()
    return replace(aligned.result, plot_data=plot_data)


def describe_run(
    run: BoldRun,
    aligned: AlignedRun,
    denoised: DenoisedRun,
    atlases: list[Atlas],
    signals: dict[str, RegionalSignals],
    settings: ParticipantSettings,
) -> StageResult:
    """Return the `StageResult` of a denoised run. `signals` is keyed by atlas name."""
    model, first_signals = denoised.model, signals[atlases[0].name]
    displacement = model.confounds["framewise_displacement"]
    metrics = {
        "mean_fd": displacement.mean(),
        "max_fd": displacement.max(),
        "mean_dvars": model.confounds["dvars"].mean(),
        "tsnr": denoised.raw_series.compute_tsnr(),
        "coverage": first_signals.coverage.mean(),
        "degrees_of_freedom": model.degrees_of_freedom,
        "minutes": model.retained_minutes,
        "censored_share": 1 - model.sample_mask.mean(),
        "dummy_scans": aligned.dummy_scans,
        "noise_volumes": aligned.noise_volume_count,
        "outlier_volumes": model.censoring.outlier_mask.sum(),
    }
    checks = [
        check_motion(model),
        check_outliers(model, aligned.noise_volume_count),
        check_degrees_of_freedom(model),
        *(
            check_coverage(atlas.name, atlas.names, signals[atlas.name].voxel_counts > 0)
            for atlas in atlases
        ),
        *(
            check_alff(atlas.name, atlas.names, signals[atlas.name].average_voxels(denoised.alff))
            for atlas in atlases
            if signals[atlas.name].voxel_counts.any()
        ),
        check_filter(model, settings.bandpass[1]),
        check_task(model, _is_task_run(run), settings.regress_task),
    ]
    dummy_scans = StageResult([], steps={"dummy_scans": {"count": settings.dummy_scans}})
    denoising = StageResult(
        [check for check in checks if check],
        {name: float(value) for name, value in metrics.items()},
        _list_steps(run, denoised, settings),
        _build_carpet_data(aligned, denoised)
        | _build_depth_plot_data(atlases[0], first_signals, denoised, settings),
    )
    return dummy_scans | describe_alignment(aligned) | denoising


def _list_steps(
    run: BoldRun, denoised: DenoisedRun, settings: ParticipantSettings
) -> dict[str, dict[str, Any]]:
    model = denoised.model
    band, confound_groups = model.band, resolve_confound_groups(settings.confounds)
    steps: dict[str, dict[str, Any]] = {}
    if denoised.aligned.noise_volume_count:
        steps["noise_volumes"] = {}
    if model.censoring.respiration_hz:
        steps["respiration_filter"] = {"half_width_hz": STOPBAND_HALF_WIDTH_HZ}
    if settings.fd_threshold:
        steps["outlier_censoring"] = {"ratio": MIN_OUTLIER_RATIO, "z_score": MIN_OUTLIER_Z}
    if settings.smoothing:
        steps["smoothing"] = {"fwhm_mm": settings.smoothing}
    if settings.fd_threshold or "scrub" in confound_groups:
        steps["censoring"] = {
            "fd_threshold_mm": settings.fd_threshold,
            "scrub": "scrub" in confound_groups,
        }
    steps["temporal_filter"] = {
        "low_hz": band.low_hz,
        "high_hz": band.high_hz,
        "order": FILTER_ORDER,
        "above_nyquist": band.high_hz != settings.bandpass[1],
    }
    if confound_groups:
        steps["confound_regression"] = {"parts": confound_groups}
    if _is_task_run(run) or model.has_task_regressors:
        steps["task"] = {"regressed": model.has_task_regressors}
    steps["regional_signals"] = {
        "signal": settings.signal,
        "depth": settings.depth,
        "trim": settings.trim,
        "min_coverage": settings.min_coverage,
    }
    steps["functional_connectivity"] = {}
    steps["partial_correlation"] = {}
    steps["local_activity"] = {}
    if "preproc" in settings.save:
        steps["saved_preprocessed_bold"] = {}
    return steps


def _is_task_run(run: BoldRun) -> bool:
    """Return False if the task label denotes rest, such as `rest` or `restingstate`."""
    return not re.search(
        r"task-(rest|rs(fmri)?(_|$)|[^_]*rest(ing)?(state)?\d*(_|$))", run.name.lower()
    )


def _build_carpet_data(aligned: AlignedRun, denoised: DenoisedRun) -> dict[str, np.ndarray]:
    model, points = denoised.model, denoised.points[denoised.valid_voxel_mask]
    tissue = sample_volume(aligned.anatomy.tissue, points, "nearest").byte().cpu().numpy()
    plotted_indices = _subsample_evenly(
        np.argsort(tissue, kind="stable")[(tissue == 0).sum() :], CARPET_VOXEL_COUNT
    )
    return {
        "fd": model.censoring.displacement_mm.astype(np.float32),
        "repetition_time": np.array(model.band.repetition_time),
        "dvars": model.confounds["dvars"].to_numpy(np.float32),
        "censored": ~model.sample_mask,
        "carpet": _standardize(denoised.raw_series.demeaned[:, plotted_indices]).T,
        "carpet_clean": model.insert_censored_rows(
            _standardize(denoised.time_series[:, plotted_indices])
        ).T,
        "carpet_tissue": tissue[plotted_indices],
    }


def _build_depth_plot_data(
    atlas: Atlas, signals: RegionalSignals, denoised: DenoisedRun, settings: ParticipantSettings
) -> dict[str, np.ndarray]:
    """Return voxel time series in order of decreasing depth, for the region of median size."""
    voxel_counts = signals.voxel_counts
    if not voxel_counts.any():
        return {}
    region = np.abs(
        voxel_counts - np.quantile(voxel_counts[voxel_counts > 0], 0.5, method="lower")
    ).argmin()
    curves = denoised.time_series[:, signals.voxels[region]]
    depth = compute_depth(curves, settings.depth)
    plotted_indices = _subsample_evenly(np.argsort(-depth), PLOT_CURVE_COUNT)
    return {
        "curves": denoised.model.insert_censored_rows(curves[:, plotted_indices]).T.astype(
            np.float16
        ),
        "curves_depth": depth[plotted_indices].astype(np.float32),
        "curves_kept": compute_voxel_weights(curves, depth, settings.trim)[plotted_indices] > 0,
        "curves_region": np.array(atlas.names[region]),
    }


def _subsample_evenly(items: np.ndarray, max_count: int) -> np.ndarray:
    return items[np.linspace(0, len(items) - 1, min(max_count, len(items))).astype(int)]


def _standardize(time_series: np.ndarray) -> np.ndarray:
    return (time_series / (time_series.std(0) + 1e-12)).astype(np.float16)
