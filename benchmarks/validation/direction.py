"""Direction and edge detection where the graph is known, beside the classical methods.

python -m benchmarks.validation.direction [public] [own] [delayed] [nulls] [links] [paper]
"""

import sys

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file
from scipy.signal import butter, fftconvolve, sosfiltfilt
from scipy.stats import gamma, zscore
from sklearn.metrics import roc_auc_score

from benchmarks.harness import DATA
from benchmarks.validation.bebop import read_cohort
from bids_app.device import select_device
from bids_app.models.bebop.dynamics import (
    STEP_SECONDS,
    integrate_balloon_model,
    integrate_neural_activity,
    simulate_switching,
)
from bids_app.models.bebop.estimator import BEBOP, PRETRAINED_WEIGHTS
from bids_app.models.bebop.link_pretraining import simulate_linked_run
from bids_app.models.bebop.mapping import DirectionMapper
from bids_app.models.bebop.signals import preprocess_run
from bids_app.models.bebop.simulator import simulate_run
from bids_app.models.scans import Run

CONFIDENCE_BINS = [0.5, 0.6, 0.7, 0.8, 0.9, 0.97, 1.0]


def compute_robust_skew(run):
    z = zscore(get_uncensored_signals(run))
    moment = np.log(np.cosh(np.maximum(z, 0))).T @ z
    return (z.T @ z) * (moment - moment.T)


def compute_filtered_skew(run):
    high = min(0.16, 0.49 / run.repetition_time)
    band = butter(4, [0.01, high], "bandpass", fs=1 / run.repetition_time, output="sos")
    return compute_robust_skew(
        Run(sosfiltfilt(band, get_uncensored_signals(run), axis=0), run.repetition_time)
    )


def compute_patel_tau(run):
    """Only the sign of tau is scored, and that depends on how often each region is active."""
    low, high = np.percentile(get_uncensored_signals(run), [10, 90], axis=0)
    active = np.clip((get_uncensored_signals(run) - low) / (high - low), 0, 1).mean(axis=0)
    return active - active[:, None]


def compute_granger(run):
    """Bivariate, of order 1: the partial correlation of i's past with j, given j's past."""
    z = zscore(get_uncensored_signals(run))
    zero_lag, lagged = z.T @ z / len(z), z[:-1].T @ z[1:] / len(z)
    autocorrelation = lagged.diagonal()
    gain = (lagged - zero_lag * autocorrelation) ** 2 / (
        (1 + 1e-9 - zero_lag**2) * (1 - autocorrelation**2)
    )
    return gain - gain.T


def compute_correlation(run):
    return np.abs(np.corrcoef(get_uncensored_signals(run).T))


def compute_partial_correlation(run):
    precision = np.linalg.inv(
        np.corrcoef(get_uncensored_signals(run).T) + 1e-2 * np.eye(run.signals.shape[1])
    )
    scale = np.sqrt(precision.diagonal())
    return np.abs(precision / np.outer(scale, scale))


def get_uncensored_signals(run):
    return run.signals[np.isfinite(run.signals).all(axis=1)].astype(float)


CLASSICAL_METHODS = {
    "robust_skew": compute_robust_skew,
    "filtered_skew": compute_filtered_skew,
    "patel_tau": compute_patel_tau,
    "granger": compute_granger,
}


def compute_auc(linked, strength):
    return np.mean(np.sign(strength[linked, None] - strength[~linked])) / 2 + 0.5


def score_runs(model, runs, adjacencies):
    """Return a table of each run's scores, and the confidence and outcome of every arrow."""
    rows, arrows = [], []
    for run, adjacency, maps in zip(runs, adjacencies, model.map_runs(runs), strict=True):
        one_way, upper = adjacency & ~adjacency.T, np.triu_indices(len(adjacency), 1)
        linked = (adjacency | adjacency.T)[upper]
        row = {}
        if one_way.any():
            directions = {"bebop": maps.direction} | {
                name: method(run) for name, method in CLASSICAL_METHODS.items()
            }
            row |= {name: np.mean(matrix[one_way] > 0) for name, matrix in directions.items()}
            arrows += zip(maps.confidence[one_way], maps.direction[one_way] > 0, strict=True)
        if 0 < linked.mean() < 1:
            strength = (maps.strength + maps.strength.T) * (-1 if model.preset == "paper" else 1)
            links = {
                "bebop": strength,
                "r": compute_correlation(run),
                "partial": compute_partial_correlation(run),
            }
            row |= {f"auc_{name}": compute_auc(linked, m[upper]) for name, m in links.items()}
        rows.append(row)
    return pd.DataFrame(rows), pd.DataFrame(arrows, columns=["confidence", "correct"])


