"""Sign-odd moments of whitened signals: evidence of direction that no covariance contains.

After symmetric whitening, two regions with symmetric coupling have no shared activity left. If
region i drives j more than j drives i, some of i's skewed activity remains in j. It is detected by
correlating j with a probe: an even function of i, such as its magnitude. That moment changes sign
with the data, so its mean is 0 for every Gaussian process, whatever its covariance or lags.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numba import njit
from scipy import fft
from scipy.ndimage import uniform_filter1d

from bids_app.models.bebop.signals import PreprocessedRun

SPATIAL_RIDGE = 0.05  # of a unit diagonal; the ratio of regions to samples is added to it
SPECTRAL_FLOOR = 0.5  # of the mean power; keeps whitening from amplifying a filter's stop band
SPECTRAL_SMOOTHING = 0.06  # width of the moving average, as a fraction of all frequencies
PROBE_RIDGE = 1e-3  # of the mean variance of the basis functions
# Taps at lags -2 to 2: a sample at two scales, its neighbors, and their sums and differences.
PROBE_FILTERS = np.array(
    [
        [0, 0, 2, 0, 0],
        [0, 0, 1, 0, 0],
        [0, 1, 0, 0, 0],
        [0, 0, 0, 1, 0],
        [0, 1, 1, 0, 0],
        [0, 0, 1, 1, 0],
        [0, -1, 1, 0, 0],
        [0, 0, 1, -1, 0],
        [1, 0, 1, 0, 0],
        [0, 0, 1, 0, 1],
        [0, 1, 1, 1, 0],
    ],
    np.float32,
)


@dataclass(frozen=True)
class StandardizedRun:
    """`values`, (n_regions, n_samples), with zero mean and unit variance over `observed_mask`.

    Regions outside `region_mask` are 0.
    """

    values: np.ndarray
    observed_mask: np.ndarray
    region_mask: np.ndarray

    @classmethod
    def from_preprocessed(cls, run: PreprocessedRun) -> Self:
        """Standardize `run`, and insert zeros for its invalid regions."""
        values = np.zeros((len(run.region_mask), len(run.observed_mask)), np.float32)
        values[run.region_mask] = run.values
        return cls(values, run.observed_mask, run.region_mask).replace_values(values)

    @property
    def observed_values(self) -> np.ndarray:
        """The uncensored samples."""
        return self.values[:, self.observed_mask]

    def select_valid_regions(self) -> Self:
        """Return the run without the regions outside `region_mask`."""
        mask = self.region_mask
        return replace(self, values=self.values[mask], region_mask=mask[mask])

    def replace_values(self, values: np.ndarray) -> Self:
        """Return a run with the same masks and with `values`, standardized."""
        observed = values[:, self.observed_mask]
        scale = self.region_mask / np.maximum(observed.std(axis=1), np.float32(1e-12))
        standardized = (values - observed.mean(axis=1, keepdims=True)) * scale[:, None]
        return replace(self, values=np.ascontiguousarray(standardized, np.float32))


@dataclass(frozen=True)
class SpatialModel:
    """The symmetric whitening matrix, correlation and partial correlation of some runs."""

    whitening: np.ndarray
    correlation: np.ndarray
    partial_correlation: np.ndarray
    n_samples: int


def fit_spatial_model(runs: Iterable[StandardizedRun]) -> SpatialModel:
    """Pool the correlation of `runs`, and whiten it symmetrically.

    Regions are first scaled to unit partial variance. At unit total variance, a hub would seem to
    be driven by its neighbors even where all coupling is symmetric.
    """
    scatter, n_samples = np.zeros(()), 0
    for run in runs:
        observed = run.observed_values
        scatter, n_samples = scatter + observed @ observed.T, n_samples + observed.shape[1]
    correlation, identity = normalize_diagonal(scatter), np.eye(len(scatter))
    ridge = SPATIAL_RIDGE + np.count_nonzero(scatter.diagonal()) / n_samples
    precision = np.linalg.inv(correlation + ridge * identity)
    unit_precision = normalize_diagonal(precision)
    eigenvalues, eigenvectors = np.linalg.eigh(unit_precision)
    whitening = (eigenvectors * eigenvalues**0.5) @ eigenvectors.T * precision.diagonal() ** 0.5
    return SpatialModel(
        whitening.astype(np.float32), correlation, identity - unit_precision, n_samples
    )


def normalize_diagonal(matrix: np.ndarray) -> np.ndarray:
    """Scale a Hermitian `matrix` to a unit diagonal. Rows of zeros remain 0."""
    scale = np.maximum(matrix.diagonal().real, 1e-12) ** -0.5
    return matrix * np.outer(scale, scale)


def whiten_run(run: StandardizedRun, model: SpatialModel) -> StandardizedRun:
    """Decorrelate the regions, then flatten their mean spectrum with one zero-phase filter."""
    run = run.replace_values(model.whitening @ run.values)
    coefficients = fft.dct(run.values, norm="ortho")
    power = np.square(coefficients[run.region_mask]).mean(axis=0)
    power = uniform_filter1d(power, 1 + 2 * round(SPECTRAL_SMOOTHING * len(power) / 2))
    gain = (power + SPECTRAL_FLOOR) ** -0.5
    return run.replace_values(fft.idct(coefficients * gain, norm="ortho"))


@njit(cache=True, fastmath=True, error_model="numpy")
def compute_probe_basis(values: np.ndarray) -> np.ndarray:
    """Return even functions of float32 `values`, (n_functions, n_regions, n_samples).

    The last is the square. The others are `sqrt(1 + f**2)` for each output f of `PROBE_FILTERS`,
    less its mean slope times f, which would respond to mere correlation (Stein's identity).
    """
    n_regions, n_samples = values.shape
    basis = np.empty((len(PROBE_FILTERS) + 1, n_regions, n_samples), np.float32)
    padded, filtered = np.zeros(n_samples + 4, np.float32), np.empty(n_samples, np.float32)
    for region in range(n_regions):
        for sample in range(n_samples):
            padded[sample + 2] = values[region, sample]
            basis[-1, region, sample] = values[region, sample] ** 2
        for index in range(len(PROBE_FILTERS)):
            taps, output, slope = PROBE_FILTERS[index], basis[index, region], np.float32(0)
            for sample in range(n_samples):
                total = np.float32(0)
                for tap in range(5):
                    total += taps[tap] * padded[sample + tap]
                filtered[sample] = total
            for sample in range(n_samples):
                output[sample] = np.sqrt(np.float32(1) + filtered[sample] * filtered[sample])
                slope += filtered[sample] / output[sample]
            slope /= np.float32(n_samples)
            for sample in range(n_samples):
                output[sample] -= slope * filtered[sample]
    return basis


def fit_probe(runs: Iterable[StandardizedRun]) -> np.ndarray:
    """Return the basis weights that best predict each whitened signal from its even functions.

    This is the quasi-likelihood score of Pham and Garat (1997), restricted to even functions. One
    probe serves all regions. It adapts to the sign and shape of the skewness, and to filters that
    shift phases. Its variance equals its covariance with the signal, and tends to 0 for Gaussian
    signals.
    """
    gram, products = np.zeros(()), np.zeros(())
    for run in runs:
        basis = compute_probe_basis(run.values).compress(run.observed_mask, axis=2)
        basis = (basis - basis.mean(axis=2, keepdims=True)).reshape(len(basis), -1)
        gram, products = gram + basis @ basis.T, products + basis @ run.observed_values.ravel()
    ridge = PROBE_RIDGE * gram.diagonal().mean() * np.eye(len(gram))
    return np.linalg.solve(gram + ridge, products).astype(np.float32)


def compute_moments(run: StandardizedRun, probe: np.ndarray) -> np.ndarray:
    """Return the covariance of region i's probe with region j's signal, (n_regions, n_regions)."""
    responses = probe @ compute_probe_basis(run.values).reshape(len(probe), -1)
    weights = np.divide(run.observed_mask, run.observed_mask.sum(), dtype=np.float32)
    return responses.reshape(run.values.shape) @ (run.values * weights).T


def draw_surrogates(
    rng: np.random.Generator, run: StandardizedRun, count: int
) -> Iterator[StandardizedRun]:
    """Rotate all regions by the same random phases, which preserves every cross-spectrum."""
    spectrum = fft.rfft(run.values)
    spectrum[:, 0] = 0
    for phases in rng.uniform(0, 2 * np.pi, (count, spectrum.shape[1])):
        rotated = spectrum * np.exp(1j * phases).astype(np.complex64)
        yield replace(run, values=fft.irfft(rotated, run.values.shape[1]))
