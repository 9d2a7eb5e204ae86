import pytest
import torch

from benchmarks.models import pair_by_pair
from bids_app.models.bebop.similarity import CausalResidual, SimilarityNetwork
from bids_app.models.training import seed_torch


@pytest.fixture(autouse=True)
def seed():
    with seed_torch(0), torch.no_grad():
        yield


@pytest.fixture
def network():
    network = SimilarityNetwork()
    network.attention.query_bias.normal_()
    return network


def test_causal_residual_ignores_future_samples():
    layer, series = CausalResidual(8, 3), torch.randn(2, 8, 30)
    changed = series.clone()
    changed[..., 20:] += 1
    torch.testing.assert_close(layer(changed)[..., :20], layer(series)[..., :20])
    assert not torch.allclose(layer(changed)[..., 20], layer(series)[..., 20])


@pytest.mark.parametrize("batch_values", [1, 20_000, 2**24])
def test_compute_distances_equals_pairwise_reference(network, monkeypatch, batch_values):
    monkeypatch.setattr("bids_app.device.CPU_BATCH_VALUES", batch_values)
    signals = torch.randn(5, 64)
    expected = pair_by_pair.distance_matrix(network, signals)
    torch.testing.assert_close(network.compute_distances(signals, torch.ones(64)), expected)


def test_compute_distances_censored_tokens_are_excluded(network):
    signals, observed_mask, token_mask = (
        torch.randn(2, 64),
        torch.ones(64),
        torch.ones(16, dtype=bool),
    )
    observed_mask[8:24], token_mask[2:6] = 0, False
    expected = pair_by_pair.distance_matrix(network, signals, token_mask)
    torch.testing.assert_close(network.compute_distances(signals, observed_mask), expected)
    pair_distances = network.compute_pair_distances(signals[None], observed_mask[None])[0]
    torch.testing.assert_close(pair_distances, expected[[1, 0], [0, 1]])


def test_compute_distances_repeated_window_equals_single_window(network):
    signals = torch.randn(3, 152)
    torch.testing.assert_close(
        network.compute_distances(signals.tile(3), torch.ones(456)),
        network.compute_distances(signals, torch.ones(152)),
    )


def test_similarity_network_on_meta_device_stays_there(network):
    pairs, observed_mask = torch.randn(4, 2, 64, device="meta"), torch.ones(4, 64, device="meta")
    assert network.to("meta")(pairs, observed_mask).is_meta
