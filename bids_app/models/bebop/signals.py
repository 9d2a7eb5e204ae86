"""Preprocessing of regional signals for all networks: robust scaling, resampling and masking."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from scipy.signal import resample_poly

from bids_app.models.scans import Run

SAMPLING_SECONDS = 2.0  # the paper's repetition time; BOLD has little power above 0.25 Hz
MIN_SAMPLES = 15  # 30 s; the networks' filters and windows need at least this length


@dataclass(frozen=True)
class PreprocessedRun:
    """Scaled `values`, (n_valid_regions, n_samples), at intervals of `SAMPLING_SECONDS`.

    `observed_mask`, (n_samples,), is False at censored samples, whose values are interpolated.
    `region_mask`, (n_regions,), is True for regions that are neither missing nor constant.
    """

    values: np.ndarray
    observed_mask: np.ndarray
    region_mask: np.ndarray
    repetition_time: float

    @property
    def is_mappable(self) -> bool:
        """Whether there are at least 2 valid regions and `MIN_SAMPLES` observed samples."""
        return len(self.values) > 1 and self.observed_mask.sum() >= MIN_SAMPLES

    def to_tensors(self, device: torch.device | str) -> tuple[torch.Tensor, ...]:
        """Return `values`, `observed_mask` and `repetition_time` as float32 tensors."""
        return tuple(
            torch.as_tensor(array, dtype=torch.float32, device=device)
            for array in (self.values, self.observed_mask, self.repetition_time)
        )


def preprocess_run(run: Run) -> PreprocessedRun:
    """Scale and resample the valid regions of `run`, preserving the timing of censored volumes."""
    finite = np.isfinite(run.signals)
    sample_mask = finite.sum(axis=1) > finite.any(axis=0).sum() / 2
    uncensored = run.signals[sample_mask].astype(float)
    region_mask = finite[sample_mask].all(axis=0) & (uncensored != uncensored[:1]).any(axis=0)
    if not region_mask.any():
        return PreprocessedRun(
            np.empty((0, 0), np.float32), np.empty(0, bool), region_mask, run.repetition_time
        )

    volumes = np.arange(len(sample_mask))
    scaled = robust_scale(uncensored[:, region_mask])
    interpolated = scaled.T
    if not sample_mask.all():
        interpolated = np.stack(
            [np.interp(volumes, volumes[sample_mask], signal) for signal in scaled.T]
        )
    ratio = Fraction(run.repetition_time / SAMPLING_SECONDS).limit_denominator(40)
    values = resample_poly(
        interpolated, ratio.numerator, ratio.denominator, axis=1, padtype="symmetric"
    )
    observed_mask = np.interp(np.arange(values.shape[1]) / float(ratio), volumes, sample_mask) > 0.5
    return PreprocessedRun(
        values.astype(np.float32), observed_mask, region_mask, run.repetition_time
    )


def robust_scale(signals: np.ndarray) -> np.ndarray:
    """Subtract each column's median and divide by its interquartile range (else its range)."""
    lower, median, upper = np.percentile(signals, [25, 50, 75], axis=0)
    return (signals - median) / np.where(upper > lower, upper - lower, np.ptp(signals, axis=0))
