import numpy as np
from scipy.stats import entropy

from bids_app.models.bebop.labels import compute_jensen_shannon, label_pairs
from tests.models.bebop.samples import make_modular_signals


def test_compute_jensen_shannon_equals_paper_formula():
    signals = np.random.default_rng(0).normal(size=(2, 60))
    p, q = ((signal - signal.min()) / (signal - signal.min()).sum() for signal in signals)
    mean = (p + q) / 2
    expected = np.sqrt((entropy(p, mean) + entropy(q, mean)) / 2)
    np.testing.assert_allclose(compute_jensen_shannon(signals), expected, rtol=1e-4)


def test_label_pairs_modular_signals_balances_same_and_different_sources():
    rng = np.random.default_rng(0)
    pairs, similar = label_pairs(make_modular_signals(rng).T, 1000, rng)
    assert similar.sum() == (~similar).sum() == 9
    np.testing.assert_array_equal(pairs[:, 0] % 3 == pairs[:, 1] % 3, similar)
