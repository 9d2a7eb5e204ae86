"""Removal of respiratory pseudomotion from head motion parameters (Fair et al., 2020).

Breathing shifts the magnetic field, and thus the image. Parameters are (volumes, 6) arrays: three
translations in mm, then three rotations in radians.
"""

import numpy as np
from scipy import signal, stats

from bids_app.imaging.registration.rigid import HEAD_RADIUS_MM

MAX_REPETITION_TIME = 1.6  # s; at a longer TR, breathing aliases to the frequencies of true motion
RESPIRATION_RANGE_HZ = (0.15, 1.0)  # 9 to 60 breaths per minute, from adults to infants
STOPBAND_HALF_WIDTH_HZ = 0.08  # the rate varies by about 5 breaths per minute within a run
SEGMENT_SECONDS = 25.0  # of Welch's method: a resolution of 0.04 Hz
MIN_SEGMENT_VOLUMES = 32  # with fewer frequency bins, the peak would raise the median
MIN_PEAK_RATIO = 6.0  # of the peak's power to the spectrum's median
MIN_PROMINENCE = 3.0  # ratio of the peak's power to the minimum at lower frequencies
MAX_AMPLITUDE_MM = 1.0  # a larger periodic displacement is true motion
OUTLIER_Z = 4.0
PADDING_SECONDS = 15.0
ITERATION_COUNT = 150
MM_PER_UNIT = np.repeat([1.0, HEAD_RADIUS_MM], 3)


def estimate_respiration_frequency(parameters: np.ndarray, repetition_time: float) -> float | None:
    """Return the frequency in Hz of a respiratory peak in the motion spectrum, or None."""
    segment_length = max(round(SEGMENT_SECONDS / repetition_time), MIN_SEGMENT_VOLUMES)
    if repetition_time > MAX_REPETITION_TIME or len(parameters) < 2 * segment_length:
        return None
    steps_mm = _clip_outliers(np.diff(parameters * MM_PER_UNIT, axis=0))
    frequencies, step_power = signal.welch(
        steps_mm, 1 / repetition_time, nperseg=segment_length, axis=0
    )
    frequencies, step_power = frequencies[1:], step_power[1:]
    difference_gain = 2 * np.sin(np.pi * frequencies * repetition_time)
    position_power = step_power / difference_gain[:, None] ** 2
    # Drift has a flat step spectrum, and noise a flat position spectrum. A peak exceeds both.
    is_peak = step_power > MIN_PEAK_RATIO * np.median(step_power, axis=0)
    is_peak &= position_power > MIN_PEAK_RATIO * np.median(position_power, axis=0)
    # Slow true motion has a spectrum that only falls; a peak has a trough below it.
    is_peak &= position_power > MIN_PROMINENCE * np.minimum.accumulate(position_power, axis=0)
    low_hz, high_hz = RESPIRATION_RANGE_HZ
    is_peak &= ((frequencies >= low_hz) & (frequencies <= high_hz))[:, None]
    if not is_peak.any():
        return None
    index, column = np.unravel_index(np.argmax(step_power * is_peak), is_peak.shape)
    amplitude_mm = np.sqrt(2) * steps_mm[:, column].std() / difference_gain[index]
    return float(frequencies[index]) if amplitude_mm <= MAX_AMPLITUDE_MM else None


def remove_respiration(
    parameters: np.ndarray, repetition_time: float, frequency_hz: float
) -> np.ndarray:
    """Subtract the oscillation around `frequency_hz` from motion parameters.

    A linear notch filter would attenuate an abrupt movement and spread it to adjacent volumes.
    Here the oscillation is fitted with outlying steps treated as missing, so they keep their size.

    Parameters
    ----------
    parameters : ndarray of shape (volumes, 6)
        Translations in mm, then rotations in radians.
    repetition_time : float
        In seconds.
    frequency_hz : float
        The result of `estimate_respiration_frequency`.

    Returns
    -------
    ndarray of shape (volumes, 6)
    """
    steps = np.diff(parameters, axis=0)
    step_count = len(steps)
    padded_length = step_count + round(2 * PADDING_SECONDS / repetition_time)
    frequencies = np.fft.rfftfreq(padded_length, repetition_time)
    stopband = np.abs(frequencies - frequency_hz) <= STOPBAND_HALF_WIDTH_HZ
    oscillation = np.zeros((padded_length, steps.shape[1]))
    for _ in range(ITERATION_COUNT):
        residuals = steps - oscillation[:step_count]
        inliers = residuals * (_clip_outliers(residuals) == residuals)
        spectrum = np.fft.rfft(inliers, padded_length, axis=0) * stopband[:, None]
        oscillation += np.fft.irfft(spectrum, padded_length, axis=0)
    return np.vstack([parameters[:1], steps - oscillation[:step_count]]).cumsum(axis=0)


def _clip_outliers(values: np.ndarray) -> np.ndarray:
    """Clip each column at `OUTLIER_Z` robust standard deviations from its median."""
    median = np.median(values, axis=0)
    limit = OUTLIER_Z * stats.median_abs_deviation(values, axis=0, scale="normal")
    return values.clip(median - limit, median + limit)
