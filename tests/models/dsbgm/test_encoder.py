import math

import pytest
import torch
from torch_geometric.nn import GATConv

from benchmarks.models import edge_lists
from bids_app.models.dsbgm.attention import GraphAttention
from bids_app.models.dsbgm.config import PRESETS
from bids_app.models.dsbgm.encoder import SignedGraphEncoder, split_signed_graph
from bids_app.models.dsbgm.network import PaperNetwork, RegionSpecificNetwork
from bids_app.models.ensemble import Ensemble

N_REGIONS, N_CHANNELS, WIDTH = 7, 5, 4


@pytest.fixture
def graph():
    """Signed FC in which region 0 has no negative edge, and features."""
    torch.manual_seed(0)
    fc = torch.randn(N_REGIONS, 9, dtype=torch.float64).corrcoef()
    fc[0], fc[:, 0] = fc[0].abs(), fc[0].abs()
    return fc[None], torch.randn(1, N_CHANNELS, N_REGIONS, dtype=torch.float64)


def attend_by_loops(layer, strength, *terms):
    """Equations 1 to 6 for one output. A term is each node's neighbors and the features sent."""
    rows = []
    for i in range(N_REGIONS):
        total, weight_sum = torch.zeros(WIDTH, dtype=torch.float64), 0
        for neighbors, x in terms:
            for j in neighbors[i]:
                pair = torch.cat([layer.weight @ x[i], layer.weight @ x[j]])
                coefficient = (layer.query_key.flatten() @ pair).item()
                weight = strength[i, j] * math.exp(max(coefficient, 0.2 * coefficient))
                total, weight_sum = total + weight * (layer.weight @ x[j]), weight_sum + weight
        rows.append((total / weight_sum).relu() if weight_sum else total)
    return torch.stack(rows)


@pytest.mark.parametrize("weighted", [False, True])
@torch.no_grad()
def test_signed_graph_encoder_matches_paper_equations(graph, weighted):
    fc, features = graph
    encoder = SignedGraphEncoder(N_CHANNELS, WIDTH, 3, ("bue", "pne")).double()
    bue, pne = encoder.heads.values()
    strength = fc[0].abs() if weighted else torch.ones(N_REGIONS, N_REGIONS)
    positive, negative = (
        [row.nonzero()[:, 0] for row in edges] for edges in (fc[0] > 0, fc[0] < 0)
    )

    x = x_positive = x_negative = features[0].T
    balanced = attend_by_loops(bue.balanced[0], strength, (positive, x))
    unbalanced = attend_by_loops(bue.unbalanced[0], strength, (negative, x))
    for t in (1, 2):
        balanced, unbalanced = (
            attend_by_loops(
                bue.balanced[t], strength, (positive, balanced), (negative, unbalanced)
            ),
            attend_by_loops(
                bue.unbalanced[t], strength, (positive, unbalanced), (negative, balanced)
            ),
        )
    for t in range(3):
        x_positive = attend_by_loops(pne.positive[t], strength, (positive, x_positive))
        x_negative = attend_by_loops(pne.negative[t], strength, (negative, x_negative))

    heads = encoder(*split_signed_graph(fc, weighted), features)
    for head, parts in zip(heads, [(balanced, unbalanced), (x_positive, x_negative)], strict=True):
        assert head.abs().max() > 0.01
        torch.testing.assert_close(head[0].T, torch.cat(parts, 1) @ encoder.fusion.T)


@pytest.mark.parametrize("sign", [1, -1])
def test_graph_attention_values_and_gradients_equal_gatconv(graph, sign):
    fc, features = graph
    layer = GraphAttention(N_CHANNELS, WIDTH).double()
    reference = GATConv(N_CHANNELS, WIDTH, add_self_loops=False, bias=False).double()
    reference.lin.weight.data = layer.weight.data
    reference.att_dst.data, reference.att_src.data = layer.query_key.data.view(2, 1, 1, WIDTH)
    edges = sign * fc > 0

    actual = layer((edges.double(), features))[0].T
    expected = reference(features[0].T, edges[0].nonzero().T)
    (actual.square().sum() + expected.square().sum()).backward()

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(layer.weight.grad, reference.lin.weight.grad)
    gradients = torch.cat([reference.att_dst.grad, reference.att_src.grad]).squeeze()
    torch.testing.assert_close(layer.query_key.grad, gradients)


@pytest.mark.parametrize("gain", [10, 30, 100, 1e4])
def test_graph_attention_large_logits_stays_finite(graph, gain):
    fc, features = graph
    layer = GraphAttention(N_CHANNELS, WIDTH)
    output = layer(((fc < 0).float(), gain * features.float()))
    output.sum().backward()
    assert output.isfinite().all()
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())


def test_paper_network_equals_edge_list_implementation(graph):
    fc, features = graph
    network = PaperNetwork(PRESETS["paper"], N_CHANNELS, fc.shape[-1], 2).double()
    torch.nn.init.normal_(network.readout)
    expected = edge_lists.forward(network, *edge_lists.edge_lists(fc), features)
    for name, value in expected.items():
        torch.testing.assert_close(network(fc, features)[name], value)


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_network_on_meta_device_stays_there(preset):
    config = PRESETS[preset]
    network = (
        RegionSpecificNetwork(config, 9, torch.eye(7), 2)
        if config.region_specific
        else PaperNetwork(config, 9, 7, 2)
    )
    ensemble = Ensemble([network, network]).to("meta")
    outputs = ensemble(*(torch.empty(2, 3, rows, 7, device="meta") for rows in (7, 9)))
    assert outputs["scores"].shape == (2, 3, 2)
    assert all(output.is_meta for output in outputs.values())
