"""Simulated runs with a known directed graph, on which the direction network is pretrained.

Every run draws its own graph, inputs, dynamics, hemodynamics, noise and preprocessing. The ranges
are deliberately wide, so that the network gives little weight to cues specific to one regime.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import fft
from scipy.signal import butter, lfilter, sosfilt

from bids_app.models.bebop.dynamics import (
    STEP_SECONDS,
    integrate_balloon_model,
    integrate_neural_activity,
    simulate_switching,
)
from bids_app.models.scans import Run

BURN_IN_SECONDS = 40  # discarded, to remove the effect of the initial state
REPETITION_TIMES = (0.7, 0.8, 1.0, 1.2, 1.5, 2.0, 2.0, 2.0, 2.5, 3.0, 3.0)
INPUT_PROBABILITIES = {
    "skewed": 0.5,
    "symmetric": 0.12,
    "bursts": 0.06,
    "dips": 0.04,
    "gaussian": 0.28,
}
PASSBAND_PROBABILITIES = {
    (0, np.inf): 0.2,
    (0.005, np.inf): 0.4,
    (0.01, np.inf): 0.05,
    (0.01, 0.16): 0.17,
    (0.01, 0.1): 0.13,
    (0.01, 0.08): 0.05,
}


@dataclass(frozen=True)
class Simulation:
    """A run and its ground truth: region i drives j by `weights[i, j]`.

    `shared_source` marks pairs that follow one neural source, so that neither drives the other.
    """

    run: Run
    weights: np.ndarray
    shared_source: np.ndarray
    input_type: str


def simulate_run(rng: Generator, n_regions: int, seconds: float) -> Simulation:
    """Draw one run of at least `seconds`."""
    has_shared_source = rng.random() < 0.08 + 0.6 / n_regions
    n_populations = n_regions - has_shared_source * int(rng.integers(1, n_regions // 2 + 1))
    recorded = rng.permutation(np.arange(n_regions) % n_populations)
    weights = draw_graph(rng, n_populations)
    input_type = str(rng.choice(list(INPUT_PROBABILITIES), p=list(INPUT_PROBABILITIES.values())))
    n_steps = round((BURN_IN_SECONDS + seconds + 10) / STEP_SECONDS)

    activity = draw_activity(rng, add_hidden_sources(rng, weights), input_type, n_steps)[
        :, recorded
    ]
    if has_shared_source and rng.random() < 0.5:
        independent = draw_activity(rng, np.zeros((n_regions, n_regions)), input_type, n_steps)
        activity = activity + rng.uniform(0, 1.4) * independent
    weights = weights[np.ix_(recorded, recorded)]
    bold = draw_bold(rng, activity, draw_hemodynamic_lags(rng, weights))

    repetition_time = float(rng.choice(REPETITION_TIMES))
    times = BURN_IN_SECONDS + np.arange(0, seconds + repetition_time, repetition_time)
    delays = draw_log_uniform(rng, 0.1, 1.0) * draw_hemodynamic_lags(rng, weights).clip(-2.5, 2.5)
    step_times = np.arange(n_steps) * STEP_SECONDS
    sampled = [
        np.interp(times - delay, step_times, signal)
        for delay, signal in zip(delays, bold.T, strict=True)
    ]
    signals = apply_random_preprocessing(
        rng, add_noise(rng, np.stack(sampled, axis=1)), repetition_time
    )
    shared_source = (recorded[:, None] == recorded) & ~np.eye(n_regions, dtype=bool)
    return Simulation(Run(signals, repetition_time), weights, shared_source, input_type)


def draw_graph(rng: Generator, n_regions: int) -> np.ndarray:
    """Draw stable weights: from chains to random graphs and hubs, with cycles and inhibition."""
    first, second = np.triu_indices(n_regions, 1)
    distance = np.minimum(second - first, n_regions - (second - first))
    hubness = rng.choice([0, 1]) * rng.normal(size=n_regions)
    log_propensity = hubness[first] + hubness[second] - rng.uniform(0, 6) * np.log(distance)
    n_edges = round(
        n_regions * draw_log_uniform(rng, 0.7, 1.1 * n_regions**0.3) - rng.uniform(0, 0.6)
    )
    selected = np.argsort(-log_propensity - rng.gumbel(size=len(first)))[:n_edges]

    rank = np.arange(n_regions) if rng.random() < 0.5 else rng.permutation(n_regions)
    edges = np.zeros((n_regions, n_regions), bool)
    edges[first[selected], second[selected]] = True
    backward = (rank[:, None] > rank) ^ (rng.random(edges.shape) < rng.choice([0, 0, 0.15, 0.5]))
    mutual = rng.random(edges.shape) < rng.choice([0, 0, 0, 0.15, 0.3, 0.7])
    edges = (edges & (~backward | mutual)) | (edges & (backward | mutual)).T

    weights = edges * rng.uniform(0.25, 0.9) * draw_log_normal(rng, edges.shape, 0.4)
    weights *= np.where(rng.random(edges.shape) < rng.choice([0, 0, 0, 0.15, 0.4]), -1, 1)
    weights /= np.maximum(1, np.abs(weights).sum(axis=0) / rng.uniform(1, 2.5))
    radius = np.abs(np.linalg.eigvals(np.abs(weights))).max()
    return weights / max(1, radius / rng.uniform(0.7, 0.95))


def add_hidden_sources(rng: Generator, weights: np.ndarray) -> np.ndarray:
    """Append unrecorded regions that drive several recorded ones, as shared inputs do."""
    n_regions = len(weights)
    n_hidden = int(rng.integers(1, 3 + n_regions // 10)) * (
        rng.random() < (0.3 if n_regions < 30 else 0.7)
    )
    driven_mask = rng.random((n_hidden, n_regions)) < rng.uniform(0.1, 1, (n_hidden, 1)) ** 2
    extended = np.pad(weights, (0, n_hidden))
    extended[n_regions:, :n_regions] = (
        driven_mask * rng.uniform(0.1, 0.8) * draw_log_normal(rng, driven_mask.shape, 0.4)
    )
    return extended


def draw_inputs(rng: Generator, input_type: str, shape: tuple[int, int]) -> np.ndarray:
    """Draw independent inputs (n_steps, n_regions) of one kind, with about unit variance."""
    ar_coefficient = np.exp(-STEP_SECONDS / draw_log_uniform(rng, 0.1, 5))
    noise = lfilter(
        [np.sqrt(1 - ar_coefficient**2)], [1, -ar_coefficient], rng.normal(size=shape), axis=0
    )
    if input_type == "gaussian":
        return noise
    on_fraction = 0.5 if input_type == "symmetric" else rng.uniform(0.08, 0.33)
    seconds = draw_log_uniform(rng, 1, 8)
    events = simulate_switching(rng.random(shape), on_fraction, seconds)
    if input_type == "bursts":
        events -= simulate_switching(rng.random(shape), on_fraction, seconds)
    sign = -1 if input_type == "dips" else 1
    return sign * events / (events.std() + 1e-9) + draw_log_uniform(rng, 0.02, 0.6) * noise


def draw_activity(rng: Generator, weights: np.ndarray, input_type: str, n_steps: int) -> np.ndarray:
    """Draw neural activity, (n_steps, n_regions), in some runs with time-varying coupling."""
    n_regions = len(weights)
    strengths, gated = draw_log_normal(rng, n_regions, 0.6), rng.random() < 0.35
    if rng.random() < (0.5 if gated else 0.2):  # only a few regions have strong inputs
        strengths[weights.any(axis=0) & (rng.random(n_regions) < 0.9)] *= draw_log_uniform(
            rng, 0.1, 0.7
        )
    drive = draw_inputs(rng, input_type, (n_steps, n_regions)) * strengths

    sources, targets = np.nonzero(weights)
    couplings = np.tile(weights[sources, targets], (n_steps, 1))
    if gated:
        off = simulate_switching(
            rng.random(couplings.shape), rng.uniform(0.3, 0.7), draw_log_uniform(rng, 8, 60)
        )
        ar_coefficient = np.exp(-STEP_SECONDS / draw_log_uniform(rng, 0.1, 10))
        couplings *= 1 - min(1, rng.uniform(0.5, 1.5)) * lfilter(
            [1 - ar_coefficient], [1, -ar_coefficient], off, 0
        )

    time_constants = draw_log_uniform(rng, 0.03, 1.5) * draw_log_normal(rng, n_regions, 0.3)
    saturation, adaptation = (rng.random() < 0.2) * rng.uniform(0, [0.5, 1.5])
    return integrate_neural_activity(
        drive, sources.copy(), targets.copy(), couplings, time_constants, saturation, adaptation
    )


def draw_hemodynamic_lags(rng: Generator, weights: np.ndarray) -> np.ndarray:
    """Draw each region's relative hemodynamic lag; in some runs, drivers have the longest."""
    outflow = (weights != 0).sum(axis=1) - (weights != 0).sum(axis=0)
    return rng.normal(size=len(weights)) + (rng.random() < 0.25) * np.sign(outflow)


