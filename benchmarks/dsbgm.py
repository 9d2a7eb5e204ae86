"""One training epoch of the published DSBGM, compared with the same network on PyG edge lists."""

import copy
from functools import partial

import torch

from benchmarks.harness import BenchmarkRow, measure_cost
from benchmarks.models import edge_lists
from bids_app.models.dsbgm.config import PRESETS
from bids_app.models.dsbgm.network import PaperNetwork
from bids_app.models.ensemble import Ensemble
from bids_app.models.losses import compute_edge_loss
from bids_app.models.matrices import matrix_to_vector

SCAN_COUNT, REGION_COUNT, VOLUME_COUNT = 256, 132, 150
BATCH_SIZE = 128


def train_epoch(network, forward, batches):
    """Take a step on each batch of (inputs, classes, SC); return the last loss."""
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    for inputs, classes, sc in batches:
        outputs = forward(*inputs)
        loss = torch.nn.functional.cross_entropy(outputs["scores"].view(-1, 2), classes)
        loss = loss + 0.5 * compute_edge_loss(outputs["edges"], sc).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def run_benchmark(directory):
    torch.manual_seed(0)
    fc = torch.stack(
        [torch.randn(REGION_COUNT, VOLUME_COUNT).corrcoef() for _ in range(SCAN_COUNT)]
    )
    features, classes = torch.randn(SCAN_COUNT, 5, REGION_COUNT), torch.arange(SCAN_COUNT) % 2
    parts = (
        tensor.split(BATCH_SIZE) for tensor in (fc, features, classes, matrix_to_vector(fc.abs()))
    )
    batches = list(zip(*parts, strict=True))
    network = PaperNetwork(PRESETS["paper"], 5, REGION_COUNT, 2)
    dense = [((fc[None], x[None]), y, sc) for fc, x, y, sc in batches]
    sparse = [((*edge_lists.edge_lists(fc), x), y, sc) for fc, x, y, sc in batches]

    warmup_model, dense_model, sparse_model = (
        Ensemble([network]),
        Ensemble([network]),
        copy.deepcopy(network),
    )
    train_epoch(warmup_model, warmup_model, dense[:1])
    implementations = {
        "connectomap": partial(train_epoch, dense_model, dense_model, dense),
        "PyG edge lists": partial(
            train_epoch, sparse_model, partial(edge_lists.forward, sparse_model), sparse
        ),
    }
    for name, train in implementations.items():
        loss, cost = measure_cost(train)
        yield BenchmarkRow(
            "DSBGM epoch",
            f"{SCAN_COUNT} scans of {REGION_COUNT} regions",
            name,
            cost,
            f"loss {loss:.5f}",
        )
