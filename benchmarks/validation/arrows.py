"""BEBOP's group-level arrows: on simulated cohorts, on surrogates, and on real cohorts.

python -m benchmarks.validation.arrows [STUDY...], where the studies are listed in STUDIES
"""

import sys
from dataclasses import replace
from itertools import chain
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy import fft

from benchmarks.validation.bebop import read_cohort
from benchmarks.validation.direction import CLASSICAL_METHODS, print_tables
from bids_app.models.bebop.dense_simulator import CohortConfig, CohortSimulator
from bids_app.models.bebop.estimator import BEBOP
from bids_app.models.bebop.moments import fit_spatial_model
from bids_app.models.bebop.pooling import pool_directions, pool_moments, standardize_runs
from bids_app.models.scans import Run
from bids_app.statistics.directions import (
    compute_sign_flip_maxima,
    infer_directions,
    normalize_scores,
)
from bids_app.statistics.permutations import ALPHA

POWER_CONFIGS = {
    "default": CohortConfig(),
    "balloon": CohortConfig(balloon_drive=0.15),
    "saturated balloon": CohortConfig(balloon_drive=0.5),
    "TR 2.5 s, 0.1 Hz": CohortConfig(repetition_time=2.5, low_pass_hz=0.1),
    "global signal regression": CohortConfig(global_signal_regression=True),
    "similar weights": CohortConfig(weight_sigma=0.3),
    "no shared signals": CohortConfig(shared_input=0, global_signal=0),
    "unskewed inputs": CohortConfig(on_fraction=0.5),
}
SYMMETRIC = CohortConfig(asymmetry=0, delay_sd_seconds=0, noise_sigma=0, input_sigma=0)
NULL_CONFIGS = {
    "delays": replace(SYMMETRIC, delay_sd_seconds=1.0),
    "noise": replace(SYMMETRIC, noise_sigma=0.7),
    "input strength": replace(SYMMETRIC, input_sigma=0.3),
    "all three, balloon": CohortConfig(asymmetry=0, input_sigma=0.3, balloon_drive=0.15),
}
CONFIDENCE_BINS = [0.5, 0.6, 0.8, 0.95, 1.0]


def tabulate_arrows(pooled, seed=0):
    """Return the table of all pairs of regions, named by index."""
    table = infer_directions(pooled, list(range(len(pooled.direction))), seed=seed).regions
    return table.astype({"from": int, "to": int})


def infer_arrows(runs, seed=0):
    """Return BEBOP's table, and the connected pairs."""
    pooled = pool_directions([[run] for run in runs], seed)
    return tabulate_arrows(pooled, seed), pooled.pairs


def infer_robust_skew_arrows(runs):
    """Return the table of robust skew under BEBOP's surrogates, noise bound and regional test."""

    def compute_moments(run):
        response = np.log(np.cosh(np.maximum(run.observed_values, 0)))
        return response @ run.observed_values.T / response.shape[1]

    standardized = standardize_runs([[run] for run in runs])
    spatial_model = fit_spatial_model(chain(*standardized))
    return tabulate_arrows(pool_moments(standardized, compute_moments, spatial_model, 0))


def count_arrows(table, weights):
    """Return the numbers of significant arrows, and of those that are correct."""
    arrows = table[table["p_fwe"] <= ALPHA]
    return len(arrows), int(np.sum((weights - weights.T)[arrows["from"], arrows["to"]] > 0))


def count_classical_arrows(directions, pairs, weights):
    """Apply the same sign-flip test to `directions`, whose mean on surrogates is taken to be 0."""
    scores = directions[:, *pairs]
    z = normalize_scores(scores).sum(axis=0)
    threshold = np.quantile(compute_sign_flip_maxima(scores, 1000, 0), 1 - ALPHA)
    significant_mask = np.abs(z) > threshold
    correct_mask = z * (weights - weights.T)[pairs] > 0
    return significant_mask.sum(), (significant_mask & correct_mask).sum()


