"""Rebuild the coefficients for dense runs: `python -m bids_app.models.bebop.calibration FILE`.

All training runs are simulated.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.random import Generator
from safetensors.numpy import save_file
from sklearn.linear_model import LogisticRegression

from bids_app.models.bebop import dense
from bids_app.models.bebop.dense_simulator import CohortSimulator, draw_cohort_config
from bids_app.models.bebop.moments import StandardizedRun
from bids_app.models.bebop.pretraining import REGION_COUNT_WEIGHTS, UNCONNECTED_WEIGHT
from bids_app.models.bebop.signals import preprocess_run
from bids_app.models.bebop.simulator import draw_log_uniform, simulate_run
from bids_app.models.scans import Run

DENSE_REGION_RANGE = (20, 400)
SECONDS_RANGE = (150, 900)
PAIRS_PER_RUN = 2000  # so that large atlases do not dominate the fit


def fit_dense_coefficients(rng: Generator, n_runs: int) -> dict[str, np.ndarray]:
    """Fit the gate and the direction logit to `n_runs` sparse and `n_runs` dense runs."""
    sparse_region_counts = np.repeat(
        list(REGION_COUNT_WEIGHTS), list(REGION_COUNT_WEIGHTS.values())
    )
    gate_features: list[np.ndarray] = []
    pair_examples = []
    for _ in range(n_runs):
        seconds = draw_log_uniform(rng, *SECONDS_RANGE)
        sparse_run = _standardize(simulate_run(rng, rng.choice(sparse_region_counts), seconds).run)
        n_regions = round(draw_log_uniform(rng, *DENSE_REGION_RANGE))
        simulator = CohortSimulator(rng, draw_cohort_config(rng, n_regions))
        dense_run = _standardize(next(simulator.simulate_runs(1, seconds)))
        gate_features += map(dense.compute_gate_features, (sparse_run, dense_run))
        pair_examples.append(_sample_pairs(rng, dense_run, simulator.weights))

    features, targets, weights = map(np.concatenate, zip(*pair_examples, strict=True))
    is_dense = np.tile([0.0, 1.0], n_runs)
    return {
        dense.GATE_KEY: _fit_logistic(np.array(gate_features), is_dense, np.ones(2 * n_runs)),
        dense.DIRECTION_KEY: _fit_logistic(features, targets, weights),
    }


def _standardize(run: Run) -> StandardizedRun:
    return StandardizedRun.from_preprocessed(preprocess_run(run))


def _sample_pairs(
    rng: Generator, run: StandardizedRun, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return features, targets and loss weights. Symmetric or absent coupling has target 0.5."""
    rows, columns = rng.choice(np.transpose(np.triu_indices(len(weights), 1)), PAIRS_PER_RUN).T
    forward, backward = weights[rows, columns], weights[columns, rows]
    return (
        dense.compute_direction_features(run)[:, rows, columns].T,
        (1 + np.sign(forward - backward)) / 2,
        np.where(forward + backward > 0, 1, UNCONNECTED_WEIGHT),
    )


def _fit_logistic(features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the coefficients of a logistic regression on probabilities, without an intercept."""
    scale = np.sqrt(np.square(features).mean(axis=0))
    model = LogisticRegression(C=1e4, fit_intercept=False, tol=1e-7).fit(
        np.tile(features / scale, (2, 1)),
        np.repeat([1, 0], len(features)),
        np.r_[weights * targets, weights * (1 - targets)],
    )
    return (model.coef_[0] / scale).astype(np.float32)


def main() -> None:
    """Fit, and write the coefficients. The defaults are those of the packaged file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the .safetensors file to write")
    parser.add_argument("--runs", type=int, default=1000, help="of each kind, sparse and dense")
    options = parser.parse_args()
    save_file(fit_dense_coefficients(np.random.default_rng(0), options.runs), options.file)


if __name__ == "__main__":
    main()
