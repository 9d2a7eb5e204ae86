"""Denoising of a motion-corrected BOLD run, from arrays."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.errors import ExcludedError
from bids_app.functional.censoring import (
    BLANK_COLUMN,
    OUTLIER_COLUMN,
    Censoring,
    censor_volumes,
    interpolate_volumes,
    require_enough_volumes,
)
from bids_app.functional.confounds import (
    add_missing_confounds,
    compute_confounds,
    expand_confounds,
    scrub_volumes,
    select_confounds,
)
from bids_app.functional.filtering import (
    MIN_DEGREES_OF_FREEDOM,
    BandpassFilter,
    build_denoising_operator,
    compute_degrees_of_freedom,
)
from bids_app.functional.strategies import SIGNAL_COLUMNS, resolve_confound_groups
from bids_app.functional.time_series import VoxelTimeSeries


@dataclass(frozen=True, kw_only=True)
class DenoisingConfig:
    """Parameters of `denoise_time_series`.

    Attributes
    ----------
    repetition_time : float
        In seconds.
    bandpass_hz : tuple of float
        Low and high cutoff. A cutoff of 0 is not applied, nor is a high cutoff above Nyquist.
    confounds : tuple of str
        Names of confound strategies or confound groups, as in `strategies.STRATEGIES`.
    fd_threshold_mm : float
        Volumes with a greater framewise displacement are censored, as are intensity outliers.
        0 censors neither.
    """

    repetition_time: float
    bandpass_hz: tuple[float, float] = (0.01, 0.16)
    confounds: tuple[str, ...] = ("default",)
    fd_threshold_mm: float = 0.5

    def build_filter(self) -> BandpassFilter:
        """Return the temporal filter."""
        return BandpassFilter.limit_to_nyquist(*self.bandpass_hz, self.repetition_time)


@dataclass(frozen=True, kw_only=True)
class DenoisingModel:
    """The linear `operator`, of shape (retained volumes, volumes), that denoises a voxel.

    It applies `band` and regresses out the columns `regressor_names` of `confounds`.
    """

    operator: np.ndarray
    sample_mask: np.ndarray
    censoring: Censoring
    band: BandpassFilter
    confounds: pd.DataFrame
    regressor_names: list[str]
    degrees_of_freedom: int

    @property
    def has_task_regressors(self) -> bool:
        """Whether task events are regressed out."""
        return any(name.startswith("task_") for name in self.regressor_names)

    @property
    def retained_minutes(self) -> float:
        """The duration of the volumes that are not censored."""
        return float(self.sample_mask.sum() * self.band.repetition_time / 60)

    def insert_censored_rows(self, rows: np.ndarray) -> np.ndarray:
        """Expand (retained volumes, n) rows to all volumes, with NaN in censored rows."""
        expanded = np.full((len(self.sample_mask), rows.shape[1]), np.nan, rows.dtype)
        expanded[self.sample_mask] = rows
        return expanded


def denoise_time_series(
    time_series: np.ndarray,
    confounds: pd.DataFrame,
    config: DenoisingConfig,
    *,
    white_matter_mask: np.ndarray,
    csf_mask: np.ndarray,
    task_regressors: pd.DataFrame | None = None,
) -> tuple[np.ndarray, DenoisingModel]:
    """Censor, detrend and filter a run, and regress out its confounds.

    Parameters
    ----------
    time_series : ndarray of shape (volumes, voxels)
        Motion-corrected brain voxels in scanner units, without non-steady-state or noise
        volumes. Every voxel must vary and have a positive mean.
    confounds : DataFrame with one row per volume
        The six motion parameters under fMRIPrep's names. Its FD, tissue signals and CompCor
        components are used if present, and computed otherwise.
    config : DenoisingConfig
    white_matter_mask, csf_mask : ndarray of bool, shape (voxels,)
        The voxels from which tissue signals and CompCor components are computed.
    task_regressors : DataFrame with one row per volume, optional
        Additional columns to regress out.

    Returns
    -------
    denoised : ndarray of shape (retained volumes, voxels)
        In percent signal change.
    model : DenoisingModel

    Raises
    ------
    ExcludedError
        If too few volumes or degrees of freedom remain.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> time_series = rng.normal(1000, 10, (150, 200))
    >>> columns = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]
    >>> motion = pd.DataFrame(rng.normal(0, 1e-4, (150, 6)), columns=columns)
    >>> denoised, model = denoise_time_series(
    ...     time_series,
    ...     motion,
    ...     DenoisingConfig(repetition_time=2.0),
    ...     white_matter_mask=np.arange(200) < 50,
    ...     csf_mask=np.arange(200) >= 150,
    ... )
    >>> denoised.shape, len(model.regressor_names)
    ((150, 200), 34)
    """
    confounds = confounds.reset_index(drop=True)
    censoring = censor_volumes(
        time_series, confounds, config.repetition_time, config.fd_threshold_mm
    )
    raw_series = VoxelTimeSeries.from_array(time_series.astype(np.float32))
    model = fit_denoising_model(
        raw_series, confounds, censoring, config, white_matter_mask, csf_mask, task_regressors
    )
    return raw_series.compute_percent_change(model.operator, overwrite=True), model


def fit_denoising_model(
    time_series: VoxelTimeSeries,
    confounds: pd.DataFrame,
    censoring: Censoring,
    config: DenoisingConfig,
    white_matter_mask: np.ndarray,
    csf_mask: np.ndarray,
    task_regressors: pd.DataFrame | None = None,
) -> DenoisingModel:
    """Compute the missing confounds, and build the operator that denoises a voxel.

    Parameters
    ----------
    time_series : VoxelTimeSeries
        Motion-corrected brain voxels.
    censoring : Censoring
        The result of `censor_volumes`.
    confounds, config, white_matter_mask, csf_mask, task_regressors
        As in `denoise_time_series`.

    Returns
    -------
    DenoisingModel
    """
    band, groups = config.build_filter(), resolve_confound_groups(config.confounds)
    sample_mask = censoring.sample_mask
    computed = compute_confounds(time_series, white_matter_mask, csf_mask, band, sample_mask)
    confounds = add_missing_confounds(confounds, computed)
    confounds = confounds.drop(columns=BLANK_COLUMN, errors="ignore")
    confounds["framewise_displacement"] = censoring.displacement_mm
    confounds[OUTLIER_COLUMN] = censoring.outlier_mask.astype(int)
    # A censored outlier must not reach the next volume through a derivative.
    signals = confounds.filter(SIGNAL_COLUMNS)
    interpolated = interpolate_volumes(signals, censoring.outlier_mask & ~sample_mask)
    confounds = expand_confounds(confounds.assign(**interpolated)).assign(**signals)
    if "scrub" in groups:
        sample_mask = scrub_volumes(sample_mask, confounds["std_dvars"].to_numpy())
        require_enough_volumes(sample_mask)
    regressors = select_confounds(confounds, groups, band.low_hz)
    if task_regressors is not None:
        task_regressors = task_regressors.set_axis(confounds.index)
        confounds, regressors = confounds.join(task_regressors), regressors.join(task_regressors)

    operator = build_denoising_operator(regressors.to_numpy(float), sample_mask, band)
    if (remaining_dof := compute_degrees_of_freedom(operator)) < MIN_DEGREES_OF_FREEDOM:
        raise ExcludedError(
            f"The run is too short: its {sample_mask.sum()} uncensored volumes of "
            f"{len(sample_mask)} leave {remaining_dof} degrees of freedom after the filter and "
            f"{regressors.shape[1]} regressors, and correlations need "
            f"{MIN_DEGREES_OF_FREEDOM}. Choose fewer --confounds, a wider --bandpass or a higher "
            "--fd-threshold."
        )
    return DenoisingModel(
        operator=operator,
        sample_mask=sample_mask,
        censoring=censoring,
        band=band,
        confounds=confounds,
        regressor_names=list(regressors),
        degrees_of_freedom=remaining_dof,
    )
