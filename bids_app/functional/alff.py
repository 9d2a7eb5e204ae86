"""Amplitude of low-frequency fluctuations (ALFF; Zang et al., 2007), as XCP-D defines it."""

import numpy as np

from bids_app.functional.filtering import BandpassFilter
from bids_app.functional.time_series import MATMUL_BLOCK_VOXELS


def compute_alff(
    time_series: np.ndarray, sample_mask: np.ndarray, band: BandpassFilter
) -> np.ndarray:
    """Compute twice the mean, over the passband, of the square root of the power spectrum.

    The spectrum is the Lomb-Scargle periodogram of the retained volumes, scaled to the variance
    that each frequency explains. Without censoring, that is the ordinary periodogram.

    Parameters
    ----------
    time_series : ndarray of shape (retained volumes, voxels)
        Denoised, with a mean of 0.
    sample_mask : ndarray of bool, shape (volumes,)
        The retained volumes.
    band : BandpassFilter
        A cutoff of 0 extends the band to that end of the spectrum.

    Returns
    -------
    ndarray of shape (voxels,)
        In the units of `time_series`.

    Examples
    --------
    One of the 20 frequencies in this band has a standard deviation of 5:

    >>> wave = 5 * np.sqrt(2) * np.sin(2 * np.pi * 0.05 * 2.0 * np.arange(100))
    >>> compute_alff(wave[:, None], np.ones(100, bool), BandpassFilter(0.01, 0.11, 2.0)).round(3)
    array([0.5])
    """
    seconds = np.flatnonzero(sample_mask) * band.repetition_time
    phases = 2 * np.pi * np.outer(_select_frequencies(sample_mask, band), seconds)
    # Lomb's phase offset makes the sine and the cosine orthogonal over the retained volumes.
    phases -= np.angle(np.exp(2j * phases).sum(1, keepdims=True)) / 2
    basis = np.vstack([np.cos(phases), np.sin(phases)])
    basis /= np.sqrt(len(seconds)) * np.linalg.norm(basis, axis=1, keepdims=True)
    basis = basis.astype(time_series.dtype)
    amplitudes = []
    for start in range(0, time_series.shape[1], MATMUL_BLOCK_VOXELS):
        cosine, sine = np.split(basis @ time_series[:, start : start + MATMUL_BLOCK_VOXELS], 2)
        amplitudes.append(np.sqrt(cosine**2 + sine**2).mean(0))
    return 2 * np.concatenate(amplitudes)


def _select_frequencies(sample_mask: np.ndarray, band: BandpassFilter) -> np.ndarray:
    """Return the frequencies from that nearest to `low_hz`, to before that nearest to `high_hz`."""
    nyquist_hz = 0.5 / band.repetition_time
    frequencies = np.fft.rfftfreq(len(sample_mask), band.repetition_time)[1:]
    if not sample_mask.all():  # XCP-D's grid then ends at Nyquist, even for an odd volume count
        frequencies = np.linspace(0, nyquist_hz, len(frequencies) + 1)[1:]
    start, stop = (
        np.abs(frequencies - cutoff_hz).argmin()
        for cutoff_hz in (band.low_hz, band.high_hz or nyquist_hz)
    )
    return frequencies[start : max(stop, start + 1)]
