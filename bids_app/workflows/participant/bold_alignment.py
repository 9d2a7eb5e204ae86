"""Estimate the transforms between a BOLD run and the participant's anatomy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bids_app.atlases import Atlas
from bids_app.device import select_device
from bids_app.errors import ExcludedError, UnusableDataError
from bids_app.functional.acquisition import (
    SliceTiming,
    compute_echo_weights,
    correct_slice_timing,
    count_non_steady_volumes,
    replace_volumes,
    select_volumes,
)
from bids_app.functional.censoring import BLANK_COLUMN, OUTLIER_COLUMN
from bids_app.functional.filtering import MIN_DEGREES_OF_FREEDOM, MIN_FILTER_VOLUMES
from bids_app.functional.realignment import Realignment, realign_series
from bids_app.functional.strategies import MOTION_COLUMNS
from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.grids import get_mask_coordinates
from bids_app.imaging.registration.motion import (
    REFERENCE_VOLUME_COUNT,
    compute_framewise_displacement,
    compute_motion_parameters,
)
from bids_app.imaging.resampling import SeriesResampler
from bids_app.imaging.sampling import transform_points
from bids_app.imaging.template_fallback import apply_lesion_mask
from bids_app.imaging.volume import Series, Volume
from bids_app.io.confounds import NON_STEADY_PREFIX, read_confounds
from bids_app.io.fieldmaps import read_phase_encoding
from bids_app.io.images import open_series
from bids_app.io.scans import BoldRun, ImageFile
from bids_app.io.timing import get_echo_times, get_repetition_time, get_slice_times, get_start_time
from bids_app.qc.bold import describe_skipped_slice_timing
from bids_app.qc.checks import StageResult
from bids_app.qc.coregistration import summarize_coregistration
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.anatomy import build_template_anatomy, estimate_anatomy_from_epi
from bids_app.workflows.participant.bold_reference import (
    coregister_run,
    require_same_handedness,
    select_reference,
)
from bids_app.workflows.participant.fieldmapless import correct_without_fieldmap
from bids_app.workflows.participant.fieldmaps import IGNORED_RESULT, estimate_distortion

MIN_SLICES = 6
MAX_IN_MEMORY_VALUES = 2**27  # a run of up to 512 MB is decompressed once, and a larger one twice


@dataclass(frozen=True, kw_only=True)
class AlignedRun:
    """The steady-state volumes of a run, and their transforms to the anatomy.

    Attributes
    ----------
    motion : ndarray of shape (volumes, 4, 4)
        Maps the world space of `reference` to that of each volume.
    distort : callable or None
        Returns the voxel displacement and the Jacobian at world points of `reference`.
    confounds : DataFrame
        The confounds that are known before resampling.
    start_time : float
        Acquisition time, in seconds, that the file's first volume represents.
    """

    echoes: list[Series]
    echo_seconds: list[float]
    dummy_scans: int
    noise_volume_count: int = 0
    start_time: float
    motion: np.ndarray
    confounds: pd.DataFrame
    reference: Volume
    uncorrected: Volume | None = None
    distort: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
    anatomy: Anatomy
    anatomy_to_reference: np.ndarray
    result: StageResult

    def drop_noise_volumes(self, count: int) -> "AlignedRun":
        """Return the run without its last `count` volumes."""
        volume_count = len(self.motion) - count
        return replace(
            self,
            echoes=[select_volumes(echo, 0, volume_count) for echo in self.echoes],
            noise_volume_count=self.noise_volume_count + count,
            motion=self.motion[:volume_count],
            confounds=self.confounds[:volume_count],
        )

    def build_resampler(self, points: Tensor) -> SeriesResampler:
        """Return a resampler of the run at (n, 3) world points of the anatomy."""
        points = transform_points(self.anatomy_to_reference, points)
        to_voxels = np.linalg.inv(self.reference.voxel_to_world) @ self.motion
        return SeriesResampler(points, to_voxels, *(self.distort(points) if self.distort else ()))

    def resample(self, points: Tensor, fwhm_mm: float = 0) -> np.ndarray:
        """Return the (volumes, n) signal at points of the anatomy, with the echoes combined."""
        return next(self.iterate_resampled(points, len(self.motion), fwhm_mm))

    def iterate_resampled(
        self, points: Tensor, chunk_size: int, fwhm_mm: float = 0
    ) -> Iterator[np.ndarray]:
        """Yield the result of `resample` in chunks of `chunk_size` volumes."""
        resampler = self.build_resampler(points)

        def resample_echo(echo: Series, start: int, count: int) -> np.ndarray:
            chunk_resampler = replace(resampler, to_voxels=resampler.to_voxels[start:])
            return chunk_resampler.resample(select_volumes(echo, start, start + count), fwhm_mm)

        starts = range(0, len(self.motion), chunk_size)
        if len(self.echoes) == 1:
            yield from (resample_echo(self.echoes[0], start, chunk_size) for start in starts)
            return
        means = [resample_echo(echo, 0, REFERENCE_VOLUME_COUNT).mean(0) for echo in self.echoes]
        weights = compute_echo_weights(np.array(means), self.echo_seconds)
        for start in starts:
            combined = resample_echo(self.echoes[0], start, chunk_size) * weights[0]
            for echo, weight in zip(self.echoes[1:], weights[1:], strict=True):
                combined += resample_echo(echo, start, chunk_size) * weight
            yield combined


def align_raw(
    run: BoldRun, anatomy: Anatomy | None, atlases: list[Atlas], settings: ParticipantSettings
) -> AlignedRun:
    """Estimate a raw run's head motion, distortion and coregistration, without resampling it.

    Parameters
    ----------
    run : BoldRun
    anatomy : Anatomy or None
        If None, it is estimated from the run's reference image.
    atlases : list of Atlas
    settings : ParticipantSettings

    Returns
    -------
    AlignedRun
    """
    device, first_echo = select_device(settings.device), run.echoes[0]
    echoes = [_load_if_small(open_series(echo.path)) for echo in run.echoes]
    dummy_scans = settings.dummy_scans
    if dummy_scans is None:
        dummy_scans = count_non_steady_volumes(echoes[0])
    echoes = [_drop_dummy_scans(echo, dummy_scans, settings) for echo in echoes]

    realignment = _realign_run(echoes[0], first_echo, device)
    motion = realignment.motion
    noise_volume_count = echoes[0].volume_count - len(motion)
    echoes = [
        _drop_dummy_scans(select_volumes(echo, 0, len(motion)), 0, settings) for echo in echoes
    ]
    reference, sbref_affine, result = select_reference(run, realignment.reference, device)
    echoes, start_time, timing_result = _correct_slice_timing(run, echoes, realignment, settings)
    result |= timing_result

    is_ignored, distortion, correction = "fieldmaps" in settings.ignore, None, IGNORED_RESULT
    if not is_ignored:
        distortion, correction = estimate_distortion(
            run.fieldmap, first_echo, reference, anatomy, device
        )
    uncorrected, distort = None, None
    if distortion:
        encoding = read_phase_encoding(first_echo)
        uncorrected, reference = reference, distortion.correct(reference, encoding, device)
        distort = partial(distortion.compute_shift, encoding=encoding)

    if anatomy:
        coregistration = coregister_run(reference, sbref_affine, anatomy, device)
        if not (distortion or is_ignored):
            fit, coregistration, correction = correct_without_fieldmap(
                first_echo, reference, anatomy, coregistration, correction, device
            )
            if fit:
                uncorrected = reference
                reference = fit.distortion.correct(reference, fit.encoding, device)
                distort = partial(fit.distortion.compute_shift, encoding=fit.encoding)
        anatomy_to_reference = coregistration.anatomy_to_reference
        result |= correction | summarize_coregistration(coregistration)
    else:
        require_same_handedness(run, reference, sbref_affine)
        anatomy, check = estimate_anatomy_from_epi(reference, atlases, settings)
        anatomy_to_reference = np.eye(4)
        result |= correction | StageResult([check], steps={"epi_to_template": {}})
    if len(echoes) > 1:
        result |= StageResult([], steps={"echo_combination": {"echoes": len(echoes)}})

    # Parameters are along the anatomy's axes, so that they do not depend on the run's header.
    head_motion = np.linalg.inv(anatomy_to_reference) @ motion @ anatomy_to_reference
    parameters = compute_motion_parameters(
        head_motion, get_mask_coordinates(anatomy.mask).mean(0).numpy()
    )
    return AlignedRun(
        echoes=echoes,
        echo_seconds=get_echo_times(run),
        dummy_scans=dummy_scans,
        noise_volume_count=noise_volume_count,
        start_time=start_time,
        motion=motion,
        confounds=_add_displacement(pd.DataFrame(parameters, columns=MOTION_COLUMNS)).assign(
            **{BLANK_COLUMN: realignment.blank_mask, OUTLIER_COLUMN: realignment.outlier_mask}
        ),
        reference=reference,
        uncorrected=uncorrected,
        distort=distort,
        anatomy=anatomy,
        anatomy_to_reference=anatomy_to_reference,
        result=result,
    )


def open_preprocessed(
    run: BoldRun, anatomy: Anatomy | None, atlases: list[Atlas], settings: ParticipantSettings
) -> AlignedRun:
    """Open a run that another pipeline aligned, with its confounds. See `align_raw`."""
    series = _load_if_small(open_series(run.echoes[0].path))
    confounds = read_confounds(run, series.volume_count)
    flags = confounds.filter(like=NON_STEADY_PREFIX)
    dummy_scans = settings.dummy_scans
    if dummy_scans is None:
        dummy_scans = int((flags == 1).any(axis=1).cumprod().sum())
    series = _drop_dummy_scans(series, dummy_scans, settings)
    confounds = confounds.drop(columns=flags.columns)[dummy_scans:].reset_index(drop=True)
    first_volumes = series.read(0, REFERENCE_VOLUME_COUNT)
    result = StageResult([], steps={"preprocessed_bold": {"space": run.space}})
    if run.echoes[0].metadata.get("SliceTimingCorrected") is False:
        result |= describe_skipped_slice_timing("SliceTimingCorrected is false in the sidecar")
    return AlignedRun(
        echoes=[series],
        echo_seconds=[],
        dummy_scans=dummy_scans,
        start_time=get_start_time(run),
        motion=np.tile(np.eye(4), (series.volume_count, 1, 1)),
        confounds=_add_displacement(confounds),
        reference=Volume(first_volumes.mean(0), series.voxel_to_world),
        anatomy=_get_anatomy_in_space(str(run.space), anatomy, atlases, settings),
        anatomy_to_reference=np.eye(4),
        result=result,
    )


def _get_anatomy_in_space(
    space: str,
    participant_anatomy: Anatomy | None,
    atlases: list[Atlas],
    settings: ParticipantSettings,
) -> Anatomy:
    if participant_anatomy and space == "T1w":
        return participant_anatomy
    template_anatomy = build_template_anatomy(space, atlases, settings)
    return (
        apply_lesion_mask(template_anatomy, participant_anatomy)
        if participant_anatomy
        else template_anatomy
    )


def _load_if_small(series: Series) -> Series:
    if series.volume_count * np.prod(series.shape) > MAX_IN_MEMORY_VALUES:
        return series
    return Series.from_array(series.read(0, series.volume_count), series.voxel_to_world)


def _drop_dummy_scans(series: Series, dummy_scans: int, settings: ParticipantSettings) -> Series:
    """Return the steady-state volumes, or raise `ExcludedError` if there are too few."""
    min_count = MIN_FILTER_VOLUMES if any(settings.bandpass) else MIN_DEGREES_OF_FREEDOM
    if (steady_count := max(series.volume_count - dummy_scans, 0)) < min_count:
        raise ExcludedError(
            f"The run is too short: it has {steady_count} steady volumes, and filtering and "
            f"correlation need at least {min_count}, with more for each confound."
        )
    return select_volumes(series, dummy_scans, series.volume_count)


def _realign_run(series: Series, source: ImageFile, device: torch.device) -> Realignment:
    if min(series.shape) < MIN_SLICES or not np.ptp(series.read(0, REFERENCE_VOLUME_COUNT)):
        raise UnusableDataError(
            f"{source.path} is blank, or has under {MIN_SLICES} slices, so its head motion "
            "cannot be estimated. Check the image, or exclude it with --bids-filter-file."
        )
    return realign_series(series, device)


def _correct_slice_timing(
    run: BoldRun, echoes: list[Series], realignment: Realignment, settings: ParticipantSettings
) -> tuple[list[Series], float, StageResult]:
    """Return the corrected echoes, the time in seconds of their first volume, and the check."""
    repetition_time, is_ignored = get_repetition_time(run), "slicetiming" in settings.ignore
    if is_ignored or not (timing := get_slice_times(run)):
        cause = "--ignore slicetiming" if is_ignored else "no SliceTiming in the sidecar"
        return echoes, repetition_time / 2, describe_skipped_slice_timing(cause)
    slice_timing = SliceTiming(timing[0], timing[1] / repetition_time)
    censored = realignment.outlier_mask if settings.fd_threshold else realignment.blank_mask
    corrected = [
        correct_slice_timing(replace_volumes(echo, censored), slice_timing) for echo in echoes
    ]
    return (
        corrected,
        slice_timing.reference_phase * repetition_time,
        StageResult([], steps={"slice_timing": {}}),
    )


def _add_displacement(confounds: pd.DataFrame) -> pd.DataFrame:
    displacement = compute_framewise_displacement(confounds[list(MOTION_COLUMNS)].to_numpy())
    return pd.DataFrame({"framewise_displacement": displacement} | dict(confounds.items()))