def measure_power(seeds=(100, 101)):
    """100 participants, 100 regions, 5 minutes; total counts, and the calibration of confidence."""
    rows, tables = [], []
    for name, config in POWER_CONFIGS.items():
        for seed in seeds:
            simulator = CohortSimulator(np.random.default_rng(seed), config)
            runs, weights = list(simulator.simulate_runs(100, 300)), simulator.weights
            table, connected_pairs = infer_arrows(runs)
            rows.append((name, "bebop", *count_arrows(table, weights)))
            asymmetry = (weights - weights.T)[table["from"], table["to"]]
            tables.append(table.assign(correct=(1 + np.sign(asymmetry)) / 2))
            safeguarded_counts = count_arrows(infer_robust_skew_arrows(runs), weights)
            rows.append((name, "robust_skew, safeguards", *safeguarded_counts))
            for method, compute_direction in CLASSICAL_METHODS.items():
                directions = np.array([compute_direction(run) for run in runs])
                rows.append(
                    (name, method, *count_classical_arrows(directions, connected_pairs, weights))
                )
    counts = pd.DataFrame(rows, columns=["cohort", "method", "significant", "correct"])
    pairs = pd.concat(tables, ignore_index=True)
    bins = pd.cut(pairs["confidence"], CONFIDENCE_BINS)
    print_tables(
        counts.groupby(["cohort", "method"], sort=False).sum(),
        pairs.groupby(bins, observed=True)[["confidence", "correct"]].agg(["mean", "size"]),
    )


def order_hierarchically(asymmetry, rng):
    """Point every asymmetry from the lower to the higher index."""
    return np.abs(asymmetry) * np.sign(np.arange(len(asymmetry)) - np.c_[: len(asymmetry)])


def keep_few_asymmetries(asymmetry, rng):
    """Make 15% of the connections nearly one-way, and the others symmetric."""
    mask = np.triu(rng.random(asymmetry.shape) < 0.15)
    return 0.9 * np.sign(asymmetry) * (mask | mask.T)


def measure_regional_test(seeds=(100, 101)):
    """Arrows with and without the test against regional input strength, where that is hardest."""
    cases = {
        "hierarchy": (0.1, order_hierarchically),
        "unequal inputs": (0.3, lambda asymmetry, rng: asymmetry),
        "few asymmetries": (0.1, keep_few_asymmetries),
        "few asymmetries, unequal inputs": (0.3, keep_few_asymmetries),
    }
    rows = []
    for name, (input_sigma, transform) in cases.items():
        for seed in seeds:
            rng = np.random.default_rng(seed)
            simulator = CohortSimulator(rng, CohortConfig(input_sigma=input_sigma))
            mean = (simulator.weights + simulator.weights.T) / 2
            asymmetry = (simulator.weights - mean) / (mean + 1e-12)
            simulator.weights = weights = mean * (1 + transform(asymmetry, rng))
            pooled = pool_directions([[run] for run in simulator.simulate_runs(100, 300)])
            rows.append((name, "with", *count_arrows(tabulate_arrows(pooled), weights)))
            with patch("bids_app.statistics.directions.MIN_ASYMMETRY_PROBABILITY", 0):
                rows.append((name, "without", *count_arrows(tabulate_arrows(pooled), weights)))
    counts = pd.DataFrame(rows, columns=["cohort", "test", "significant", "correct"])
    print_tables(counts.groupby(["cohort", "test"], sort=False).sum())


def measure_sample_size():
    """Significant and correct arrows of the default cohort, by participants and minutes."""
    rows = {}
    for minutes in (5, 10, 20):
        simulator = CohortSimulator(np.random.default_rng(100), CohortConfig())
        runs = list(simulator.simulate_runs(200, 60 * minutes))
        asymmetry = simulator.weights - simulator.weights.T
        for participant_count in (25, 50, 100, 200):
            table, _ = infer_arrows(runs[:participant_count])
            strongest_mask = np.abs(asymmetry[table["from"], table["to"]]) >= 0.1
            rows[minutes, participant_count] = (
                *count_arrows(table, simulator.weights),
                count_arrows(table[strongest_mask], simulator.weights)[1] / strongest_mask.sum(),
                strongest_mask.sum(),
            )
    columns = ["significant", "correct", "power for 0.1", "pairs over 0.1"]
    print_tables(pd.DataFrame(rows, index=columns).T)


