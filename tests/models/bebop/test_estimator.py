import numpy as np
import pytest
from scipy.signal import fftconvolve
from scipy.stats import gamma

from bids_app.errors import UnusableDataError
from bids_app.models.bebop import links
from bids_app.models.bebop.estimator import BEBOP
from bids_app.models.bebop.pairs import PAPER_HYPERPARAMETERS, split_pairs
from bids_app.models.bebop.simulator import simulate_run
from bids_app.models.scans import Run
from bids_app.models.serialization import deserialize_model, serialize_model
from tests.models.bebop.samples import make_modular_signals, make_scan


@pytest.fixture(scope="module")
def scans():
    rng = np.random.default_rng(0)
    return [
        make_scan(make_modular_signals(rng, 60 + 4 * index), f"sub-{index}") for index in range(5)
    ]


@pytest.fixture(scope="module")
def default():
    return BEBOP().fit([])


@pytest.fixture(scope="module")
def paper(scans):
    return BEBOP("paper", epochs=3).fit(scans)


@pytest.fixture(params=["default", "paper"])
def model(request):
    return request.getfixturevalue(request.param)


def compute_maps(model, signals, repetition_time=2.0):
    return np.array(next(model.map_runs([Run(signals, repetition_time)])))


def simulate_bold(rng, mixing, skewed=True, delays=0, noise=0.2):
    """Simulate 10 min at a TR of 2 s, from events and a mixing matrix (sources, n_regions)."""
    shape = (3200, len(mixing))
    events = (rng.random(shape) < 0.02) if skewed else rng.normal(size=shape)
    seconds = np.arange(160)[:, None] / 5 - delays + np.zeros(len(mixing.T))
    response = gamma.pdf(seconds, 6) - gamma.pdf(seconds, 16) / 6
    signals = fftconvolve(events @ mixing, response, axes=0)[200:3200:10]
    return signals / signals.std(axis=0) + noise * rng.normal(size=signals.shape)


def test_map_runs_strength_is_scaled_and_direction_antisymmetric(model, scans):
    strength, direction, confidence = compute_maps(model, scans[0].runs[0].signals)
    off_diagonal = strength[~np.eye(9, dtype=bool)]
    assert (off_diagonal.min(), off_diagonal.max()) == (0, 1)
    np.testing.assert_allclose(direction, -direction.T, atol=1e-6)
    np.testing.assert_array_equal(np.sign(direction), np.sign(strength - strength.T))
    np.testing.assert_allclose(confidence, confidence.T, atol=1e-6)
    assert 0.5 <= confidence.min() <= confidence.max() <= 1


def test_map_runs_is_invariant_to_region_order_gain_and_other_runs(model, scans):
    rng, signals = np.random.default_rng(1), scans[1].runs[0].signals
    order = rng.permutation(9)
    changed = Run(signals[:, order] * rng.uniform(0.01, 1000, 9) + 500, 2.0)
    _, actual = model.map_runs([scans[0].runs[0], changed])
    np.testing.assert_allclose(
        actual, compute_maps(model, signals)[:, order][:, :, order], atol=2e-4
    )


def test_map_runs_is_invariant_to_chunk_size(default, scans, monkeypatch):
    signals = scans[0].runs[0].signals
    whole = compute_maps(default, signals)
    monkeypatch.setattr("bids_app.device.CPU_BATCH_VALUES", 1)
    np.testing.assert_allclose(compute_maps(default, signals), whole, atol=1e-5)


def test_map_runs_invalid_regions_are_nan_and_affect_no_others(model, scans):
    signals = scans[0].runs[0].signals
    maps = compute_maps(model, np.column_stack([np.zeros(60), np.full(60, np.nan), signals]))
    assert np.isnan(maps[:, :2]).all() and np.isnan(maps[:, :, :2]).all()
    np.testing.assert_array_equal(maps[:, 2:, 2:], compute_maps(model, signals))


@pytest.mark.parametrize("signals", [np.eye(8), np.zeros((60, 3)), np.full((60, 3), np.nan)])
def test_map_runs_unmappable_run_is_nan(model, signals):
    assert np.isnan(compute_maps(model, signals)).all()


def test_map_runs_deserialized_model_gives_same_maps(model, scans):
    signals = scans[0].runs[0].signals
    restored = deserialize_model(*serialize_model(model))
    np.testing.assert_array_equal(compute_maps(restored, signals), compute_maps(model, signals))


