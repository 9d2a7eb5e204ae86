from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch_geometric.nn import ChebConv

from bids_app.models.baselines.mksvm import compute_clustering
from bids_app.models.baselines.networks import ARCHITECTURES, WIDTH, BrainCheby
from bids_app.models.baselines.tbne import compute_loadings, fit_cp_factors
from bids_app.models.registry import BASELINES, build_model
from tests.models.cohorts import make_classification, make_regression

UNSIGNED = {"absolute": np.abs, "positive": lambda fc: np.maximum(fc, 0)}


@pytest.mark.parametrize("polarity", UNSIGNED)
@pytest.mark.parametrize("name", BASELINES)
def test_baseline_simulated_difference_classifies_without_signs(name, polarity):
    model = build_model(f"{name}-{polarity}", "classification").fit(*make_classification(40))
    scans, labels = make_classification(40, seed=1)
    probabilities = model.predict_proba(scans)
    assert roc_auc_score(labels, probabilities[:, 1]) > 0.85
    unsigned = [replace(scan, fc=UNSIGNED[polarity](scan.fc)) for scan in scans]
    np.testing.assert_array_equal(model.predict_proba(unsigned), probabilities)


@pytest.mark.parametrize("name", ["tbne", "brainnetcnn"])
def test_baseline_simulated_age_predicts_it(name):
    model = build_model(f"{name}-absolute", "regression").fit(*make_regression(60))
    assert model.score(*make_regression(40, seed=1)) > 0.3


def test_fit_cp_factors_low_rank_tensor_recovers_it():
    torch.manual_seed(0)
    factors = torch.randn(15, 3)
    matrices = factors * torch.randn(40, 1, 3) @ factors.T
    left, right = fit_cp_factors(matrices, 3)
    reconstructed = left * compute_loadings(matrices, left, right)[:, None] @ right.T
    assert (reconstructed - matrices).norm() < 0.01 * matrices.norm()


def test_compute_clustering_binary_graph_equals_closed_triangle_fraction():
    graph = torch.tensor([[0, 1, 1, 1], [1, 0, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0.0]])
    assert compute_clustering(graph[None])[0].tolist() == pytest.approx([1 / 3, 1, 1, 0])


def test_brain_cheby_filters_equal_pyg_chebconv():
    torch.manual_seed(0)
    graph, x = torch.randn(6, 9).corrcoef().abs().fill_diagonal_(0), torch.randn(6, 4)
    network = BrainCheby(4, 6, 2).eval()
    expected = x
    for layer, size in zip(network.filters, (WIDTH, WIDTH // 4), strict=True):
        torch.nn.init.zeros_(layer.bias)
        reference = ChebConv(layer.in_features, size, 3, bias=False)
        for term, weight in zip(reference.lins, layer.weight.data.chunk(3), strict=True):
            term.weight.data = weight
        expected = reference(expected, graph.nonzero().T, graph[graph > 0], lambda_max=2.0).relu()
    scores = network(graph[None], x[None])["scores"]
    torch.testing.assert_close(scores, network.head(expected.flatten()[None]))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_baseline_network_on_meta_device_stays_there(name):
    network = ARCHITECTURES[name](9, 7, 2).to("meta")
    outputs = network(*(torch.empty(3, 7, columns, device="meta") for columns in (7, 9)))
    assert outputs["scores"].shape == (3, 2)
    assert all(output.is_meta for output in outputs.values())
