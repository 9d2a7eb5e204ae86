"""Detrending, band-pass filtering and regression of 34 confounds, compared with nilearn."""

from functools import partial

import numpy as np
from nilearn import signal

from benchmarks.harness import BenchmarkRow, measure_cost
from bids_app.functional.filtering import (
    BandpassFilter,
    build_denoising_operator,
    compute_degrees_of_freedom,
)

SIZES = [(156, 50_000, 2.0), (1200, 50_000, 0.72)]  # volumes, voxels, TR


def denoise_with_connectomap(time_series, confounds, repetition_time):
    operator = build_denoising_operator(
        confounds, np.ones(len(time_series), bool), BandpassFilter(0.01, 0.16, repetition_time)
    )
    compute_degrees_of_freedom(operator)
    return operator.astype(np.float32) @ time_series


def denoise_with_nilearn(time_series, confounds, repetition_time):
    return signal.clean(
        time_series,
        confounds=confounds,
        standardize=None,
        t_r=repetition_time,
        high_pass=0.01,
        low_pass=0.16,
        butterworth__order=4,
        butterworth__padtype="even",
        butterworth__padlen=len(time_series) - 1,
    )


def run_benchmark(directory):
    rng = np.random.default_rng(0)
    for volume_count, voxel_count, repetition_time in SIZES:
        time_series = rng.standard_normal((volume_count, voxel_count), np.float32)
        arguments = (time_series, rng.normal(size=(volume_count, 34)), repetition_time)
        actual, cost = measure_cost(partial(denoise_with_connectomap, *arguments))
        expected, peer_cost = measure_cost(partial(denoise_with_nilearn, *arguments))
        difference = np.abs(actual - expected + expected.mean(0)).max() / expected.std()
        build_row = partial(
            BenchmarkRow,
            "Confounds and filtering",
            f"{voxel_count:,} time series of {volume_count:,} volumes",
        )
        yield build_row("connectomap", cost, f"within {difference:.0e} SD of nilearn")
        yield build_row("nilearn", peer_cost)
