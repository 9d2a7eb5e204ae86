from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import logm
from sklearn.metrics import roc_auc_score

from bids_app.models import log_euclidean
from bids_app.models.log_euclidean import embed_log_euclidean, get_partial_correlation
from bids_app.models.registry import build_model
from bids_app.models.scans import Scan
from bids_app.models.serialization import deserialize_model, serialize_model
from tests.models.cohorts import N_REGIONS, make_classification, make_scans

CPU = torch.device("cpu")
SCANS = make_scans(np.ones(4), n_volumes=8)  # fewer volumes than regions
EDGES = np.triu_indices(N_REGIONS, 1)


@pytest.fixture(autouse=True)
def decomposed_counts(monkeypatch):
    """The number of scans in each decomposition, starting from an empty cache."""
    counts, compute_features = [], log_euclidean._compute_features
    monkeypatch.setattr(log_euclidean, "_cache", {})
    monkeypatch.setattr(
        log_euclidean,
        "_compute_features",
        lambda fc: counts.append(len(fc)) or compute_features(fc),
    )
    monkeypatch.setattr("bids_app.models.tangent.MAX_WHITENED_REGIONS", N_REGIONS - 1)
    return counts


def shrink(fc, shrinkage):
    return (1 - shrinkage) * fc + shrinkage * np.eye(len(fc))


@pytest.mark.parametrize("shrinkage", log_euclidean.SHRINKAGES)
def test_embed_log_euclidean_singular_fc_equals_matrix_logarithm(shrinkage):
    expected = [logm(shrink(scan.fc, shrinkage))[EDGES] for scan in SCANS]
    np.testing.assert_allclose(embed_log_euclidean(SCANS, shrinkage, CPU), expected, atol=2e-3)


def test_get_partial_correlation_singular_fc_equals_normalized_precision():
    precision = np.linalg.inv(shrink(SCANS[0].fc, 0.1))
    expected = -precision / np.sqrt(np.outer(*2 * [precision.diagonal()]))
    np.testing.assert_allclose(get_partial_correlation(SCANS, CPU)[0], expected[EDGES], atol=1e-3)


def test_embed_log_euclidean_missing_region_equals_logarithm_of_other_regions():
    fc = SCANS[0].fc.copy()
    fc[0] = fc[:, 0] = np.nan
    expected = np.full(fc.shape, np.nan)
    expected[1:, 1:] = logm(shrink(fc[1:, 1:], 0.5))
    actual = embed_log_euclidean([Scan(fc)], 0.5, CPU)[0]
    np.testing.assert_allclose(actual, expected[EDGES], atol=1e-3)


def test_embed_log_euclidean_fc_modified_in_place_is_recomputed():
    scan = replace(SCANS[0], fc=SCANS[0].fc.copy())
    embed_log_euclidean([scan], 0.5, CPU)
    scan.fc[:] = np.eye(N_REGIONS)
    np.testing.assert_allclose(embed_log_euclidean([scan], 0.5, CPU), 0, atol=1e-6)


def test_embed_log_euclidean_full_cache_evicts_and_returns_same_values(monkeypatch):
    expected = embed_log_euclidean(SCANS[:3], 0.5, CPU)
    entry_bytes = next(iter(log_euclidean._cache.values())).nbytes
    monkeypatch.setattr(log_euclidean, "MAX_CACHE_BYTES", 2 * entry_bytes)
    torch.testing.assert_close(embed_log_euclidean(SCANS, 0.5, CPU)[:3], expected)
    assert len(log_euclidean._cache) == 2


def test_fit_large_atlas_decomposes_each_scan_once_for_all_folds_and_models(decomposed_counts):
    scans, y = make_classification(32)
    for name in ("tangent-ridge", "dsbgm"):
        for training, test in ((slice(16), slice(16, 32)), (slice(16, 32), slice(16))):
            model = build_model(name, "classification").fit(scans[training], y[training])
            loaded = deserialize_model(*serialize_model(model))
            assert roc_auc_score(y[test], loaded.predict_proba(scans[test])[:, 1]) > 0.9
    assert sum(decomposed_counts) == len(scans)
