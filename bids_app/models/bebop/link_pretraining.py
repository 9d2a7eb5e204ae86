"""Rebuild the link network's weights: `python -m bids_app.models.bebop.link_pretraining FILE`.

All training runs are simulated.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.optim.lr_scheduler import OneCycleLR

from bids_app.models.bebop.dense_simulator import CohortSimulator, draw_cohort_config
from bids_app.models.bebop.links import KEY_PREFIX, MIN_REGIONS, LinkNetwork, compute_link_features
from bids_app.models.bebop.signals import preprocess_run
from bids_app.models.bebop.simulator import draw_log_uniform, simulate_run
from bids_app.models.scans import Run
from bids_app.models.training import seed_torch

MAX_DENSE_REGIONS = 400
MAX_SPARSE_REGIONS = 160
SPARSE_FRACTION = 0.3  # only these runs have inhibitory connections, spikes and censoring
SECONDS_RANGE = (150, 1100)
PAIRS_PER_RUN = 3000  # so that large atlases do not dominate the fit
BATCH_SIZE = 2048
LEARNING_RATE = 1e-2


def simulate_linked_run(rng: Generator, is_sparse: bool) -> tuple[Run, np.ndarray]:
    """Return a run of a large atlas, and the mask of its connected pairs."""
    seconds = draw_log_uniform(rng, *SECONDS_RANGE)
    max_regions = MAX_SPARSE_REGIONS if is_sparse else MAX_DENSE_REGIONS
    n_regions = round(draw_log_uniform(rng, MIN_REGIONS, max_regions))
    if is_sparse:
        simulation = simulate_run(rng, n_regions, seconds)
        link_mask = (simulation.weights != 0) | simulation.shared_source
        return simulation.run, link_mask | link_mask.T
    simulator = CohortSimulator(rng, draw_cohort_config(rng, n_regions))
    return next(simulator.simulate_runs(1, seconds)), simulator.weights > 0


def pretrain_link_network(rng: Generator, n_runs: int, steps: int) -> LinkNetwork:
    """Return a network that is trained for `steps` on random pairs of `n_runs` simulated runs."""
    examples = [_sample_pairs(rng) for _ in range(n_runs)]
    features, targets = map(torch.cat, zip(*examples, strict=True))
    with seed_torch(0):
        network = LinkNetwork()
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = OneCycleLR(optimizer, LEARNING_RATE, steps)
    for _ in range(steps):
        batch = rng.integers(len(targets), size=BATCH_SIZE)
        optimizer.zero_grad()
        cross_entropy(network(features[batch]), targets[batch]).backward()
        optimizer.step()
        schedule.step()
    return network


def _sample_pairs(rng: Generator) -> tuple[Tensor, Tensor]:
    """Simulate a run, and return the features and the targets of random pairs."""
    run, link_mask = simulate_linked_run(rng, rng.random() < SPARSE_FRACTION)
    values, observed_mask, _ = preprocess_run(run).to_tensors("cpu")
    features = compute_link_features(values, observed_mask)
    rows, columns = rng.choice(np.transpose(np.triu_indices(len(link_mask), 1)), PAIRS_PER_RUN).T
    return features[rows, columns], torch.from_numpy(link_mask[rows, columns]).float()


def main() -> None:
    """Pretrain, and write the weights. The defaults are those of the packaged file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the .safetensors file to write")
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--steps", type=int, default=4000)
    options = parser.parse_args()
    network = pretrain_link_network(np.random.default_rng(0), options.runs, options.steps)
    save_file(network.state_dict(prefix=KEY_PREFIX), options.file)


if __name__ == "__main__":
    main()
