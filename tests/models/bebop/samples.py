"""Small runs and cohorts for the tests of BEBOP."""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.ndimage import gaussian_filter1d
from scipy.signal import fftconvolve

from bids_app.evaluation.cohort import Cohort
from bids_app.models.scans import Run, Scan

CHAIN = np.diag([0.3, 0.3, 0.3], 1)  # region i drives i + 1


def simulate_runs(mixing, count=30, delays=0.0, noise=0.2, sign=1, seed=0):
    """Simulate runs of 5 min from sparse events and a mixing matrix (sources, regions)."""
    rng = np.random.default_rng(seed)
    seconds = np.arange(80)[:, None] / 2 - delays + np.zeros(mixing.shape[1])
    response = stats.gamma.pdf(seconds, 6) - stats.gamma.pdf(seconds, 16) / 6
    events = sign * (rng.random((count, 680, len(mixing))) < 0.05)
    signals = fftconvolve(events @ mixing, response[None], axes=1)[:, 80:680:4]
    signals = signals / signals.std(axis=(0, 1)) + noise * rng.normal(size=signals.shape)
    return [Run(values, 2.0) for values in signals]


def compute_mixing(weights):
    return np.linalg.inv(np.eye(len(weights)) - weights)


def make_modular_signals(rng, n_volumes=80, regions=9, n_modules=3, noise=0.3):
    """Smooth signals in which region i follows the source `i % modules`."""
    sources = rng.normal(size=(n_volumes, n_modules))[:, np.arange(regions) % n_modules]
    return gaussian_filter1d(sources + noise * rng.normal(size=sources.shape), 1, axis=0)


def make_scan(signals, participant_id=None, repetition_time=2.0, session="", group=None):
    run = Run(signals, repetition_time, f"{participant_id}{session}_task-rest")
    return Scan(
        pd.DataFrame(signals).corr().to_numpy(), runs=(run,), person=participant_id, group=group
    )


def make_cohort(scans, y_true=None, classes=()):
    table = pd.DataFrame(
        {"participant_id": [scan.person for scan in scans], "truth": y_true, "site": np.nan}
    )
    regions = pd.DataFrame({"name": [f"r{index}" for index in range(len(scans[0].fc))]})
    return Cohort(scans, table, regions, "Test", None if y_true is None else "target", classes)
