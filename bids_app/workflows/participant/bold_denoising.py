"""Resample an aligned BOLD run at the brain's voxels, and denoise it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from bids_app.device import select_device
from bids_app.functional.alff import compute_alff
from bids_app.functional.censoring import censor_volumes
from bids_app.functional.confounds import build_task_regressors, compute_nuisance_masks
from bids_app.functional.denoising import DenoisingConfig, DenoisingModel, fit_denoising_model
from bids_app.functional.outliers import count_trailing_noise_volumes
from bids_app.functional.reho import compute_reho
from bids_app.functional.time_series import VoxelTimeSeries, compute_valid_voxel_mask
from bids_app.imaging.resampling import get_grid_points_in_mask
from bids_app.imaging.sampling import sample_volume, transform_points
from bids_app.io.images import read_volume
from bids_app.io.scans import BoldRun
from bids_app.io.timing import get_repetition_time
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.bold_alignment import AlignedRun


@dataclass(frozen=True, kw_only=True)
class DenoisedRun:
    """A run at the (n, 3) `points` of the brain; those in `valid_voxel_mask` have time series.

    `time_series` is (retained volumes, valid voxels), in percent signal change: the result of
    `model` on `raw_series`, or on its smoothed form. `alff` and `reho` have a value for each valid
    voxel, and are computed without smoothing. `aligned` excludes trailing noise volumes.
    """

    aligned: AlignedRun
    points: Tensor
    valid_voxel_mask: np.ndarray
    raw_series: VoxelTimeSeries
    model: DenoisingModel
    time_series: np.ndarray
    alff: np.ndarray
    reho: np.ndarray


def build_denoising_config(run: BoldRun, settings: ParticipantSettings) -> DenoisingConfig:
    """Return the denoising parameters of a run."""
    return DenoisingConfig(
        repetition_time=get_repetition_time(run),
        bandpass_hz=settings.bandpass,
        confounds=settings.confounds,
        fd_threshold_mm=settings.fd_threshold,
    )


def denoise_run(
    run: BoldRun, aligned: AlignedRun, events: pd.DataFrame | None, settings: ParticipantSettings
) -> DenoisedRun:
    """Resample the brain's voxels, censor, filter, and regress out confounds.

    Parameters
    ----------
    run : BoldRun
    aligned : AlignedRun
    events : DataFrame or None
        BIDS events to regress out, with `onset`, `duration` and `trial_type`.
    settings : ParticipantSettings

    Returns
    -------
    DenoisedRun
    """
    config, device = build_denoising_config(run, settings), select_device(settings.device)
    reference_to_anatomy = np.linalg.inv(aligned.anatomy_to_reference)
    points = get_grid_points_in_mask(
        aligned.anatomy.mask, aligned.reference, reference_to_anatomy, device
    )
    values = aligned.resample(points)
    # Preprocessed runs are read here for the first time, so they may still have noise volumes.
    aligned = aligned.drop_noise_volumes(count_trailing_noise_volumes(values.mean(axis=1)))
    values = values[: len(aligned.motion)]
    censoring = censor_volumes(
        values, aligned.confounds, config.repetition_time, config.fd_threshold_mm
    )
    valid_voxel_mask = compute_valid_voxel_mask(
        values, _get_fov_mask(run, aligned, points, censoring.sample_mask)
    )
    raw_series = VoxelTimeSeries.from_array(values.compress(valid_voxel_mask, axis=1))
    del values  # release the largest array before the denoised series is allocated

    task_regressors = None
    if events is not None:
        volume_indices = aligned.dummy_scans + np.arange(len(aligned.motion))
        frame_times = aligned.start_time + volume_indices * config.repetition_time
        task_regressors = build_task_regressors(events, frame_times)
    tissue_masks = compute_nuisance_masks(
        aligned.anatomy.tissue, points[valid_voxel_mask], aligned.reference.voxel_mm.mean()
    )
    model = fit_denoising_model(
        raw_series, aligned.confounds, censoring, config, *tissue_masks, task_regressors
    )
    time_series = raw_series.compute_percent_change(model.operator)
    alff = compute_alff(time_series, model.sample_mask, model.band)
    reho = compute_reho(time_series, _get_voxel_indices(aligned, points[valid_voxel_mask]))
    # Smoothing comes last: it would mix gray matter signal into the confounds, and inflate ReHo.
    if settings.smoothing:
        del time_series
        time_series = VoxelTimeSeries.from_array(
            aligned.resample(points[valid_voxel_mask], settings.smoothing)
        ).compute_percent_change(model.operator, overwrite=True)
    return DenoisedRun(
        aligned=aligned,
        points=points,
        valid_voxel_mask=valid_voxel_mask,
        raw_series=raw_series,
        model=model,
        time_series=time_series,
        alff=alff,
        reho=reho,
    )


def _get_voxel_indices(aligned: AlignedRun, points: Tensor) -> np.ndarray:
    """Return the (n, 3) indices in the reference image of world `points` of the anatomy."""
    to_voxels = np.linalg.inv(aligned.reference.voxel_to_world) @ aligned.anatomy_to_reference
    return transform_points(to_voxels, points).round().long().cpu().numpy()


def _get_fov_mask(
    run: BoldRun, aligned: AlignedRun, points: Tensor, sample_mask: np.ndarray
) -> np.ndarray:
    """Return the points inside the field of view of all retained volumes, and any brain mask."""
    fov_mask = aligned.build_resampler(points).compute_fov_mask(
        aligned.reference.data.shape, sample_mask
    )
    if run.brain_mask:
        fov_mask &= sample_volume(read_volume(run.brain_mask), points, "nearest").cpu().numpy() > 0
    return fov_mask