@pytest.mark.parametrize("delays", [(0, 0, 0), (1.5, 0, 0)])
def test_map_runs_chain_with_delayed_source_recovers_directions(default, delays):
    rng = np.random.default_rng(0)
    mixing = np.linalg.inv(np.eye(3) - np.diag([0.6, 0.6], 1))
    maps = np.array(
        [compute_maps(default, simulate_bold(rng, mixing, delays=delays)) for _ in range(20)]
    )
    assert np.mean(maps[:, 1, [0, 1], [1, 2]] > 0) >= 0.9
    assert np.mean(maps[:, 0, 0, 1] > maps[:, 0, 0, 2]) >= 0.9


def test_map_runs_gaussian_collider_recovers_directions(default):
    rng, mixing = np.random.default_rng(0), np.array([[1, 0, 0.8], [0, 1, 0.8], [0, 0, 1]])
    maps = np.array(
        [compute_maps(default, simulate_bold(rng, mixing, skewed=False)) for _ in range(20)]
    )
    assert np.mean(maps[:, 1, :2, 2] > 0) >= 0.9


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("difference", [{"delays": (0, 2)}, {"noise": np.array([0.2, 1.0])}])
def test_map_runs_delay_or_noise_alone_gives_low_confidence(default, skewed, difference):
    rng, one_source = np.random.default_rng(0), np.ones((1, 2))
    runs = [simulate_bold(rng, one_source, skewed, **difference) for _ in range(20)]
    confidence = np.array([compute_maps(default, signals)[2, 0, 1] for signals in runs])
    assert confidence.mean() < 0.7
    assert confidence.max() < 0.9


def test_map_runs_confidence_is_calibrated(default):
    rng = np.random.default_rng(7)
    simulations = [simulate_run(rng, 8, 400) for _ in range(150)]
    directed_edges = [
        np.array(maps)[:, (simulation.weights != 0) & (simulation.weights.T == 0)]
        for simulation, maps in zip(
            simulations, default.map_runs(simulation.run for simulation in simulations), strict=True
        )
    ]
    _, direction, confidence = np.concatenate(directed_edges, axis=1)
    for low, high in ((0.5, 0.6), (0.6, 0.85), (0.85, 1)):
        within = (low <= confidence) & (confidence <= high)
        assert np.mean(direction[within] > 0) == pytest.approx(confidence[within].mean(), abs=0.08)


def test_fit_paper_preset_learns_similarity(paper, scans):
    assert paper.history_[-1]["training_loss"] < paper.history_[0]["training_loss"]
    assert paper.accuracies_["pair_accuracy"] > 0.85
    distance, _, confidence = compute_maps(paper, scans[0].runs[0].signals)
    assert distance[0, [3, 6]].max() < distance[0, [1, 2, 4, 5]].min()
    assert (confidence == 0.5).all()


def test_split_pairs_sets_are_disjoint(scans):
    split = split_pairs(scans + scans, 0, "cpu")
    parts = (split.training, split.validation, split.test)
    signals = [{row.numpy().tobytes() for row in part.signals.flatten(0, 1)} for part in parts]
    assert sum(map(len, signals)) == len(set.union(*signals))


def test_fit_paper_preset_two_participants_raises(scans):
    with pytest.raises(UnusableDataError, match="at least 3 participants"):
        BEBOP("paper").fit(scans[:2])


def test_fit_tune_lowers_validation_loss(scans, paper):
    tuned = BEBOP("paper", tune=3, epochs=3).fit(scans)
    assert tuned.hyperparameters_ != PAPER_HYPERPARAMETERS
    losses = [min(epoch["validation_loss"] for epoch in m.history_) for m in (tuned, paper)]
    assert losses[0] < losses[1]


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("region_count", [8, 30, links.MIN_REGIONS])
def test_map_runs_on_cuda_matches_cpu(model, region_count):
    signals = make_modular_signals(np.random.default_rng(0), 150, regions=region_count)
    signals[10:15] = np.nan
    on_cuda = deserialize_model(*serialize_model(model), device="cuda")
    np.testing.assert_allclose(
        compute_maps(on_cuda, signals), compute_maps(model, signals), atol=1e-2
    )


@pytest.mark.usefixtures("gpu")
def test_fit_paper_preset_on_cuda_learns_similarity(scans):
    assert BEBOP("paper", epochs=3, device="cuda").fit(scans).accuracies_["pair_accuracy"] > 0.85