def measure_nulls(analysis_count=10):
    """Symmetric coupling with skewed inputs, and unequal regions. Modules serve as networks."""
    for name, config in NULL_CONFIGS.items():
        counts = []
        for seed in range(300, 300 + analysis_count):
            simulator = CohortSimulator(np.random.default_rng(seed), config)
            pooled = pool_directions([[run] for run in simulator.simulate_runs(100, 300)])
            modules = pd.Series(simulator.shared_loadings.argmax(axis=0))
            result = infer_directions(pooled, list(range(len(modules))), modules)
            tables = (result.regions, result.networks)
            counts.append([int(np.sum(table["p_fwe"] <= ALPHA)) for table in tables])
        print(f"{name}: arrows between regions and networks in each analysis {counts}", flush=True)


def draw_reversible_surrogate(rng, run):
    """Return Gaussian noise with the run's zero-lag covariance and its mean spectrum."""
    centered = run.signals - run.signals.mean(axis=0)
    amplitude = np.sqrt(np.mean(np.abs(fft.rfft(centered, axis=0)) ** 2, axis=1, keepdims=True))
    white = rng.normal(size=(len(centered),) * 2)
    noise = fft.irfft(fft.rfft(white, axis=0) * amplitude, len(centered), axis=0)
    return Run(noise @ centered, run.repetition_time)


def measure_surrogates(analysis_count=20, participant_count=100):
    """Agreement of real and surrogate mean maps, and arrows among surrogates of random subsets."""
    model, rng = BEBOP().fit([]), np.random.default_rng(0)
    for name in ("cni_adhd", "abide1"):
        runs = [scan.runs[0] for scan in read_cohort(name).scans]
        selected = [runs[index] for index in rng.permutation(len(runs))[:200]]
        real, surrogate = (
            np.nanmean([maps.direction for maps in model.map_runs(cohort_runs)], axis=0)
            for cohort_runs in (selected, [draw_reversible_surrogate(rng, run) for run in selected])
        )
        fc = np.nanmean([pd.DataFrame(run.signals).corr() for run in selected], axis=0)
        print(f"{name}: mean maps, r = {np.corrcoef(real.ravel(), surrogate.ravel())[0, 1]:.2f}")
        print(f"  outflow and FC strength, r = {np.corrcoef(real.sum(1), fc.sum(1))[0, 1]:.2f}")
        counts = []
        for seed in range(analysis_count):
            indices = rng.permutation(len(runs))[:participant_count]
            table, _ = infer_arrows(
                [draw_reversible_surrogate(rng, runs[i]) for i in indices], seed
            )
            counts.append(int(np.sum(table["p_fwe"] <= ALPHA)))
        print(f"  arrows in each analysis of surrogates: {counts}", flush=True)


def measure_replication():
    """Arrows of the real cohorts, and their replication between halves of ABIDE's sites."""
    for name in ("cni_adhd", "abide1"):
        cohort = read_cohort(name)
        runs = [scan.runs[0] for scan in cohort.scans]
        table, pairs = infer_arrows(runs)
        arrows = table[table["p_fwe"] <= ALPHA]
        print(f"{name}: {len(arrows)} arrows among {len(pairs[0])} connected pairs", flush=True)

    halves = pd.factorize(cohort.table["site"], sort=True)[0] % 2
    tables = [infer_arrows([runs[i] for i in np.flatnonzero(halves == h)])[0] for h in (0, 1)]
    for discovery, replication in (tables, tables[::-1]):
        arrows = discovery[discovery["p_fwe"] <= ALPHA]
        matched = arrows.merge(replication, on=["from", "to"], suffixes=("_discovery", ""))
        print(
            f"{len(arrows)} arrows in one half; in the other, {len(matched)} have the same sign "
            f"and {np.sum(matched['p_fwe'] <= ALPHA)} are significant"
        )


STUDIES = {
    "power": measure_power,
    "regional_test": measure_regional_test,
    "sample_size": measure_sample_size,
    "nulls": measure_nulls,
    "surrogates": measure_surrogates,
    "replication": measure_replication,
}

if __name__ == "__main__":
    for study in sys.argv[1:] or STUDIES:
        STUDIES[study]()
