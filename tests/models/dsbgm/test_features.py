import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.metrics import r2_score

from bids_app.models.dsbgm.features import FACTOR_COUNT, SoftClipScaler, compute_communality
from bids_app.models.scans import Scan


def test_compute_communality_equals_pca_r_squared():
    block = np.random.default_rng(0).normal(size=(60, 90))
    block -= block.mean(0)
    reference = PCA(FACTOR_COUNT, svd_solver="full").fit(block)
    reconstructed = reference.inverse_transform(reference.transform(block))
    expected = r2_score(block, reconstructed, multioutput="raw_values")
    np.testing.assert_allclose(compute_communality(torch.tensor(block)), expected)


def test_soft_clip_scaler_correlated_edges_get_larger_gain():
    torch.manual_seed(0)
    block, scans = torch.randn(200, 400), [Scan(np.eye(2))] * 200
    block[:, :50] = (block[:, :50] + torch.randn(200, 1)) / 2**0.5
    std = SoftClipScaler.fit(block, scans, is_edge_block=True)[1].std(0)
    assert std[:50].mean() > 1.3 * std[50:].mean()
