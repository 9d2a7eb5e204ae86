"""Simulated cohorts whose regions are coupled as in a brain: densely, reciprocally, in modules.

Participants share a graph and each region's delay and noise level, and vary around them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import fft
from scipy.linalg import expm
from scipy.signal import lfilter

from bids_app.models.bebop.dynamics import (
    STEP_SECONDS,
    integrate_balloon_model,
    integrate_linear_activity,
    simulate_switching,
)
from bids_app.models.bebop.simulator import BURN_IN_SECONDS, draw_log_uniform
from bids_app.models.scans import Run

REGIONS_PER_MODULE = 15
PARTICIPANT_WEIGHT_SIGMA = 0.25  # of the logarithm of each weight
PARTICIPANT_DELAY_SECONDS = 0.25  # standard deviation around a region's delay


@dataclass(frozen=True)
class CohortConfig:
    """Settings of a simulated cohort. Each `*_sigma` is a standard deviation of a logarithm.

    `asymmetry` is the largest `|w_ij - w_ji| / (w_ij + w_ji)`; 0 gives symmetric coupling.
    Inputs are on for `on_fraction` of the time, and 0.5 gives them no skewness. `balloon_drive`
    is the root mean square input of the balloon model; 0 selects a linear double-gamma response.
    Amplitudes of shared inputs, noise and global signal are relative to a region's own.
    """

    n_regions: int = 100
    density: float = 0.2
    asymmetry: float = 0.9
    weight_sigma: float = 1.0
    spectral_radius: float = 0.85
    time_constant_seconds: float = 0.3
    on_fraction: float = 0.15
    on_seconds: float = 2.5
    input_sigma: float = 0.1
    shared_input: float = 0.4
    balloon_drive: float = 0.0
    delay_sd_seconds: float = 0.5
    noise: float = 0.4
    noise_sigma: float = 0.3
    global_signal: float = 0.4
    repetition_time: float = 2.0
    low_pass_hz: float = 0.16
    global_signal_regression: bool = False


def draw_cohort_config(rng: Generator, n_regions: int) -> CohortConfig:
    """Draw settings from wide ranges. A fifth of the draws have symmetric coupling."""
    return CohortConfig(
        n_regions,
        density=min(1, draw_log_uniform(rng, 10, 40) / n_regions),
        asymmetry=rng.uniform(0.3, 1) * (rng.random() > 0.2),
        weight_sigma=rng.uniform(0.3, 1.3),
        spectral_radius=rng.uniform(0.6, 0.95),
        time_constant_seconds=draw_log_uniform(rng, 0.05, 1),
        on_fraction=rng.choice([rng.uniform(0.05, 0.3), 0.5, 0.85], p=[0.75, 0.2, 0.05]),
        on_seconds=draw_log_uniform(rng, 1, 6),
        input_sigma=rng.uniform(0, 0.3),
        shared_input=rng.uniform(0, 0.8),
        balloon_drive=draw_log_uniform(rng, 0.02, 0.3) * (rng.random() < 0.5),
        delay_sd_seconds=rng.uniform(0, 1),
        noise=draw_log_uniform(rng, 0.15, 1),
        noise_sigma=rng.uniform(0, 0.6),
        global_signal=rng.uniform(0, 0.8),
        repetition_time=rng.choice([0.8, 1.5, 2, 2, 2.5, 3]),
        low_pass_hz=rng.choice([0.08, 0.1, 0.16, np.inf]),
        global_signal_regression=rng.random() < 0.25,
    )


class CohortSimulator:
    """A population in which region i drives j by `weights[i, j]`."""

    def __init__(self, rng: Generator, config: CohortConfig) -> None:
        self.rng, self.config = rng, config
        n_regions = config.n_regions
        modules = rng.integers(max(1, n_regions // REGIONS_PER_MODULE), size=n_regions)
        self.weights = draw_reciprocal_graph(rng, modules, config)
        membership = np.arange(modules.max() + 1)[:, None] == modules
        self.shared_loadings = config.shared_input * membership * rng.uniform(0.5, 1.5, n_regions)
        self.input_gains = rng.lognormal(0, config.input_sigma, n_regions)
        self.delays = rng.normal(0, config.delay_sd_seconds, n_regions)
        self.noise_levels = config.noise * rng.lognormal(0, config.noise_sigma, n_regions)
        self.global_loadings = config.global_signal * rng.uniform(0.5, 1.5, n_regions)

    def simulate_runs(self, n_participants: int, seconds: float) -> Iterator[Run]:
        """Yield one run of each of `n_participants` new participants."""
        n_steps = fft.next_fast_len(round((2 * BURN_IN_SECONDS + seconds) / STEP_SECONDS), True)
        for _ in range(n_participants):
            signals = self._sample_bold(self._simulate_activity(n_steps), seconds)
            yield Run(self._preprocess(self._add_noise(signals)), self.config.repetition_time)

    def _simulate_activity(self, n_steps: int) -> np.ndarray:
        rng, config = self.rng, self.config
        weights = self.weights * rng.lognormal(0, PARTICIPANT_WEIGHT_SIGMA, self.weights.shape)
        leak = np.eye(config.n_regions) - scale_spectral_radius(weights, config.spectral_radius)
        loadings = np.vstack([np.diag(self.input_gains), self.shared_loadings])
        on_fraction = min(config.on_fraction, 1 - config.on_fraction)
        uniform_samples = rng.random((n_steps, len(loadings)), np.float32)
        inputs = simulate_switching(uniform_samples, on_fraction, config.on_seconds) - on_fraction
        mixing = (1 if config.on_fraction <= 0.5 else -1) * loadings @ np.linalg.inv(leak)
        transition = expm(-leak * STEP_SECONDS / config.time_constant_seconds)
        return integrate_linear_activity(
            np.matmul(inputs, mixing, dtype=np.float32), transition.astype(np.float32)
        )

    def _sample_bold(self, activity: np.ndarray, seconds: float) -> np.ndarray:
        config = self.config
        if config.balloon_drive:
            drive = np.maximum(config.balloon_drive * activity / activity.std(), -0.6)
            parameters = np.outer([0.65, 0.41, 1.0], np.ones(config.n_regions))
            bold = integrate_balloon_model(drive, *parameters)
        else:
            lag = 1 / (1 + 2j * np.pi * fft.rfftfreq(len(activity), STEP_SECONDS)[:, None])
            response = (lag**6 - lag**16 / 6).astype(np.complex64)
            bold = fft.irfft(fft.rfft(activity, axis=0) * response, len(activity), axis=0)
        delays = self.rng.normal(self.delays, PARTICIPANT_DELAY_SECONDS)
        times = BURN_IN_SECONDS + np.arange(0, seconds, config.repetition_time)[:, None] - delays
        return np.take_along_axis(bold, np.rint(times / STEP_SECONDS).astype(int), axis=0)

    def _add_noise(self, signals: np.ndarray) -> np.ndarray:
        standardized = (signals - signals.mean(axis=0)) / signals.std(axis=0)
        global_signal = lfilter([0.7], [1, -0.7], self.rng.normal(size=len(signals)))
        noise = self.rng.normal(0, self.noise_levels, signals.shape)
        return standardized + noise + np.outer(global_signal, self.global_loadings)

    def _preprocess(self, signals: np.ndarray) -> np.ndarray:
        config = self.config
        frequencies = np.arange(len(signals)) / (2 * len(signals) * config.repetition_time)
        high_pass = 1 - 1 / (1 + (frequencies / 0.01) ** 8)
        gain = high_pass / (1 + (frequencies / config.low_pass_hz) ** 8)
        signals = fft.idct(fft.dct(signals, axis=0) * gain[:, None], axis=0)
        if config.global_signal_regression:
            mean = signals.mean(axis=1)
            signals -= np.outer(mean, mean @ signals / (mean @ mean))
        return signals.astype(np.float32)


def draw_reciprocal_graph(rng: Generator, modules: np.ndarray, config: CohortConfig) -> np.ndarray:
    """Draw log-normal two-way weights, denser within `modules` and around hubs."""
    rows, columns = np.triu_indices(config.n_regions, 1)
    hubness = rng.normal(0, 0.5, config.n_regions)
    log_propensity = hubness[rows] + hubness[columns] + 2.5 * (modules[rows] == modules[columns])
    n_edges = max(1, round(config.density * len(rows)))
    selected = np.argsort(-log_propensity - rng.gumbel(size=len(rows)))[:n_edges]
    strengths = rng.lognormal(0, config.weight_sigma, n_edges)
    asymmetries = rng.uniform(-config.asymmetry, config.asymmetry, n_edges)
    weights = np.zeros((config.n_regions, config.n_regions))
    weights[rows[selected], columns[selected]] = strengths * (1 + asymmetries)
    weights[columns[selected], rows[selected]] = strengths * (1 - asymmetries)
    return scale_spectral_radius(weights, config.spectral_radius)


def scale_spectral_radius(weights: np.ndarray, radius: float) -> np.ndarray:
    """Scale the nonnegative `weights` so that their largest eigenvalue is `radius`."""
    return weights * radius / np.abs(np.linalg.eigvals(weights)).max()
