"""Estimation and removal of regional hemodynamic delays, which would imitate direction."""

from collections.abc import Sequence

import numpy as np
from scipy import fft
from scipy.optimize import minimize
from scipy.signal.windows import tukey

from bids_app.models.bebop.moments import StandardizedRun, normalize_diagonal
from bids_app.models.bebop.signals import SAMPLING_SECONDS

BAND_COUNT = 10  # of equal width, up to the Nyquist frequency
COARSE_BAND_COUNT = 3  # below 0.075 Hz, a delay of 3 s is less than a quarter of a period
NEIGHBOR_COUNT = 6  # most coherent partners of each region; other pairs add only noise
SPECTRAL_RIDGE = 0.3  # of the mean power
TAPER_FRACTION = 0.3  # without a taper, spectral leakage biases the delays toward 0 by a third


def estimate_delays(runs: Sequence[StandardizedRun]) -> np.ndarray:
    """Return each region's delay in seconds, relative to the mean, as pooled over `runs`.

    The delays maximize the squared zero-lag partial correlations of strongly coupled pairs.
    Partial coherence is used because a global signal has delays of its own.
    """
    frequencies, coherence = compute_partial_coherence(runs)
    n_regions = coherence.shape[1]
    power = np.square(np.abs(coherence)).sum(axis=0)
    neighbor_mask = (-power).argsort(axis=1).argsort(axis=1) < NEIGHBOR_COUNT
    rows, columns = np.nonzero(np.triu(neighbor_mask | neighbor_mask.T, 1))
    pair_coherence = coherence[:, rows, columns] / np.sqrt(power.max() + 1e-12)

    def compute_loss(delays: np.ndarray, n_bands: int) -> tuple[float, np.ndarray]:
        angular_frequencies = 2 * np.pi * frequencies[:n_bands]
        phases = np.outer(angular_frequencies, delays[rows] - delays[columns])
        aligned = pair_coherence[:n_bands] * np.exp(1j * phases)
        correlation = aligned.real.sum(axis=0)
        slopes = 2 * correlation * (angular_frequencies @ aligned.imag)
        gradient = np.bincount(rows, slopes, n_regions) - np.bincount(columns, slopes, n_regions)
        return -np.square(correlation).sum(), gradient

    delays = np.zeros(n_regions)
    for n_bands in (COARSE_BAND_COUNT, BAND_COUNT):
        delays = minimize(compute_loss, delays, (n_bands,), "L-BFGS-B", jac=True).x
    return delays - delays.mean()


def compute_partial_coherence(runs: Sequence[StandardizedRun]) -> tuple[np.ndarray, np.ndarray]:
    """Return each band's mean frequency, and its complex partial coherence with a zero diagonal."""
    n_regions = len(runs[0].values)
    cross_spectra = np.zeros((BAND_COUNT, n_regions, n_regions), np.complex64)
    counts, frequency_sums = np.zeros((2, BAND_COUNT))
    for run in runs:
        taper = tukey(run.values.shape[1], TAPER_FRACTION).astype(np.float32)
        spectrum = fft.rfft(run.values * taper, norm="ortho")
        frequencies = fft.rfftfreq(run.values.shape[1], SAMPLING_SECONDS)
        bands = (frequencies * 2 * SAMPLING_SECONDS * BAND_COUNT).astype(int)
        for band in range(BAND_COUNT):
            coefficients = spectrum[:, bands == band]
            cross_spectra[band] += coefficients @ coefficients.conj().T
            counts[band] += coefficients.shape[1]
            frequency_sums[band] += (np.abs(coefficients) ** 2 @ frequencies[bands == band]).sum()
    band_power = np.trace(cross_spectra, axis1=1, axis2=2).real
    ridges = SPECTRAL_RIDGE * np.maximum(counts, 1)
    coherence = np.array(
        [
            -normalize_diagonal(np.linalg.inv(matrix + ridge * np.eye(n_regions)))
            for matrix, ridge in zip(cross_spectra, ridges, strict=True)
        ]
    )
    return frequency_sums / np.maximum(band_power, 1e-12), coherence * (1 - np.eye(n_regions))


def advance_run(run: StandardizedRun, delays: np.ndarray) -> StandardizedRun:
    """Shift each region earlier by its entry of `delays`, in seconds."""
    n_samples = run.values.shape[1]
    frequencies = fft.rfftfreq(2 * n_samples, SAMPLING_SECONDS)
    spectrum = fft.rfft(np.hstack([run.values, run.values[:, ::-1]]))
    phases = np.outer(2 * np.pi * delays, frequencies).astype(np.float32)
    shifted = fft.irfft(spectrum * (np.cos(phases) + 1j * np.sin(phases)))
    return run.replace_values(shifted[:, :n_samples])
