"""Rebuild the direction network's weights: `python -m bids_app.models.bebop.pretraining FILE`.

All training runs are simulated.
"""

import argparse
import logging
import random
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Dataset

from bids_app.device import select_device
from bids_app.models.bebop.direction import DirectionNetwork
from bids_app.models.bebop.signals import SAMPLING_SECONDS, preprocess_run
from bids_app.models.bebop.simulator import simulate_run
from bids_app.models.training import seed_torch
from bids_app.progress import iterate_with_progress

# Sizes of a batch's runs, and their relative frequencies.
REGION_COUNT_WEIGHTS = {2: 2, 3: 3, 4: 3, 5: 14, 6: 6, 8: 7, 10: 7, 15: 4, 30: 3, 60: 2, 120: 2}
SAMPLE_COUNT_WEIGHTS = {48: 1, 75: 3, 120: 3, 200: 5, 300: 7, 600: 1}
REPLAY_BUFFER_SIZE = 600
LEARNING_RATE = 3e-3
WARMUP_STEPS = 50
UNCONNECTED_WEIGHT = 0.1  # of a connected pair, in the direction loss
LINK_WEIGHT = 0.25


class Batch(NamedTuple):
    """Runs of one size. For each pair (i, j): whether it is `linked`, and i's `drive_fraction`."""

    signals: Tensor
    observed_mask: Tensor
    repetition_time: Tensor
    linked: Tensor
    drive_fraction: Tensor


class SimulationDataset(Dataset):
    """An infinite dataset of batches; each depends only on the seed and its index."""

    def __init__(self, seed: int, signals_per_batch: int) -> None:
        self.seed, self.signals_per_batch = seed, signals_per_batch

    def __getitem__(self, index: int) -> Batch:
        rng = np.random.default_rng([self.seed, index])
        n_regions, n_samples = (
            rng.choice(np.repeat(list(frequencies), list(frequencies.values())))
            for frequencies in (REGION_COUNT_WEIGHTS, SAMPLE_COUNT_WEIGHTS)
        )
        runs = [
            _simulate_example(rng, n_regions, n_samples)
            for _ in range(self.signals_per_batch // n_regions)
        ]
        return Batch(
            *(
                torch.tensor(np.array(array), dtype=torch.float32)
                for array in zip(*runs, strict=True)
            )
        )


def _simulate_example(rng: np.random.Generator, n_regions: int, n_samples: int) -> tuple:
    simulation = simulate_run(rng, n_regions, n_samples * SAMPLING_SECONDS)
    signals = preprocess_run(simulation.run)
    drive = np.abs(simulation.weights) + 1e-6  # so that a pair without drive has a fraction of 0.5
    return (
        signals.values[:, :n_samples],
        signals.observed_mask[:n_samples],
        signals.repetition_time,
        (simulation.weights != 0) | (simulation.weights.T != 0) | simulation.shared_source,
        drive / (drive + drive.T),
    )


def compute_batch_loss(network: DirectionNetwork, batch: Batch) -> Tensor:
    """Return the cross-entropy of directions and links, divided by the number of linked pairs.

    Unconnected and shared-source pairs have a target of 0.5, which trains the network to abstain.
    """
    link, direction = network(batch.signals, batch.observed_mask, batch.repetition_time)
    off_diagonal = 1 - torch.eye(link.shape[-1], device=link.device)
    weight = batch.linked.clamp(min=UNCONNECTED_WEIGHT) * off_diagonal
    direction_loss = cross_entropy(direction, batch.drive_fraction, reduction="none") - np.log(2)
    link_loss = cross_entropy(link, batch.linked, off_diagonal, reduction="sum")
    return ((weight * direction_loss).sum() + LINK_WEIGHT * link_loss) / batch.linked.sum().clamp(
        min=1
    )


def replay_batches(new_batches: Iterable[Batch], replays: int) -> Iterator[Batch]:
    """Yield each new batch and then `replays - 1` recent ones, to amortize the simulation time."""
    rng = random.Random(0)
    buffer: deque[Batch] = deque(maxlen=REPLAY_BUFFER_SIZE)
    for batch in new_batches:
        buffer.append(batch)
        yield batch
        yield from rng.choices(buffer, k=replays - 1)


def compute_learning_rate_factor(step: int, steps: int) -> float:
    """Return the factor of a linear warmup, a plateau, and a linear decay over the second half."""
    return min((step + 1) / WARMUP_STEPS, 1, 2 * (1 - step / steps))


def pretrain_network(
    batches: Iterator[Batch], steps: int, device: torch.device
) -> DirectionNetwork:
    """Return a network trained for `steps`. The data are unlimited, so there is no early stopping.

    Muon updates the weight matrices, and reaches a given loss in far fewer steps than Adam.
    """
    with seed_torch(0):
        network = DirectionNetwork().to(device)
    matrices = [p for p in network.parameters() if p.ndim == 2 and min(p.shape) > 3]
    other_parameters = [
        p for p in network.parameters() if all(p is not matrix for matrix in matrices)
    ]
    optimizers = (
        torch.optim.Muon(matrices, LEARNING_RATE, 0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(other_parameters, LEARNING_RATE / 2, fused=True),
    )
    schedules = [
        LambdaLR(optimizer, partial(compute_learning_rate_factor, steps=steps))
        for optimizer in optimizers
    ]
    for _, batch in zip(
        iterate_with_progress(range(steps), "Pretraining"), batches, strict=False
    ):  # batches is infinite
        network.zero_grad()
        compute_batch_loss(network, batch).backward()
        clip_grad_norm_(network.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
    return network


def main() -> None:
    """Pretrain, and write the weights. The defaults are those of the packaged file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the .safetensors file to write")
    parser.add_argument("--steps", type=int, default=45000)
    parser.add_argument("--signals", type=int, default=120, help="in a batch; 120 or more")
    parser.add_argument("--replays", type=int, default=3, help="steps for each new batch")
    parser.add_argument("--workers", type=int, default=0, help="processes that simulate")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    device = select_device(options.device)

    dataset = SimulationDataset(0, options.signals)
    loader = DataLoader(dataset, None, sampler=count(), num_workers=options.workers)
    new_batches = (Batch(*(array.to(device) for array in batch)) for batch in loader)
    network = pretrain_network(replay_batches(new_batches, options.replays), options.steps, device)
    save_file(network.state_dict(), options.file)


if __name__ == "__main__":
    main()
