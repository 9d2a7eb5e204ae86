"""Detection of volumes that the scanner corrupted. Time series are (volumes, voxels) arrays."""

import numpy as np
from scipy import ndimage, stats

BLANK_FRACTION = 0.75  # of the median global signal; motion and physiology lower it far less
SAMPLE_VOXELS = 4000  # about 60 per slice at 2 mm, enough to detect a single corrupted slice
MEDIAN_WINDOW = 15  # volumes; bursts of up to 7 outliers do not enter the running median
MIN_OUTLIER_RATIO = 1.5  # times the median volume's residual, like fMRIPrep's DVARS threshold
MIN_OUTLIER_Z = 5.0  # robust z-score; protects low-noise data, whose residuals vary with the signal


def find_blank_volumes(global_signal: np.ndarray) -> np.ndarray:
    """Return the mask of volumes whose global signal is under `BLANK_FRACTION` of its median."""
    median = np.median(global_signal)
    return (global_signal < BLANK_FRACTION * median) & (median > 0)


def count_trailing_noise_volumes(global_signal: np.ndarray) -> int:
    """Count the consecutive blank volumes at the end of a run, such as NORDIC's noise scans."""
    return int(np.argmin(find_blank_volumes(global_signal)[::-1]))


def sample_voxel_indices(voxel_count: int) -> np.ndarray:
    """Return a reproducible, sorted random sample of at most `SAMPLE_VOXELS` indices."""
    return np.sort(np.random.default_rng(0).permutation(voxel_count)[:SAMPLE_VOXELS])


def find_outlier_volumes(time_series: np.ndarray) -> np.ndarray:
    """Detect slice dropout, RF spikes and transient changes of global intensity.

    A volume's score is the RMS over voxels of its residual from the running median, in units of
    each voxel's typical residual. Unlike DVARS, the score is high only at the corrupted volume,
    and not at its successor or at a lasting change of head position.

    Parameters
    ----------
    time_series : ndarray of shape (volumes, voxels)
        Motion-corrected brain voxels.

    Returns
    -------
    ndarray of bool, shape (volumes,)
        True where the score exceeds both `MIN_OUTLIER_RATIO` and `MIN_OUTLIER_Z`.
    """
    sample = time_series[:, sample_voxel_indices(time_series.shape[1])]
    residuals = np.abs(sample - _compute_running_median(sample))
    scales = np.quantile(residuals, 0.75, axis=0)  # the median is 0 in coarsely quantized voxels
    if not scales.any():
        return np.zeros(len(sample), bool)
    scores = np.sqrt(np.mean((residuals[:, scales > 0] / scales[scales > 0]) ** 2, axis=1))
    median, std = np.median(scores), stats.median_abs_deviation(scores, scale="normal")
    return scores > max(MIN_OUTLIER_RATIO * median, median + MIN_OUTLIER_Z * std)


def _compute_running_median(time_series: np.ndarray) -> np.ndarray:
    """Filter the concatenated voxels, since SciPy's median filter is far faster in 1D."""
    radius = MEDIAN_WINDOW // 2
    padded = np.pad(time_series.T, ((0, 0), (radius, radius)), "symmetric")
    filtered = ndimage.median_filter(padded.ravel(), MEDIAN_WINDOW)
    return filtered.reshape(padded.shape)[:, radius:-radius].T