def tabulate_calibration(arrows):
    bins = pd.cut(arrows["confidence"], CONFIDENCE_BINS, include_lowest=True)
    grouped = arrows.groupby(bins, observed=True)
    return grouped.mean().assign(fraction=grouped.size() / len(arrows)).rename_axis(None)


def iterate_public_files():
    """Yield each file's name, runs and adjacency matrices, with every run's nodes shuffled."""
    rng = np.random.default_rng(0)
    for path in sorted((DATA / "cohorts" / "directed").glob("*.npz")):
        stored = dict(np.load(path))
        orders = [rng.permutation(len(stored["truth"])) for _ in stored["ts"]]
        seconds = float(stored["tr"])
        runs = [
            Run(ts[:, order].astype(float), seconds)
            for ts, order in zip(stored["ts"], orders, strict=True)
        ]
        yield path.stem, runs, [stored["truth"][np.ix_(order, order)] != 0 for order in orders]


def measure_public(model, run_count=None):
    """NetSim and the feedback networks: all runs, or the first `run_count` of each file."""
    files, arrows = {}, {}
    for name, runs, adjacencies in iterate_public_files():
        scores, arrows[name] = score_runs(model, runs[:run_count], adjacencies[:run_count])
        files[name] = scores.mean()
    table = pd.DataFrame(files).T
    family = table.index.str.extract("([a-z]+)", expand=False)
    print_tables(table, table.groupby(family).mean())
    for family_name in family.unique():
        print_tables(
            tabulate_calibration(
                pd.concat([arrows[name] for name in table.index[family == family_name]])
            )
        )


def measure_own(model, run_count=800):
    """New runs of the pre-training's simulator: 10 minutes, 5 to 15 regions."""
    rng = np.random.default_rng(2024)
    simulations = [simulate_run(rng, rng.choice([5, 10, 15]), 600) for _ in range(run_count)]
    adjacencies = [simulation.weights != 0 for simulation in simulations]
    scores, arrows = score_runs(model, [simulation.run for simulation in simulations], adjacencies)
    print_tables(
        scores.groupby(np.array([simulation.input_type for simulation in simulations])).mean(),
        tabulate_calibration(arrows),
    )


def simulate_delayed_run(rng, adjacency, offset_seconds, n_volumes=300):
    """Simulate switching connections, with a hemodynamic delay that grows with net outflow."""
    n_steps, n_regions = round(2 * (n_volumes + 30) / STEP_SECONDS), len(adjacency)
    sources, targets = (indices.copy() for indices in np.nonzero(adjacency))
    gates = simulate_switching(rng.random((n_steps, len(sources))), 0.4, 20)
    inputs = simulate_switching(rng.random((n_steps, n_regions)), 0.2, 2.5) * np.where(
        adjacency.any(axis=0), 0.3, 1
    )
    couplings = gates * rng.uniform(0.5, 0.9, len(sources))
    activity = integrate_neural_activity(
        inputs, sources, targets, couplings, np.full(n_regions, 0.05), 0.0, 0.0
    )
    bold = integrate_balloon_model(
        activity / 2, *np.outer([0.65, 0.41, 1], rng.uniform(0.9, 1.1, n_regions))
    )
    delays = offset_seconds / 2 * np.sign(adjacency.sum(axis=1) - adjacency.sum(axis=0))
    times, step_times = 50 + 2 * np.arange(n_volumes), STEP_SECONDS * np.arange(n_steps)
    signals = np.stack(
        [np.interp(times - d, step_times, y) for d, y in zip(delays, bold.T, strict=True)], axis=1
    )
    return Run(signals + 0.3 * signals.std() * rng.normal(size=signals.shape), 2.0)