def draw_bold(rng: Generator, activity: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Convert `activity` to BOLD by the balloon model, a double-gamma response, or the identity."""
    n_steps, n_regions = activity.shape
    model = rng.random()
    log_lag_factors = rng.uniform(0, 0.2) * lags
    if model < 0.62:
        drive = activity * draw_log_normal(rng, n_regions, 0.3)
        drive *= draw_log_uniform(rng, 0.03, 1.0) / np.sqrt(np.mean(drive**2))
        drive /= max(1, -drive.min() / 0.6)  # blood flow cannot fall below zero
        decay = rng.uniform(0.55, 0.8) * draw_log_normal(rng, n_regions, 0.15)
        feedback = (
            rng.uniform(0.3, 0.45)
            * draw_log_normal(rng, n_regions, 0.15)
            * np.exp(-log_lag_factors / 2)
        )
        transit = draw_log_uniform(rng, 0.8, 2.5) * np.exp(rng.uniform(1, 3) * log_lag_factors)
        return integrate_balloon_model(drive, decay, feedback, transit)
    if model < 0.92:
        scale = rng.uniform(0.7, 1.2) * np.exp(log_lag_factors)
        first_order_response = 1 / (
            1 + 2j * np.pi * fft.rfftfreq(n_steps, STEP_SECONDS)[:, None] * scale
        )
        response = (
            first_order_response**6
            - rng.uniform(0, 0.4) * draw_log_normal(rng, n_regions, 0.3) * first_order_response**16
        )
        return fft.irfft(fft.rfft(activity, axis=0) * response, n_steps, axis=0)
    return activity  # sampled every repetition time, linear dynamics are then autoregressive


def add_noise(rng: Generator, signals: np.ndarray) -> np.ndarray:
    """Add measurement noise, and randomly spikes, drift, a global signal or signal leakage."""
    n_volumes, n_regions = signals.shape
    signals = signals - signals.mean(axis=0)
    amplitude = signals.std(axis=0)
    signals /= amplitude.mean() if rng.random() < 0.3 else amplitude + 1e-9
    if rng.random() < 0.1:
        signals += rng.uniform(0, 0.3) * signals[:, rng.permutation(n_regions)]

    noise = rng.standard_t(3 if rng.random() < 0.08 else 50, signals.shape)
    ar_coefficient = (rng.random() < 0.3) * rng.uniform(0, 0.7)
    noise = lfilter([np.sqrt(1 - ar_coefficient**2)], [1, -ar_coefficient], noise, axis=0)
    signals += (
        np.minimum(draw_log_uniform(rng, 0.04, 0.9) * draw_log_normal(rng, n_regions, 1.2), 2)
        * noise
    )
    if rng.random() < 0.1:
        signals += rng.random() * rng.normal(size=signals.shape).cumsum(axis=0) / np.sqrt(n_volumes)
    if rng.random() < (0.15 if n_regions < 30 else 0.5):
        shared = lfilter([0.7], [1, -rng.uniform(0, 0.8)], rng.normal(size=(n_volumes, 1)), axis=0)
        signals += draw_log_uniform(rng, 0.1, 1) * draw_log_normal(rng, n_regions, 0.4) * shared
    return signals


def apply_random_preprocessing(
    rng: Generator, signals: np.ndarray, repetition_time: float
) -> np.ndarray:
    """Apply a random subset of filtering, global signal regression and censoring."""
    n_volumes, n_regions = signals.shape
    signals = draw_filter(rng, signals, repetition_time)
    if n_regions >= 30 and rng.random() < 0.25:
        mean = signals.mean(axis=1)
        signals -= np.outer(mean, mean @ signals / (mean @ mean))
    if rng.random() < 0.12:
        motion_mask = np.less(rng.random(n_volumes), rng.uniform(0, 0.1))
        signals[np.convolve(motion_mask, np.ones(rng.integers(1, 5)), "same") > 0] = np.nan
    return signals


def draw_filter(rng: Generator, signals: np.ndarray, repetition_time: float) -> np.ndarray:
    """Apply no filter, a high-pass or a band-pass; in some runs a causal one, which shifts phases.

    A shift of phase keeps every correlation, but moves the evidence of skew to other lags.
    """
    low, high = list(PASSBAND_PROBABILITIES)[
        rng.choice(len(PASSBAND_PROBABILITIES), p=list(PASSBAND_PROBABILITIES.values()))
    ]
    frequencies = np.maximum(np.arange(len(signals)), 1e-3) / (2 * len(signals) * repetition_time)
    order = rng.choice([4, 8, 20])
    gain = 1 / (1 + (frequencies / high) ** order)
    if low and rng.random() < 0.35:
        cutoff = low * rng.uniform(0.7, 1.3)
        sections = butter(rng.integers(2, 9), cutoff, "high", fs=1 / repetition_time, output="sos")
        signals = sosfilt(sections, signals, axis=0)
    else:
        gain /= 1 + (low / frequencies) ** order
    return fft.idct(fft.dct(signals, axis=0) * gain[:, None], axis=0)


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Draw a number whose logarithm is uniform."""
    return low * (high / low) ** rng.random()


def draw_log_normal(rng: Generator, shape: int | tuple[int, ...], max_sigma: float) -> np.ndarray:
    """Draw log-normal factors with median 1. Their sigma is also random, and is often near 0."""
    return np.exp(max_sigma * rng.random() ** 1.5 * rng.normal(size=shape))
