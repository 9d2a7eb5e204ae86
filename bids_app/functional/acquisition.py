"""Corrections for the acquisition: non-steady-state volumes, slice timing and multiple echoes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from bids_app.imaging.volume import Series

BASELINE_VOLUME_COUNT = 40  # enough for a robust median, and too few to be affected by drift
NON_STEADY_Z = 3.5  # modified z-score (Iglewicz and Hoaglin, 1993), as in fMRIPrep
MIN_RELATIVE_CHANGE = 0.01  # physiological fluctuations of the global signal reach this size
SINC_LOBES = 4  # of the Lanczos kernel: its gain is within 2% of one up to 0.16 Hz at a TR of 2 s
T2STAR_RANGE_SECONDS = (0.002, 0.5)


@dataclass(frozen=True)
class SliceTiming:
    """The acquisition time of each slice along `axis`, as a fraction of the repetition time."""

    axis: int
    phases: np.ndarray

    @property
    def reference_phase(self) -> float:
        """The phase to which every slice is interpolated: the middle of the acquisition."""
        return float(self.phases.min() + self.phases.max()) / 2


def count_non_steady_volumes(series: Series) -> int:
    """Count the initial volumes whose global signal is an outlier among the first volumes."""
    global_signal = series.read(0, min(series.volume_count, BASELINE_VOLUME_COUNT)).mean((1, 2, 3))
    median = np.median(global_signal)
    deviations = np.abs(global_signal - median)
    outlier_limit = NON_STEADY_Z * np.median(deviations) / 0.6745
    threshold = max(outlier_limit, MIN_RELATIVE_CHANGE * abs(median))
    return int(np.argmin(deviations > threshold))


def select_volumes(series: Series, start: int, stop: int) -> Series:
    """Return a lazy view of the volumes from `start` up to, but excluding, `stop`."""
    length = min(stop, series.volume_count) - start
    return replace(series, read=lambda i, j: series.read(start + i, start + j), volume_count=length)


def replace_volumes(series: Series, volume_mask: np.ndarray) -> Series:
    """Replace each volume in `volume_mask` by the last valid one, or else by the first valid one.

    This keeps slice timing correction from spreading a corrupted volume to its neighbors.

    Parameters
    ----------
    series : Series
    volume_mask : ndarray of bool, shape (volumes,)
        The corrupted volumes.

    Returns
    -------
    Series
        Lazy: volumes are replaced when they are read.
    """
    indices = np.arange(series.volume_count)
    sources = np.maximum.accumulate(np.where(volume_mask, np.argmin(volume_mask), indices))
    cached: dict[int, np.ndarray] = {}  # seeking backward in a gzip file restarts decompression

    def read(start: int, stop: int) -> np.ndarray:
        nonlocal cached
        volumes = cached | dict(enumerate(series.read(start, stop), start))
        requested = sources[start:stop].tolist()
        for index in set(requested) - set(volumes):
            volumes[index] = series.read(index, index + 1)[0]
        cached = {requested[-1]: volumes[requested[-1]]}
        return np.stack([volumes[index] for index in requested])

    return replace(series, read=read) if volume_mask.any() else series


def correct_slice_timing(series: Series, timing: SliceTiming) -> Series:
    """Interpolate every slice to `timing.reference_phase`, with a Lanczos kernel.

    Parameters
    ----------
    series : Series
    timing : SliceTiming

    Returns
    -------
    Series
        Lazy: volumes are interpolated when they are read.
    """
    offsets = np.arange(-SINC_LOBES, SINC_LOBES + 1)
    distances = offsets[:, None] + timing.phases - timing.reference_phase
    kernel = np.sinc(distances) * np.sinc(distances / SINC_LOBES) * (np.abs(distances) < SINC_LOBES)
    other_axes = [axis + 1 for axis in range(3) if axis != timing.axis]
    weights = torch.as_tensor(np.expand_dims(kernel / kernel.sum(0), other_axes)).float()
    cached: dict[int, np.ndarray] = {}  # rereading a gzip file restarts decompression

    def read(start: int, stop: int) -> np.ndarray:
        nonlocal cached
        indices = np.arange(start - SINC_LOBES, stop + SINC_LOBES)
        required = indices.clip(0, series.volume_count - 1).tolist()
        if missing := [index for index in required if index not in cached]:
            cached |= dict(enumerate(series.read(missing[0], missing[-1] + 1), missing[0]))
        cached = {index: cached[index] for index in required}
        shifted = torch.zeros(stop - start, *series.shape)
        for offset, volume in enumerate(shifted):
            window = required[offset : offset + len(weights)]
            for index, weight in zip(window, weights, strict=True):
                volume.addcmul_(torch.as_tensor(cached[index]), weight)
        return shifted.numpy()

    return replace(series, read=read)


def compute_echo_weights(means: np.ndarray, echo_seconds: Sequence[float]) -> np.ndarray:
    """Compute the T2*-weighted combination of echoes, TE exp(-TE / T2*) (Posse et al., 1999).

    T2* is a log-linear fit weighted by the squared signal, so that late echoes at the noise floor
    have little influence.

    Parameters
    ----------
    means : ndarray of shape (echoes, voxels)
        Temporal mean of each echo.
    echo_seconds : sequence of float
        Echo times.

    Returns
    -------
    ndarray of shape (echoes, voxels)
        Weights that sum to 1 in each voxel.
    """
    times = np.array(echo_seconds)[:, None]
    signal = np.maximum(means.astype(float), 1e-6 * means.max())
    centered = times - (signal**2 * times).sum(0) / (signal**2).sum(0)
    decay_rate = -(signal**2 * centered * np.log(signal)).sum(0) / (signal**2 * centered**2).sum(0)
    min_t2star, max_t2star = T2STAR_RANGE_SECONDS
    weights = times * np.exp(-times * decay_rate.clip(1 / max_t2star, 1 / min_t2star))
    return (weights / weights.sum(0)).astype(np.float32)