def measure_delayed(model, run_count=200):
    """Five regions in a chain with a shortcut, in which targets seem to lead their sources."""
    rng, rows = np.random.default_rng(0), {}
    graph = np.eye(5, k=1, dtype=bool) | np.eye(5, k=4, dtype=bool)
    for offset in (0, 1, 2):
        adjacencies = [graph[np.ix_(*[rng.permutation(5)] * 2)] for _ in range(run_count)]
        runs = [simulate_delayed_run(rng, adjacency, offset) for adjacency in adjacencies]
        rows[f"{offset} s"] = score_runs(model, runs, adjacencies)[0].mean()
    print_tables(pd.DataFrame(rows).T)


def simulate_undirected_pair(rng, skewed, delay, noise, independent_fraction=0.0, n_volumes=300):
    """Two regions that follow one source; the second is `delay` seconds late, or has more noise."""
    n_steps = 20 * (n_volumes + 20)
    events = (rng.random((3, n_steps)) < 0.008) if skewed else rng.normal(size=(3, n_steps))
    seconds = np.arange(320) / 10
    response = gamma.pdf(seconds, 6) - gamma.pdf(seconds, 16) / 6
    shared, *private = zscore(fftconvolve(events, response[None], "same", axes=1), axis=1)
    first, second = (
        np.sqrt(1 - independent_fraction) * shared + np.sqrt(independent_fraction) * p
        for p in private
    )
    signals = np.stack([first, np.roll(second, round(10 * delay))], axis=1)[200:-200:20]
    return Run(signals + rng.normal(size=signals.shape) * [0.2, noise], 2.0)


def measure_nulls(model):
    """Pairs in which neither region drives the other."""
    rng, rows = np.random.default_rng(0), {}
    for skewed in (False, True):
        for independent_fraction in (0.0, 0.5):
            for delay, noise in ((1, 0.2), (2, 0.2), (0, 0.6), (0, 1.2)):
                runs = [
                    simulate_undirected_pair(rng, skewed, delay, noise, independent_fraction)
                    for _ in range(50)
                ]
                confidence = np.array([maps.confidence[0, 1] for maps in model.map_runs(runs)])
                rows[skewed, independent_fraction, delay, noise] = (
                    confidence.mean(),
                    np.mean(confidence > 0.9),
                )
    table = pd.DataFrame(rows, index=["mean_confidence", "over_0.9"]).T
    print_tables(table.rename_axis(["skewed", "independent_fraction", "delay", "noise"]))


@torch.no_grad()
def measure_links(model, run_count=14):
    """AUC of the connection probability in large atlases, by the network that computes it."""
    mappers = {
        "link network": DirectionMapper(model.weights_, "cpu"),
        "direction network": DirectionMapper(load_file(PRETRAINED_WEIGHTS), "cpu"),
    }
    rng, rows = np.random.default_rng(5), []
    for is_sparse in np.repeat([False, True], run_count):
        run, link_mask = simulate_linked_run(rng, is_sparse)
        links = {
            name: mapper.compute_link_and_direction(preprocess_run(run))[0].numpy()
            for name, mapper in mappers.items()
        } | {"correlation": compute_correlation(run)}
        upper = np.triu_indices(len(link_mask), 1)
        scores = {name: roc_auc_score(link_mask[upper], m[upper]) for name, m in links.items()}
        rows.append({"sparse": is_sparse} | scores)
    print_tables(pd.DataFrame(rows).groupby("sparse").mean())


def print_tables(*tables):
    for table in tables:
        print(table.round(3).to_string(), end="\n\n", flush=True)


STUDIES = {
    "public": measure_public,
    "own": measure_own,
    "delayed": measure_delayed,
    "nulls": measure_nulls,
    "links": measure_links,
}

if __name__ == "__main__":
    device = select_device("auto")
    for study in sys.argv[1:] or STUDIES:
        if study == "paper":
            measure_public(
                BEBOP("paper", device=device).fit(read_cohort("cni_adhd").scans), run_count=5
            )
        else:
            STUDIES[study](BEBOP(device=device).fit([]))
