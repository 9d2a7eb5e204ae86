"""Interpolation, detrending, filtering and confound regression, as one linear operator."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg, signal
from scipy.interpolate import make_interp_spline

from bids_app.errors import ExcludedError
from bids_app.functional.time_series import BLOCK_VALUES

FILTER_ORDER = 4
MIN_FILTER_VOLUMES = 3 * (2 * FILTER_ORDER + 1) + 1  # the minimum of SciPy's and MATLAB's filtfilt
MIN_DEGREES_OF_FREEDOM = 15  # with fewer, a correlation of 0.5 is not significant
RECOMMENDED_DEGREES_OF_FREEDOM = 30
CUTOFF_GAIN = 0.5  # gain of a forward-backward Butterworth filter at its cutoffs
RANK_TOLERANCE = 1e-6  # smaller singular values of the filtered confounds are rounding error


@dataclass(frozen=True)
class BandpassFilter:
    """A zero-phase Butterworth filter. A cutoff of 0 Hz is not applied."""

    low_hz: float
    high_hz: float
    repetition_time: float

    @classmethod
    def limit_to_nyquist(cls, low_hz: float, high_hz: float, repetition_time: float) -> Self:
        """Build a filter that omits `high_hz` if it is at or above the Nyquist frequency."""
        nyquist = 0.5 / repetition_time
        if low_hz >= nyquist:
            raise ExcludedError(
                f"The low cutoff of {low_hz:g} Hz is not below the Nyquist frequency, "
                f"{nyquist:.3g} Hz at a TR of {repetition_time:g} s. Lower --bandpass."
            )
        return cls(low_hz, high_hz if high_hz < nyquist else 0.0, repetition_time)

    @property
    def cutoffs_hz(self) -> list[float]:
        """The cutoffs that are applied."""
        return [cutoff for cutoff in (self.low_hz, self.high_hz) if cutoff]

    @property
    def filter_type(self) -> str:
        """SciPy's name for the type of filter, or "none"."""
        if self.low_hz:
            return "bandpass" if self.high_hz else "highpass"
        return "lowpass" if self.high_hz else "none"

    def apply(self, time_series: np.ndarray) -> np.ndarray:
        """Filter (volumes, n) `time_series` forward and backward.

        Padding is even: SciPy's default odd padding turns the noise of the first and last volumes
        into steps, which cause ringing throughout the run.
        """
        if not self.cutoffs_hz:
            return time_series
        cutoffs, sampling_hz = np.squeeze(self.cutoffs_hz), 1 / self.repetition_time
        sos = signal.butter(FILTER_ORDER, cutoffs, self.filter_type, fs=sampling_hz, output="sos")
        blocks = np.array_split(time_series, 1 + time_series.size // BLOCK_VALUES, axis=1)
        pad_length = len(time_series) - 1
        filtered = [signal.sosfiltfilt(sos, block, 0, "even", pad_length) for block in blocks]
        return np.hstack(filtered)


def build_denoising_operator(
    confounds: np.ndarray, sample_mask: np.ndarray, band: BandpassFilter
) -> np.ndarray:
    """Build the matrix that interpolates, detrends, filters and regresses a time series.

    Censored volumes are linearly interpolated before filtering, and excluded from the regression.
    Confounds are filtered like the data, so that regression does not reintroduce removed
    frequencies (Lindquist et al., 2019).

    Parameters
    ----------
    confounds : ndarray of shape (volumes, regressors)
    sample_mask : ndarray of bool, shape (volumes,)
        The retained volumes.
    band : BandpassFilter

    Returns
    -------
    ndarray of shape (retained volumes, volumes)
    """
    times, identity = np.arange(len(sample_mask)), np.eye(len(sample_mask))
    interpolator = make_interp_spline(times[sample_mask], identity[sample_mask], k=1)
    interpolated = interpolator(times.clip(times[sample_mask][0], times[sample_mask][-1]))
    trend = linalg.orth(np.vander(times, 2))
    filtered = band.apply(interpolated - trend @ (trend.T @ interpolated))[sample_mask]
    filtered -= filtered.mean(0)

    centered = confounds - confounds[sample_mask].mean(0)
    norms = np.linalg.norm(centered[sample_mask], axis=0)
    is_varying = norms > 1e-12 * np.abs(confounds).max(0)
    basis, gains, _ = np.linalg.svd(filtered @ (centered[:, is_varying] / norms[is_varying]), False)
    basis = basis[:, gains > RANK_TOLERANCE]
    return filtered - basis @ (basis.T @ filtered)


def compute_degrees_of_freedom(operator: np.ndarray) -> int:
    """Count the singular values of a denoising `operator` that exceed `CUTOFF_GAIN`.

    Without censoring, this is about 2 * duration * bandwidth, minus the number of regressors.
    """
    return int((np.linalg.eigvalsh(operator @ operator.T) > CUTOFF_GAIN**2).sum())
