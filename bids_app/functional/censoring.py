"""Selection of the volumes that enter the regression and the connectivity estimate."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import ndimage

from bids_app.errors import ExcludedError
from bids_app.functional.acquisition import SINC_LOBES
from bids_app.functional.filtering import MIN_DEGREES_OF_FREEDOM
from bids_app.functional.outliers import find_blank_volumes, find_outlier_volumes
from bids_app.functional.respiration import estimate_respiration_frequency, remove_respiration
from bids_app.functional.strategies import MOTION_COLUMNS
from bids_app.imaging.registration.motion import compute_framewise_displacement

BLANK_COLUMN, OUTLIER_COLUMN = "blank_volume", "intensity_outlier"


@dataclass(frozen=True, kw_only=True)
class Censoring:
    """The retained volumes (`sample_mask`), and the measures that selected them.

    `outlier_mask` includes blank volumes. `respiration_hz` is the frequency that was filtered out
    of `displacement_mm`, if any.
    """

    sample_mask: np.ndarray
    outlier_mask: np.ndarray
    displacement_mm: np.ndarray
    respiration_hz: float | None


def censor_volumes(
    time_series: np.ndarray, confounds: pd.DataFrame, repetition_time: float, fd_threshold_mm: float
) -> Censoring:
    """Censor blank volumes and, unless `fd_threshold_mm` is 0, motion and intensity outliers.

    Parameters
    ----------
    time_series : ndarray of shape (volumes, voxels)
    confounds : DataFrame with one row per volume
        The six motion parameters. Optionally FD, and the flags `BLANK_COLUMN` and `OUTLIER_COLUMN`
        of a detection before slice timing correction.
    repetition_time : float
        In seconds.
    fd_threshold_mm : float
        Volumes with a greater framewise displacement are censored.

    Returns
    -------
    Censoring
    """
    flags = confounds.reindex(columns=[BLANK_COLUMN, OUTLIER_COLUMN], fill_value=0).to_numpy(bool)
    unflagged_blank_mask = find_blank_volumes(time_series.mean(axis=1)) & ~flags[:, 0]
    blank_mask = flags[:, 0] | unflagged_blank_mask
    displacement_mm, respiration_hz = compute_displacement(confounds, blank_mask, repetition_time)
    # Slice timing correction may have mixed an unflagged blank volume into its neighbors.
    censored = blank_mask | ndimage.binary_dilation(unflagged_blank_mask, iterations=SINC_LOBES)
    outlier_mask = blank_mask | flags[:, 1] | find_outlier_volumes(time_series)
    if fd_threshold_mm:
        censored |= outlier_mask | (displacement_mm > fd_threshold_mm)
    return Censoring(
        sample_mask=require_enough_volumes(~censored),
        outlier_mask=outlier_mask,
        displacement_mm=displacement_mm,
        respiration_hz=respiration_hz,
    )


def compute_displacement(
    confounds: pd.DataFrame, blank_mask: np.ndarray, repetition_time: float
) -> tuple[np.ndarray, float | None]:
    """Return FD in mm, and the respiratory frequency in Hz that was filtered out of it, if any.

    Motion estimates of blank volumes are arbitrary, and are interpolated. Where neither
    correction applies, the FD column of `confounds` takes precedence.
    """
    parameters = interpolate_volumes(confounds[list(MOTION_COLUMNS)], blank_mask).to_numpy()
    if respiration_hz := estimate_respiration_frequency(parameters, repetition_time):
        parameters = remove_respiration(parameters, repetition_time, respiration_hz)
    elif "framewise_displacement" in confounds and not blank_mask.any():
        return confounds["framewise_displacement"].to_numpy(), None
    return compute_framewise_displacement(parameters), respiration_hz


def interpolate_volumes(table: pd.DataFrame, volume_mask: np.ndarray) -> pd.DataFrame:
    """Replace the rows in `volume_mask` by linear interpolation between the other rows."""
    return table[~volume_mask].reindex(table.index).interpolate(limit_direction="both")


def require_enough_volumes(sample_mask: np.ndarray) -> np.ndarray:
    """Return `sample_mask`, or raise `ExcludedError` if it retains too few volumes."""
    if sample_mask.sum() < MIN_DEGREES_OF_FREEDOM:
        raise ExcludedError(
            f"Censoring leaves {sample_mask.sum()} of {len(sample_mask)} volumes, and "
            f"correlations need at least {MIN_DEGREES_OF_FREEDOM}. "
            "A higher --fd-threshold retains more."
        )
    return sample_mask
